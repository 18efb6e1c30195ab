"""Stand-ins for ranks, engines and the export, with which a whole run takes a second. They test only our own logic.

The weights are a hash of everything that was learnt, and responses follow from the weights. So any difference in
a run's history shows in all that comes after it.
"""

import json
import random
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock, patch

import numpy as np

from milepost.chain import exporting, training
from milepost.chain.folders import Models
from milepost.chain.inputs import make_model
from milepost.chain.pins import pin, with_added_template
from milepost.chain.steps import RunSteps
from milepost.data.prepare import prepare_evaluation
from milepost.evaluation.models import evaluate_model
from milepost.grading import pool, rewards, worker
from milepost.recipe import load_recipe, run_id
from milepost.recipe.frozen import read_frozen
from milepost.report.scores import write_report
from milepost.rl import run as rl
from milepost.rollout import start
from milepost.rollout.engine import Completion
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, hash_json
from milepost.trainer.batch import Update
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.runs import untimed, write_recipe

WEIGHTS = "model.safetensors"
PHASES = ("start", "sample", "train", "save", "finish_save", "send", "eval", "export", "score")


class Killed(BaseException):
    """Nothing catches it, as nothing catches a kill."""


class Trainer:
    def __init__(self, reach):
        self.reach, self.ranks, self.work, self.updates = reach, [0], {}, 0

    def build(self, hf, converted):
        self.reach("start")
        self.weights = hash_file(hf / WEIGHTS)

    def update(self, examples, loss):
        self.reach("train")
        learnt = [(example.tokens.tolist(), example.extras["advantage"]) for example in examples]
        self.weights, self.updates = hash_json([self.weights, learnt]), self.updates + 1
        return Update(sums={"loss": int(self.weights[:6], 16), "tokens": 1}, grad_norm=1.0, lr=1.0)

    def measure(self, examples, loss):
        return {"tokens": 1}

    def restore(self, *parts):
        pass

    def call(self, method, *arguments):
        return [getattr(self, method)(*arguments)]

    def begin_save(self, folder, optimizer, background):
        (folder / "weights").write_text(self.weights)
        self.reach("save")

    def finish_save(self):
        self.reach("finish_save")
        return {}, self.updates

    def load(self, folder, updates, counters):
        self.weights, self.updates = (folder / "weights").read_text(), updates

    def counters(self):
        return {}

    def hash_files(self, folder, names):
        return {name: hash_file(folder / name) for name in names if (folder / name).exists()}


class Engine:
    def __init__(self, folder, reach, phase=None):
        self.weights, self.reach, self.phase = hash_file(folder / WEIGHTS), reach, phase

    def connect(self, source, bucketer, *, stale):
        self.trainer = source.trainer
        self.weights = self.trainer.weights if stale else self.weights

    def load_weights(self):
        self.reach("send")
        self.weights = self.trainer.weights

    def generate(self, requests, sampling):
        for index, request in enumerate(requests):
            if index == 1:
                self.reach(self.phase or ("eval" if sampling.max_tokens == 5 else "sample"))
            draw = random.Random(repr((self.weights, request)))
            tokens = draw.choices(range(32, 58), k=sampling.max_tokens)
            yield index, Completion(tokens, np.zeros(len(tokens), np.float32), cut=False)

    def sleep(self):
        pass

    wake = sleep


class Pool(pool.Pool):
    """Calls a reward in this process."""

    def start(self):
        self.work = worker.UsersFunction(self._reward, 60)

    def call(self, *arguments):
        self.start()
        return self.work(*arguments)


