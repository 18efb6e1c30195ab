"""An evaluation from start to end: sample what is missing, grade meanwhile, and write the manifest last."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from milepost.console import duration, say, warn
from milepost.data import Chat, Problem
from milepost.data.layouts import marked_answer
from milepost.data.problems import dump_problems
from milepost.environments.player import Player
from milepost.errors import MilepostError, UserError
from milepost.evaluation.intervals import Score
from milepost.evaluation.responses import Response, dump_responses, read_responses
from milepost.evaluation.results import ORIGIN, PROBLEMS, RESPONSES, STARTED, Evaluation
from milepost.evaluation.rewards import described, hash_reward, own_copy, recorded
from milepost.evaluation.rewards import kept_reward as kept_reward
from milepost.grading import Grade, Grader, Verdict
from milepost.recipe import EvalSet, Posttraining
from milepost.recipe.functions import hash_function
from milepost.recipe.problems import TOOLS
from milepost.recipe.rewards import MATHEMATICAL, Judging, Rewards, task_of
from milepost.rollout.engine import Engine, sample_seed
from milepost.rollout.flags import further_options
from milepost.store import MANIFEST, Manifest, hash_json, locked, write_atomically

PROGRESS_SECONDS = 30
NUMERICAL_OPTIONS = (
    "quantization",
    "kv_cache_dtype",
    "json_model_override_args",
    "context_length",
    "hf_overrides",
    "max_model_len",
)
"""The engine's options that change what it samples. Others, such as a batch size, may change on resuming."""


def sample_and_grade(
    engine: Engine,
    chat: Chat,
    problems: Sequence[Problem],
    protocol: EvalSet,
    recipe: Posttraining,
    folder: Path,
) -> Score:
    """Return the accuracy of the weights that `engine` holds. Responses already in `folder` count as theirs."""
    return evaluate(lambda: nullcontext(engine), chat, problems, protocol, recipe, folder).score


def evaluate(
    start: Callable[[], AbstractContextManager[Engine]],
    chat: Chat,
    problems: Sequence[Problem],
    protocol: EvalSet,
    recipe: Posttraining,
    folder: Path,
    model: str | None = None,
    loaded: Callable[[], None] = lambda: None,
    others: Sequence[Path] = (),
) -> Evaluation:
    """Play and grade whatever `folder` lacks. `start` is called only if that is anything.

    `model` is a hash of the weights, if known. An engine loads in the background, so `loaded` is called at its first
    response. If one of `others` has sampled the same from the same weights, its responses are taken.
    """
    player = Player(recipe, chat, None, protocol)
    prompts = {problem.id: player.chat.encode(problem) for problem in problems}
    if not problems or len(prompts) < len(problems):
        raise UserError("The problems to evaluate must be at least one, each with an id of its own.")
    started = Manifest(
        step="sample",
        settings=_sampling_settings(protocol, recipe),
        inputs={"prompts": hash_json(prompts)} | ({"model": model} if model else {}),
    )
    reward = recipe.reward_of(protocol)
    by_id = _labelled(problems, reward)
    keys = [(problem.id, index) for problem in problems for index in range(protocol.samples)]
    with locked(folder), ExitStack() as stack:
        kept = _resume(folder, started, keys) or _borrow(others, started, keys)
        grader = stack.enter_context(
            Grader(copy := own_copy(reward, folder), recipe.grading, recipe.judge, folder)
        )
        player.rules = replace(player.rules, grader=grader if player.spec else None)
        write_atomically(folder / PROBLEMS, dump_problems(problems))
        write_atomically(folder / RESPONSES, dump_responses(kept))
        grading = {old.key: _submit(grader, old, by_id) for old in kept}
        if missing := [key for key in keys if key not in grading]:
            with start() as engine, (folder / RESPONSES).open("a") as file:
                for new in _play(player, engine, by_id, missing, recipe.seed, loaded):
                    file.write(dump_responses([new]))
                    file.flush()
                    grading[new.key] = _submit(grader, new, by_id)
        graded = [_graded(*grading[key]) for key in keys]
        started.settings |= protocol.model_dump(include={"samples", *ORIGIN})
        return _finish(folder, started, described(reward), hash_reward(copy, recipe.judge), problems, graded)


def regrade(folder: Path, reward: str | None = None) -> Evaluation:
    """Grade the kept responses again, by default with the same reward. Nothing is sampled."""
    old = Evaluation.read(folder)
    if old.has_environment:
        raise UserError(f"An environment scored the episodes in {folder} as it played them. Evaluate again.")
    source = reward or recorded(old.manifest, folder)
    by_id, kept = _labelled(old.problems, source), old.manifest.settings.keys() & {"reward", "parts"}
    settings = described(reward) if reward else {key: old.manifest.settings[key] for key in kept}
    with locked(folder), Grader(copy := own_copy(source, folder)) as grader:
        grading = [_submit(grader, response, by_id) for response in old.responses]
        graded = [_graded(*pair) for pair in grading]
        return _finish(folder, old.manifest, settings, hash_reward(copy, Judging()), old.problems, graded)


def _labelled(problems: Sequence[Problem], reward: Rewards) -> dict[str, Problem]:
    """Return the problems by id, with each worked solution cut down to its answer for a maths reward."""
    if task_of(reward) in MATHEMATICAL:
        problems = [replace(p, label=marked_answer(p.label) or p.label) for p in problems]
    return {problem.id: problem for problem in problems}


def numerical_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that change what is sampled, with vLLM's such as `hf_overrides.rope_theta`."""
    return {
        name: value
        for option in NUMERICAL_OPTIONS
        for name, value in options.items()
        if name.partition(".")[0] == option
    }


