"""Reasons to stop a run whose result could not be trusted."""

import math
from collections import Counter
from itertools import takewhile
from typing import Any

from milepost.errors import GuardError, Symptom
from milepost.grading import explain_zero
from milepost.recipe import Recipe
from milepost.recipe.rewards import task_of
from milepost.recipe.schema import Guards


def check(recipe: Recipe, history: list[dict[str, Any]]) -> None:
    """Stop the run if the metrics of its steps so far show that it cannot be trusted."""
    last, guards = history[-1], recipe.guards
    if not all(math.isfinite(last[name]) for name in ("loss", "grad_norm")):
        raise GuardError(
            f"Step {last['step']} has loss {last['loss']} and gradient norm {last['grad_norm']}. Its weights were "
            "not saved. Lower train.lr, or check your own reward, advantage and loss."
        )
    if guards.logprob_gap is not None and not last["logprob_gap"] <= guards.logprob_gap:
        raise GuardError(
            f"At step {last['step']} the engine's and the trainer's log-probabilities differ by "
            f"{last['logprob_gap']:.3g} a token, and guards.logprob_gap allows {guards.logprob_gap:g}. "
            f"The engine is not sampling from the model that is being trained. {likely_causes(recipe, trained=True)}"
        )
    silent = list(takewhile(lambda row: row.get("signal") == 0, reversed(history)))
    if guards.steps_without_signal is not None and len(silent) >= guards.steps_without_signal:
        raise GuardError(
            f"No sample has had an advantage{' from its reward' * bool(recipe.teacher)} for {len(silent)} steps "
            f"(guards.steps_without_signal). {explain_silence(recipe, silent)} {Symptom.flat_reward.advice}"
        )
    masked = list(takewhile(lambda row: row.get("masked_share") == 1, reversed(history)))
    if guards.steps_without_signal is not None and len(masked) >= guards.steps_without_signal:
        raise GuardError(
            f"algorithm.mis has masked every token for {len(masked)} steps (guards.steps_without_signal). Widen "
            f"its band, or set algorithm.mis.level to token. {Symptom.gap.advice}"
        )


def probe_limit(recipe: Recipe) -> float | None:
    """Return the mean gap that the probe allows. One that a recipe has widened for its steps holds here too."""
    guards = recipe.guards
    if guards.probe_gap != "auto":
        return guards.probe_gap
    if guards.logprob_gap is None or guards.logprob_gap > (Guards().logprob_gap or 0):
        return guards.logprob_gap
    return 0.3 if _quantized(recipe) else 2e-3 if recipe.train.precision == "fp32" else 0.15


def likely_causes(recipe: Recipe, *, trained: bool = False, far_only: bool = False) -> str:
    """Return what most often parts the engine from the trainer under this recipe, the likeliest first."""
    rollout, proven = recipe.rollout, trained and probe_limit(recipe) is not None
    positions = "rope scaling or a sliding window that the engine takes differently"
    causes = {
        positions: far_only,
        "rollout.ahead samples with weights one step old, so train.lr may be too high": trained
        and rollout.ahead is True,
        "weights that have grown unstable, as grad_norm and entropy would show": proven,
        f"rollout.options ({', '.join(rollout.options)})": rollout.engine != "local" and rollout.options,
        "a model.fp8_source that is not a copy of model.source": recipe.model.fp8_source and not trained,
        f"the settings under megatron ({', '.join(recipe.megatron)})": recipe.megatron,
        "the rounding of FP8": _quantized(recipe),
        "in a mixture without rollout.routing_replay, other experts than the engine's": not rollout.routing_replay,
        f"another key of config.json that {rollout.engine} and Megatron take differently": True,
    }
    likely = [cause for cause, applies in causes.items() if applies]
    listed = "; ".join(f"({n}) {cause}" for n, cause in enumerate(likely, 1))
    return f"Likely causes, in order: {listed}. {Symptom.gap.advice}"


def _quantized(recipe: Recipe) -> bool:
    asked = {name.replace("-", "_").lstrip("_") for name in recipe.rollout.options}
    return bool(recipe.rollout.fp8 or recipe.train.fp8 or asked & {"quantization", "kv_cache_dtype"})


def explain_silence(recipe: Recipe, rows: list[dict[str, Any]]) -> str:
    if not (rows := [row for row in rows if "reward" in row]):
        return "No problem was drawn from a source that has a reward. Raise its weight in the mix."
    if all(row.get("left_out") and not row["groups"] for row in rows):
        return "Too many samples had no reward, and were left out. Look at the reward, or at the judge's replies."
    if all(row["reward"] == 0 for row in rows):
        verdicts: Counter[str] = Counter()
        for row in rows:
            verdicts.update(
                {key.removeprefix("verdicts/"): row[key] for key in row if key.startswith("verdicts/")}
            )
        task = next(task for name, task in recipe.sources.items() if name not in recipe.unrewarded)
        limits = ["max_tokens"]
        if recipe.rollout.max_turn_tokens:
            limits.append("max_turn_tokens")
        if recipe.tools_of(task) or recipe.environment_of(task):
            limits.append("max_turns")
        return f"Every reward was 0. {explain_zero(task_of(recipe.reward_of(task)), verdicts, limits)}"
    if all(row["equal_groups"] == 1 for row in rows):
        return "In every group all rewards were equal: the problems are too easy, or the samples all alike."
    return "Rewards differed, so look at algorithm.group_filter and algorithm.advantage."