@contextmanager
def standing_in(reach=lambda phase: None):
    """`reach` is called in each of PHASES, where a test may fail or edit a file."""

    def export(checkpoint, folder, rope=None):
        folder.mkdir(parents=True, exist_ok=True)
        files = {file.name: file.read_bytes() for file in (checkpoint / "hf").iterdir()}
        seed = int((checkpoint / "weights").read_text()[:7], 16)
        with TemporaryDirectory() as scratch:
            generate_model(json.loads(files["config.json"]), Path(scratch), seed)
            files[WEIGHTS] = (Path(scratch) / WEIGHTS).read_bytes()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        reach("export")
        Manifest(step="export", outputs={name: hash_file(folder / name) for name in files}).write(
            folder / MANIFEST
        )

    @contextmanager
    def start_engine(recipe, folder, logs):
        yield Engine(folder, reach, "score")

    with ExitStack() as stack:
        for module, name, replacement in (
            (training, "_nodes", lambda *_: training.here("cpu")),
            (
                rewards,
                "Pool",
                lambda reward, *rest: (pool.Pool if reward == pool.ALGEBRA else Pool)(reward, *rest),
            ),
            (exporting, "export", export),
            (rl, "TrainerGroup", lambda *_: Trainer(reach)),
            (rl, "Monitor", MagicMock(**{"return_value.training": lambda *_: ExitStack()})),
            (rl, "Shipment", MagicMock()),
            (rl, "start_fleet", lambda nodes, placement, recipe, folder, logs: Engine(folder, reach)),
            (start, "start_engine", start_engine),
        ):
            stack.enter_context(patch.object(module, name, replacement))
        stack.enter_context(patch("milepost.loop.provenance.distributions", list))
        yield


class Tiny:
    """A project with a file of every kind that a recipe can name."""

    def __init__(self, path):
        self.path, self.results = Path(path), Path(path) / "results"
        if not (self.path / "base").exists():
            generate_model(tiny_config("qwen3", num_hidden_layers=1), self.path / "base")
            self.write(
                "reward.py",
                "import part\ndef score(text, label, row):\n    return part.grade(text, row['n'])\n",
            )
            for name in ("part.py", "sums.jsonl", "held.jsonl", "chat.jinja"):
                self.edit(name, 0)
            self.recipe()

    def recipe(self, name="tiny", **changes):
        settings = {
            "model": {"source": "base", "load": "bridge"},
            "data": {"source": "sums.jsonl"},
            "reward": "reward.py:score",
            "prompt": {"template_file": "chat.jinja"},
            "rollout": {"prompts": 2, "samples": 4, "max_tokens": 4},
            "train": {"steps": 4, "save_every": 2, "eval_every": 2, "precision": "fp32"},
            "eval": {"held": {"source": "held.jsonl", "samples": 2, "max_tokens": 5}},
            "cluster": {"device": "cpu"},
            "guards": {"logprob_gap": None},
        }
        return write_recipe(self.path / f"{name}.yaml", settings | changes)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def edit(self, name, version):
        rows = [{"question": f"{name} {n + version}?", "answer": n, "n": n} for n in range(5)]
        texts = {
            "part.py": f"def grade(text, n):\n    return float((sum(text.encode()) + n) % {2 + version} == 0)\n",
            "chat.jinja": f"{version}:{{{{ messages[0].content }}}}",
        }
        self.write(name, texts.get(name) or "".join(json.dumps(row) + "\n" for row in rows))

    def name(self, *overrides, recipe="tiny"):
        loaded = load_recipe(self.path / f"{recipe}.yaml", overrides, [self.path])
        loaded = with_added_template(pin(loaded, self.results, folders=[self.path]), self.results)
        return loaded, RunFolder(self.results / "runs" / recipe / run_id(loaded))

    def go(self, *overrides, recipe="tiny", reach=lambda phase: None):
        """Take the steps of a `train_` target, in this process."""
        loaded, folder = self.name(*overrides, recipe=recipe)
        with standing_in(reach):
            reach("named")
            training.train(loaded, folder.path, self.results)
            run = RunSteps.of(frozen := read_frozen(folder), folder, self.results)
            make_model(run.models.base)
            for key, name in run.eval_names.items():
                for step in (0, frozen.train.last_step):
                    if not run.eval_problems(key).exists():
                        prepare_evaluation(frozen, name, folder, Models.of(frozen, self.results).base.hf)
                    if not ((place := folder.evaluation(key, step)) / MANIFEST).exists():
                        evaluate_model(
                            run.model(step), place, frozen, frozen.eval[name], folder.eval_problems(key)
                        )
        with patch("milepost.report.page.charts", lambda _: []):
            write_report(folder.path)
        return folder


def fail_at(phase, time=1, error=Killed):
    seen = []

    def reach(reached):
        seen.append(reached)
        if reached == phase and seen.count(phase) == time:
            raise error(f"in {phase}")

    return reach


def outcome(run):
    return untimed(run), hash_file(run.model / WEIGHTS), run.scores.read_text()