def _sampling_settings(protocol: EvalSet, recipe: Posttraining) -> dict[str, Any]:
    """Return everything but the prompts and the weights that decides what one sample is."""
    options = further_options(recipe.rollout.options, ours=())
    return {
        "max_tokens": protocol.max_tokens or recipe.rollout.max_tokens,
        **protocol.model_dump(include={"temperature", "top_p", "top_k"}),
        **recipe.prompt_of(protocol).as_settings(),
        "engine": recipe.rollout.engine,
        "precision": recipe.train.precision,
        **numerical_options(options),
        "seed": recipe.seed,
        **_episode_settings(protocol, recipe),
    }


def _episode_settings(protocol: EvalSet, recipe: Posttraining) -> dict[str, Any]:
    """Return only what is set, so that an evaluation of single turns keeps the settings that it was stored with."""
    limits = {"max_turns", "max_turn_tokens", "stop", "tool_seconds", "tool_characters"}
    settings = recipe.rollout.model_dump(include=limits, exclude_defaults=True)
    if tools := recipe.tools_of(protocol):
        settings["tools"] = {
            name: spec if spec in TOOLS else hash_function(spec) for name, spec in tools.items()
        }
    if environment := recipe.environment_of(protocol):
        # It may call the reward while it plays, so kept episodes cannot take another one.
        reward = recipe.reward_of(protocol)
        settings["environment"] = hash_function(environment)
        settings["environment_reward"] = (
            reward if reward in MATHEMATICAL else hash_reward(reward, recipe.judge)
        )
    return settings


def _resume(folder: Path, started: Manifest, keys: list[tuple[str, int]]) -> list[Response]:
    """Return the responses of an earlier start. Those of another model or protocol are never mixed in or lost."""
    if (folder / STARTED).exists():
        earlier = Manifest.read(folder / STARTED)
    elif any((folder / name).exists() for name in (MANIFEST, PROBLEMS, RESPONSES)):
        raise UserError(f"{folder} holds files that an evaluation would replace. Give another folder.")
    kept = read_responses(folder / RESPONSES) if (folder / RESPONSES).exists() else []
    if kept:
        then, now = earlier.settings | earlier.inputs, started.settings | started.inputs
        changed = [name for name in then | now if then.get(name) != now.get(name)]
        changed += ["samples"] * bool({response.key for response in kept} - set(keys) and not changed)
        if changed:
            raise UserError(
                f"{folder} holds responses that differ in: {', '.join(changed)}. "
                "Give another folder, or move this one away."
            )
    started.write(folder / STARTED)
    (folder / MANIFEST).unlink(missing_ok=True)
    return kept


def _borrow(others: Sequence[Path], started: Manifest, keys: list[tuple[str, int]]) -> list[Response]:
    """Return the responses of a finished evaluation that sampled just this."""
    for other in others:
        with suppress(MilepostError, OSError):
            theirs = Manifest.read(other / STARTED)
            if (theirs.settings, theirs.inputs) != (started.settings, started.inputs):
                continue
            responses = Evaluation.read(other).responses
            if [each.key for each in responses] == keys:
                say(f"These responses were sampled already, in {other}.")
                return list(responses)
    return []


def _play(
    player: Player,
    engine: Engine,
    problems: Mapping[str, Problem],
    keys: list[tuple[str, int]],
    seed: int,
    loaded: Callable[[], None],
) -> Iterator[Response]:
    draws = [(problems[key[0]], sample_seed(seed, "eval", *key)) for key in keys]
    told = began = monotonic()
    for count, (index, episode) in enumerate(player.play(engine, draws), 1):
        if count == 1:
            loaded()
        thinking = player.chat.opens_thinking
        response = Response(
            *keys[index], episode.text, episode.label, episode.sampled, episode.truncated, thinking
        )
        if player.rules.toolbox.tools or player.spec:
            response = replace(response, messages=episode.messages[len(draws[index][0].prompt) :])
        # A reward cannot judge an environment's episode again, nor one that ended before its answer.
        if player.spec or episode.unanswered:
            response = replace(
                response, verdict=episode.verdict, reward=episode.reward, parts=episode.parts, settled=True
            )
        yield response
        if monotonic() - told > PROGRESS_SECONDS:
            told = monotonic()
            say(f"Sampled {count:,} of {len(keys):,} in {duration(told - began)}.")


def _submit(
    grader: Grader, sample: Response, problems: Mapping[str, Problem]
) -> tuple[Response, Future[Grade]]:
    if sample.settled and sample.verdict:
        done: Future[Grade] = Future()
        done.set_result(Grade(sample.reward, sample.verdict, parts=sample.parts or {}))
        return sample, done
    problem = problems[sample.problem]
    said = sample.messages or [{"role": "assistant", "content": sample.response}]
    future = grader.grade(problem.attempt(said, sample.cut, sample.opened_thinking))
    return replace(sample, label=problem.label), future


def _graded(sample: Response, future: Future[Grade]) -> Response:
    grade = future.result()
    return replace(
        sample, verdict=grade.verdict, reward=grade.reward, final_answer=grade.answer, parts=grade.parts
    )


def _finish(
    folder: Path,
    sampled: Manifest,
    reward: dict[str, Any],
    grader: str,
    problems: Sequence[Problem],
    responses: list[Response],
) -> Evaluation:
    manifest = Manifest(
        step="evaluate",
        settings={key: value for key, value in sampled.settings.items() if key != "parts"} | reward,
        inputs=sampled.inputs | {"reward": grader},
    )
    evaluation = Evaluation(manifest, problems, responses)
    evaluation.write(folder)
    if failed := sum(response.verdict in (Verdict.timeout, Verdict.error) for response in responses):
        warn(f"{failed:,} of {len(responses):,} responses could not be graded, and count as not correct.")
    return evaluation
