"""The report's curves, each an SVG image that the page carries within it."""

import base64
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from milepost.recipe import Recipe
from milepost.report.runs import RunResults

type Metrics = list[dict[str, Any]]

CURVES = {
    "reward": "Reward",
    "length": "Response length, tokens",
    "cut_share": "Responses cut off",
    "left_out": "Samples without a reward",
    "retired": "Retired problems",
    "turns": "Turns an episode",
    "tool_calls": "Tool calls an episode",
    "tool_errors": "Failed tool calls an episode",
    "logprob_gap": "Log-probability gap",
    "logprob_gap_p99": "Log-probability gap, 99th percentile",
    "grad_norm": "Gradient norm",
    "entropy": "Entropy",
    "equal_groups": "Groups with equal rewards",
    "kl": "KL from the starting model",
    "staleness": "Age of the sampling weights, steps",
    "masked_share": "Tokens masked by importance sampling",
    "teacher_kl": "KL from the teacher",
    "loss_scale": "Loss scale",
    "tflops": "TFLOP/s a device",
}
GROUPS = {
    "reward/(.+)": "Reward by part",
    "source/(.+)/reward": "Reward by source",
    "source/(.+)/share": "Share by source",
}
MARKED_POINTS = 40

_STYLE: Any = {
    "svg.hashsalt": "milepost",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.prop_cycle": "cycler(color=['#1f6fb2', '#d9822b', '#3a9d7c', '#a66bb0', '#7b8794', '#c9b13a'])",
    "grid.color": "#e6e9ed",
    "xtick.color": "#56606b",
    "ytick.color": "#56606b",
    "axes.labelcolor": "#56606b",
    "legend.frameon": False,
    "legend.fontsize": 7.5,
}


@dataclass(frozen=True)
class Chart:
    title: str
    image: str
    """A data URL."""

    @classmethod
    def of(cls, title: str, svg: bytes) -> Self:
        return cls(title, "data:image/svg+xml;base64," + base64.b64encode(svg).decode())


def charts(run: RunResults) -> Iterator[Chart]:
    metrics = run.metrics
    if not isinstance(run.recipe, Recipe) and metrics:
        yield _chart("Loss, nats a token", partial(_losses, run))
        yield _chart("Learning rate", partial(_curve, run.series("lr"), False))
    for name in run.keys:
        if run.evaluated(name) or run.series(f"eval/{name}"):
            yield _chart(f"Score on {name}", partial(_score, run, name))
    for key, title in CURVES.items():
        if series := run.series(key):
            yield _chart(title, partial(_curve, series, key in ("cut_share", "equal_groups")))
    keys = sorted({key for row in metrics for key in row})
    for pattern, title in GROUPS.items():
        if lines := {found[1]: run.series(key) for key in keys if (found := re.fullmatch(pattern, key))}:
            yield _chart(title, partial(_lines, lines))
    if any(key.startswith("seconds") for row in metrics for key in row):
        yield _chart("Seconds by phase", partial(_phases, metrics))


def overlays(runs: dict[str, RunResults]) -> Iterator[Chart]:
    """Yield the curves of several runs, by their labels."""
    for key, title in (
        {"loss": "Loss", "validation_loss": "Validation loss"} | CURVES | {"seconds": "Seconds a step"}
    ).items():
        if lines := {label: series for label, run in runs.items() if (series := run.series(key))}:
            yield _chart(title, partial(_lines, lines))


def _lines(lines: dict[str, dict[int, float]], axes: Axes) -> None:
    for label, series in lines.items():
        axes.plot(
            list(series), list(series.values()), ".-" if len(series) <= MARKED_POINTS else "-", label=label
        )
    axes.legend()


def _losses(run: RunResults, axes: Axes) -> None:
    lines = {
        "training": run.series("loss"),
        "validation": run.losses("validation"),
        "test": run.losses("test"),
    }
    _lines({label: series for label, series in lines.items() if series}, axes)


def _score(run: RunResults, name: str, axes: Axes) -> None:
    other = run.scored_otherwise(name)
    if live := {step: score for step, score in run.series(f"eval/{name}").items() if step not in other}:
        axes.plot(list(live), list(live.values()), ".-", color="C1", label="during training")
    if curve := run.curve(name):
        scores = curve.values()
        errors = [[s.value - s.low for s in scores], [s.high - s.value for s in scores]]
        values = [score.value for score in scores]
        axes.errorbar(
            list(curve), values, errors, fmt="o:", color="C0", capsize=3, label="saved model, 95% interval"
        )
    if name in run.results and run.results[name].is_accuracy:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(bottom=0)
    axes.legend()


def _curve(series: dict[int, float], is_share: bool, axes: Axes) -> None:
    few = len(series) <= MARKED_POINTS
    axes.plot(list(series), list(series.values()), ".-" if few else "-", linewidth=1.5 if few else 0.8)
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(-0.02, 1.02)
    elif min(series.values()) > 0:
        axes.update_datalim([(min(series), 0)])
        axes.set_ylim(bottom=0)


def _phases(metrics: Metrics, axes: Axes) -> None:
    keys = list(dict.fromkeys(key for row in metrics for key in row if key.startswith("seconds/"))) or [
        "seconds"
    ]
    edges = [row["step"] - 0.5 for row in metrics] + [metrics[-1]["step"] + 0.5]
    below = [0.0] * len(metrics)
    for key in keys:
        above = [base + (row.get(key) or 0) for base, row in zip(below, metrics, strict=True)]
        axes.stairs(above, edges, baseline=below, fill=True, label=key.removeprefix("seconds/"))
        below = above
    axes.set_ylim(0, 1.3 * max(below) or 1)
    axes.legend(ncols=5, loc="upper center", handlelength=0.7, columnspacing=0.5, handletextpad=0.2)


def _chart(title: str, draw: Callable[[Axes], None]) -> Chart:
    return Chart.of(title, render_figure(draw, "svg", (3.1, 2.0)))


def render_figure(draw: Callable[[Axes], None], kind: str, inches: tuple[float, float]) -> bytes:
    """Return a figure over the steps, as `svg` or `pdf`. It has no date, so equal data give equal bytes."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=inches, layout="constrained")
        axes = figure.add_subplot(xlabel="step")
        draw(axes)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        undated = {"Date" if kind == "svg" else "CreationDate": None}
        figure.savefig(image := io.BytesIO(), format=kind, metadata=undated)
    return image.getvalue()
