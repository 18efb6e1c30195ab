"""Runs side by side by their training alone, as for a sweep over layouts that has no evaluation set."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean, median

from milepost.report.arms import Arms
from milepost.report.runs import RunResults

HEADINGS = {
    "steps": "Steps",
    "reward": "Mean reward",
    "loss": "Last loss",
    "validation_loss": "Validation loss",
    "grad_norm": "First gradient norm",
    "logprob_gap": "Largest gap",
    "seconds": "Seconds a step",
    "tflops": "TFLOP/s a device",
}


def labelled(arms: Arms) -> dict[str, RunResults]:
    """Label each run. An arm that the user named may hold runs of one seed, which their folders tell apart."""
    found = {}
    for arm, runs in arms.items():
        seeds = Counter(run.recipe.seed for run in runs)
        for run in runs:
            label = f"{arm} seed={run.recipe.seed}" if len(runs) > 1 else arm
            found[f"{label} {run.folder.path}" if seeds[run.recipe.seed] > 1 else label] = run
    return found


def summarize(run: RunResults) -> dict[str, float]:
    """Return a run's main figures.

    The first gradient norm is that of equal weights. Layouts agree on it if they also get the same samples.
    """
    summaries: dict[str, Callable[[list[float]], float]] = {
        "reward": fmean,
        "loss": lambda values: values[-1],
        "validation_loss": lambda values: values[-1],
        "grad_norm": lambda values: values[0],
        "logprob_gap": max,
        "seconds": median,
        "tflops": median,
    }
    found: dict[str, float] = {"steps": len(run.metrics)}
    for key, summary in summaries.items():
        if values := [row[key] for row in run.metrics if row.get(key) is not None]:
            found[key] = summary(values)
    return found


def table(runs: dict[str, RunResults]) -> list[list[str]]:
    """Return the headings and a row for each run, with only the columns that some run has."""
    rows = {label: summarize(run) for label, run in runs.items()}
    keys = [key for key in HEADINGS if any(key in row for row in rows.values())]
    cells = [
        [label, *(f"{row[key]:.6g}" if key in row else "" for key in keys)] for label, row in rows.items()
    ]
    return [["Run", *(HEADINGS[key] for key in keys)], *cells]
