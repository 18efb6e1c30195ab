"""The RL job: sample episodes, learn from them, and sync the weights."""

import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from milepost.cluster.graders import start_graders
from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.console import say, warn
from milepost.data import Chat, read_problems
from milepost.errors import Symptom, UserError
from milepost.evaluation import sample_and_grade
from milepost.loop.journal import Journal
from milepost.loop.loop import Job, Metrics, Start
from milepost.loop.monitor import Monitor
from milepost.loop.saves import Saves
from milepost.models import read_config
from milepost.recipe import Recipe, eval_key, run_record
from milepost.rl import guards
from milepost.rl.learner import Learner
from milepost.rl.probe import check_probe, sample_probe
from milepost.rl.sampler import Sampler
from milepost.rl.samples import Rollout
from milepost.rl.stream import STATE, Stream
from milepost.rl.teacher import Teacher
from milepost.rollout.buckets import Shipment  # `Bucketer`, by the name that released programs patch here.
from milepost.rollout.start import start_fleet
from milepost.store import RunFolder, hash_json, write_atomically
from milepost.store.contents import Unchanged
from milepost.sync.weights import WeightSync
from milepost.trainer.group import TrainerGroup
from milepost.weights.provenance import require_as_made

_AHEAD = "next_rollout.npz"


class RlJob(Job[Rollout]):
    def __init__(
        self, recipe: Recipe, folder: RunFolder, start: Start, nodes: Nodes, stack: ExitStack
    ) -> None:
        self.recipe, self.folder, self.step, self.drawn = recipe, folder, 0, 0
        # The weights are checked before they are read, and the files must stay so until all have read them.
        reading = Unchanged(*filter(None, (start.hf, start.engine, start.teacher)))
        for model in dict.fromkeys(filter(None, (start.hf, start.engine, start.converted))):
            require_as_made(model, own_template=bool(recipe.prompt.template_file))
        placement = Placement.of_training(recipe)
        self.trainer = TrainerGroup(nodes, placement, recipe)
        # The teacher comes first, so that it has left shared devices before anything else fills or measures them.
        self.teacher = _start_teacher(recipe, nodes, placement, start) if recipe.teacher else None
        shared = placement.colocated and nodes.device != "cpu"
        offload = shared if recipe.train.offload is None else recipe.train.offload
        self.weights = WeightSync(self.trainer, colocated=placement.colocated, offload=offload)
        if not offload:  # Otherwise an engine would measure its GPU's free memory while the trainer fills it.
            self.engines = start_fleet(nodes, placement, recipe, start.engine, folder.logs)
        self.chat = Chat(start.hf, recipe.prompt)
        self.learner = Learner(recipe, self.trainer)

        self.trainer.build(start.hf, start.converted)
        if recipe.algorithm.kl is not None:
            self.trainer.keep_reference()
        # Nothing that could fail may come between a save and its manifest, so it has nothing to overlap with.
        at_once = recipe.train.model_copy(update={"async_save": False})
        self.saves = Saves(folder, self.trainer, at_once, start.hf, recipe.prompt.template_file)
        self.history: list[dict[str, Any]] = []
        self.ahead: Future[Rollout] | None = None
        state = self._resume()
        if not self.step and start.optimizer:
            self.saves.inherit(start.optimizer)
        self.monitor = Monitor(self.trainer, recipe, folder, start.hf)

        self.weights.make_room()
        if offload:
            self.engines = start_fleet(nodes, placement, recipe, start.engine, folder.logs)
        bucketer = Shipment(start.hf, recipe.rollout.fp8, int(recipe.rollout.bucket_mib * 2**20))
        stale = self.step > 0 or "quantization_config" in read_config(start.hf)
        self.weights.connect(self.engines, bucketer, stale=stale)
        reading.check()
        graders = stack.enter_context(start_graders(recipe, nodes, folder.path))
        problems = read_problems(folder.problems)
        self.sampler = Sampler(recipe, problems, self.chat, graders, self.engines, folder.progress.touch)
        self.sampler.order.restore(state)
        if self.teacher:
            players = self.sampler.players.values()
            self.teacher.match(self.chat, {token for p in players for token in p.rules.template.stop_tokens})
        if guards.probe_limit(recipe) is not None and self.step < recipe.train.last_step:
            self._probe(taking_turns=shared or offload)
        self.background = ThreadPoolExecutor(1)
        stack.callback(self.background.shutdown, wait=False)
        self.stream = Stream(self.sampler, self.engines, self.step, state) if recipe.rollout.streams else None
        if self.stream:
            stack.callback(self.stream.close)

    def begin(self, journal: Journal) -> None:
        due = self.recipe.eval if self.is_evaluated(self.step) else ()
        if unscored := [name for name in due if journal.history[-1].get(f"eval/{name}") is None]:
            with journal.reopen() as metrics, journal.phase("eval"):
                metrics |= self.evaluate_again(self.step, unscored)

    def batch(self, step: int, journal: Journal) -> Rollout:
        with journal.phase("sample"):
            rollout = self.sample(step)
        if self.teacher:
            with journal.phase("teacher"):
                if self.weights.colocated:  # The teacher's turn comes before the trainer's state returns.
                    self.engines.sleep()
                self.teacher.score(rollout.trained)
        return rollout

    def sample(self, step: int) -> Rollout:
        """Return a step's rollout. With `rollout.ahead`, the next step's starts before this one's update."""
        if self.stream:
            rollout = self.stream.take(step)
        else:
            rollout = self.ahead.result() if self.ahead else self.sampler.rollout(step, self.drawn)
            self.drawn = rollout.drawn
            if self.recipe.rollout.ahead:
                self.ahead = self.background.submit(self.sampler.rollout, step + 1, self.drawn)
        write_atomically(self.folder.samples(step), rollout.few_lines())
        if self.recipe.logging.rollouts:
            write_atomically(self.folder.rollout(step), rollout.to_lines())
        return rollout

    def learn(self, rollout: Rollout) -> Metrics:
        if self.teacher:  # The engines have made room already.
            self.trainer.restore("weights", "optimizer")
        else:
            self.weights.pause()
        return rollout.metrics() | self.learner.learn(rollout, self.stream.fresh if self.stream else None)

    def check(self, step: int, journal: Journal) -> None:
        journal.history[-1]["seconds_sampling"] = round(self.sampler.sampling.lap(), 3)
        guards.check(self.recipe, journal.history)

    def state(self) -> tuple[Metrics, dict[str, bytes]]:
        """Return the place in the data and any rollout sampled ahead, since the weights that sampled it are gone.

        Of a stream, only the problems are. A resumed run samples those again.
        """
        if self.stream:
            return self.stream.state() | {"sampling": _sampling_key(self.recipe)}, {}
        files = {_AHEAD: self.ahead.result().to_bytes()} if self.ahead else {}
        state = {"drawn": self.drawn, "sampling": _sampling_key(self.recipe)}
        return state | self.sampler.order.state(), files

    def after(self, step: int, journal: Journal, *, stopping: bool) -> None:
        """Sync the weights, and evaluate. A run that is asked to stop leaves its evaluation to the next start."""
        evaluating = self.is_evaluated(step) and (step == self.recipe.train.last_step or not stopping)
        if evaluating or not stopping:
            with journal.phase("send"):
                self.send_weights()
        if evaluating:
            with journal.phase("eval"):
                journal.history[-1] |= self.evaluate(step)

    def send_weights(self) -> None:
        """Sync the weights, once the engines have sampled all that they were asked for, or in a stream at once."""
        if self.ahead:
            self.ahead.result()
        self.weights.sync()

    def end(self, journal: Journal) -> None:
        if self.recipe.learns_from_rewards and not any(row.get("signal") for row in journal.history):
            why = guards.explain_silence(self.recipe, journal.history)
            warn(f"No step had a gradient from the reward. {why} {Symptom.flat_reward.advice}")

    def is_evaluated(self, step: int) -> bool:
        return bool(step and self.recipe.train.eval_every and step % self.recipe.train.eval_every == 0)

    def evaluate_again(self, step: int, names: list[str]) -> dict[str, float | None]:
        """Make up for evaluations that were cut short. One that cannot be graded must not stop the run for ever."""
        scores: dict[str, float | None] = {}
        for name in names:
            try:
                scores |= self.evaluate(step, [name])
            except UserError as error:
                warn(f"Step {step} has no score on {name}, and training goes on. {error}")
                scores[f"eval/{name}"] = None
        return scores

    def evaluate(self, step: int, names: list[str] | None = None) -> dict[str, float]:
        """Score the running engines, so with FP8 weights if they sample with those."""
        scores = {}
        for name in names or self.recipe.eval:
            key, protocol = eval_key(self.recipe, name), self.recipe.eval[name]
            problems = read_problems(self.folder.eval_problems(key))
            folder = self.folder.evaluation(key, step).with_name(f"live{step}")
            # Responses from before a restart may have come from other weights.
            shutil.rmtree(folder, ignore_errors=True)
            score = sample_and_grade(self.engines, self.chat, problems, protocol, self.recipe, folder)
            scores[f"eval/{name}"] = score.value
        return scores

    def _probe(self, *, taking_turns: bool) -> None:
        player = self.sampler.players[self.sampler.problems[0].source]
        examples = sample_probe(self.engines, map(player.chat.encode, self.sampler.problems), player.sampling)
        if taking_turns:
            self.weights.pause()
        say(check_probe(self.recipe, self.trainer, examples))
        if taking_turns:
            self.weights.sync()

    def _resume(self) -> Metrics:
        if (saved := self.saves.find_start(self.recipe.branch)) is None:
            return {}
        self.history = saved.history()
        self.step, self.drawn = saved.step, saved.state["drawn"]
        is_own = saved.folder == self.folder.checkpoint(saved.step)
        would_sample_it = is_own or saved.state.get("sampling") == _sampling_key(self.recipe)
        if self.recipe.rollout.ahead is True and (saved.folder / _AHEAD).exists() and would_sample_it:
            self.ahead = Future()
            self.ahead.set_result(Rollout.from_bytes((saved.folder / _AHEAD).read_bytes()))
        return saved.state if would_sample_it else saved.state | {STATE: None}


def _start_teacher(recipe: Recipe, nodes: Nodes, placement: Placement, start: Start) -> Teacher:
    assert start.teacher is not None
    for model in filter(None, (start.teacher, start.teacher_converted)):
        require_as_made(model, own_template=True)
    teacher = Teacher(recipe, nodes, placement, start.teacher)
    teacher.build(start.teacher_converted)
    return teacher


def _sampling_key(recipe: Recipe) -> str:
    """Return a hash of what decides a rollout besides the weights. A branch may differ from its parent in any of it."""
    record = run_record(recipe)
    settings = {
        key: value for key, value in record.settings.items() if key not in ("train", "megatron", "algorithm")
    }
    learning = ("branch", "algorithm.advantage", "algorithm.policy_loss")
    inputs = {key: value for key, value in record.inputs.items() if key not in learning}
    return hash_json(
        [settings, inputs, recipe.algorithm.resample, *filter(None, [recipe.algorithm.retire_after])]
    )


Run = RlJob  # Its released name.
