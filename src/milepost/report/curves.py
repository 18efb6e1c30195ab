"""Each arm's curves with a band over its seeds, for the page and as figures for a paper."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean, stdev
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from milepost.recipe import Recipe
from milepost.report.arms import Arms
from milepost.report.charts import MARKED_POINTS, render_figure
from milepost.report.runs import RunResults

COLUMN_INCHES = (3.25, 2.3)
_STYLES = (("-", "o"), ("--", "s"), ("-.", "^"), (":", "D"), ("-", "v"))
"""They tell the arms apart in a grey print too."""

type Band = dict[int, list[float]]
"""By step, the value of each seed."""


@dataclass(frozen=True)
class Curve:
    name: str
    """Of its files."""
    title: str
    bands: dict[str, Band]
    is_share: bool = False

    def draw(self, axes: Axes) -> None:
        """Draw each arm's mean, in a band from its lowest seed to its highest."""
        lines = []
        for band, (dashes, marker) in zip(self.bands.values(), cycle(_STYLES)):
            style: dict[str, Any] = {"marker": marker} if len(band) <= MARKED_POINTS else {}
            steps, low, mean, high = list(band), *(list(map(of, band.values())) for of in _SUMMARIES)
            lines += axes.plot(steps, mean, linestyle=dashes, linewidth=1.2, markersize=3, **style)
            axes.fill_between(steps, low, high, color=lines[-1].get_color(), alpha=0.18, linewidth=0)
        axes.set_ylabel(textwrap.fill(self.title, 32))
        if self.is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(lines, [textwrap.fill(textwrap.shorten(arm, 130), 44) for arm in self.bands])

    def figure(self, kind: str) -> bytes:
        return render_figure(self.draw, kind, COLUMN_INCHES)

    def table(self) -> Iterator[tuple[Any, ...]]:
        yield "arm", "step", "seeds", "mean", "sd", "min", "max"
        for arm, band in self.bands.items():
            for step, values in band.items():
                spread = stdev(values) if len(values) > 1 else ""
                yield arm, step, len(values), fmean(values), spread, min(values), max(values)


_SUMMARIES: tuple[Any, ...] = (min, fmean, max)


def curves(arms: Arms) -> list[Curve]:
    """Return the curves of the reward or the validation loss, and of the score on each set."""
    found = [
        Curve(key, title, {arm: _band([_metric(run, key) for run in runs]) for arm, runs in arms.items()})
        for key, title in (("reward", "Training reward"), ("validation_loss", "Validation loss"))
    ]
    everyone = [run for runs in arms.values() for run in runs]
    for name in dict.fromkeys(name for run in everyone for name in run.results):
        is_share = all(run.results[name].is_accuracy for run in everyone if name in run.results)
        bands = {
            arm: _band([_scores(run, name) for run in runs if name in run.results])
            for arm, runs in arms.items()
        }
        title = f"{'Accuracy' if is_share else 'Mean reward'} on {name}"
        found.append(Curve(f"score-{name}", title, bands, is_share))
    return [
        Curve(each.name, each.title, drawn, each.is_share)
        for each in found
        if (drawn := {arm: band for arm, band in each.bands.items() if band})
    ]


def _band(seeds: list[dict[int, float]]) -> Band:
    """Return the values at the steps that every seed has, so that the mean does not jump where one ends."""
    steps = sorted(set.intersection(*map(set, seeds))) if seeds else []
    return {step: [each[step] for each in seeds] for step in steps}


def _metric(run: RunResults, key: str) -> dict[int, float]:
    series = run.losses("validation") if key == "validation_loss" else run.series(key)
    return {step: value for step, value in series.items() if step <= run.recipe.train.last_step}


def _scores(run: RunResults, name: str) -> dict[int, float]:
    """Return the saved models' scores and, between them, the running engines', unless those have FP8 weights."""
    quantized = isinstance(run.recipe, Recipe) and run.recipe.rollout.fp8
    live, other = {} if quantized else _metric(run, f"eval/{name}"), run.scored_otherwise(name)
    saved = {
        step: score.value for step, score in run.curve(name).items() if step <= run.recipe.train.last_step
    }
    return {step: value for step, value in live.items() if step not in other} | saved
