"""Where a run's time went, and the setting that would save most of it."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from milepost.cluster.placement import Placement
from milepost.errors import Symptom
from milepost.recipe import Pretraining, Recipe
from milepost.report.runs import RunResults

LONG_TAIL = 0.5
"""Below this ratio of the mean response to a step's longest, the engines mostly wait for a few responses."""
_TRAINERS = ("train", "send", "save", "baseline", "validation", "test")
_REMEDIES = {
    "save": "Raise train.save_every",
    "eval": "Raise train.eval_every",
    "send": "Raise rollout.bucket_mib, or send half the bytes with rollout.fp8",
    "teacher": "Give the teacher more devices, with teacher.nodes",
    "baseline": "Lower validation.batches",
    "validation": "Raise validation.every",
    "test": "Lower validation.test_batches",
}
_PHASES = {
    "sample": "Waiting for samples",
    "train": "Training",
    "save": "Saving",
    "send": "Sending weights",
    "eval": "Evaluating",
    "teacher": "The teacher's pass",
    "data": "Reading the data",
}


@dataclass(frozen=True)
class Timing:
    """Where the steps' time went. Start-up, steps that were taken twice and the jobs before and after are left out."""

    device_hours: float
    idle: dict[str, float]
    """The share of the time in which each side had nothing to do."""
    advice: str

    @classmethod
    def of(cls, run: RunResults) -> Self | None:
        rows = run.metrics
        phases: Counter[str] = Counter()
        for row in rows:
            phases.update(
                {key.removeprefix("seconds/"): row[key] for key in row if key.startswith("seconds/")}
            )
        if not (phases and (total := sum(row.get("seconds", 0) for row in rows))):
            return None
        busy = {"trainer": sum(phases[name] for name in _TRAINERS)}
        if isinstance(recipe := run.recipe, Recipe) and (
            not recipe.rollout.ahead or "seconds_sampling" in rows[0]
        ):
            sampling = sum(row.get("seconds_sampling", row.get("seconds/sample", 0)) for row in rows)
            busy["engines"] = sampling + phases["send"] * (not recipe.rollout.streams) + phases["eval"]
        [(slowest, seconds)] = phases.most_common(1)
        what = _PHASES.get(slowest, "Validating")
        advice = (
            f"{what} took {seconds / total:.0%} of the time. {_remedy(run, slowest)}. {Symptom.slow.advice}"
        )
        hours = sum(row.get("seconds", 0) * _devices(run, row["step"]) for row in rows) / 3600
        return cls(hours, {side: max(0.0, 1 - seconds / total) for side, seconds in busy.items()}, advice)


def _devices(run: RunResults, step: int) -> int:
    """Return how many devices took a step. A run may have been resumed on another layout."""
    placement = Placement.of_training(run.recipe)
    took_it: dict[str, Any] = next(
        (each for each in reversed(run.attempts) if each.get("from_step", 0) < step), {}
    )
    return took_it.get("devices") or placement.nodes * placement.devices


def _remedy(run: RunResults, phase: str) -> str:
    recipe = run.recipe
    if phase == "sample" and isinstance(recipe, Recipe):
        rollout = recipe.rollout
        ratio = fmean(row["length"] / row["max_length"] for row in run.metrics if row.get("max_length"))
        # With K steps ahead, K + 1 steps share the time of one longest response.
        if ratio * (1 + rollout.ahead * rollout.streams) < LONG_TAIL:
            more = f"Set rollout.ahead to {max(4, 2 * rollout.ahead)}{', with rollout.nodes' * (not rollout.nodes)}"
            return f"The mean response had {ratio:.0%} of the length of its step's longest. {more}"
        if rollout.nodes:
            return "Raise rollout.nodes" if rollout.ahead else "Set rollout.ahead, to sample while training"
        return "Give the engines nodes of their own with rollout.nodes, and set rollout.ahead"
    if phase == "train":
        if recipe.train.recompute:
            return "If memory allows, set train.recompute to false; otherwise raise cluster.nodes"
        return "If memory allows, raise train.tokens_per_device; otherwise raise cluster.nodes"
    if phase == "data":
        return (
            "Raise corpus.workers" if isinstance(recipe, Pretraining) else "Keep the results on a faster disk"
        )
    return _REMEDIES.get(phase, "No setting changes that")
