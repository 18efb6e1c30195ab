"""Self-contained pages. They have no script and may load nothing, and everything put into them is escaped."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from milepost.data import Problem
from milepost.data.findings import KINDS, place
from milepost.recipe import dump_recipe
from milepost.report import wording
from milepost.report.charts import charts
from milepost.report.results import Result
from milepost.report.runs import RunResults
from milepost.report.timing import Timing

RESPONSE_CHARACTERS = 4_000_000
"""About how much of one set's responses a page shows. The files keep them all."""
SHOWN_PROBLEMS = 2000
SHOWN_SAMPLES = 4
SHOWN_ROWS = 50


@dataclass(frozen=True)
class Cell:
    number: int
    problem: Problem
    before: float
    after: float


def render(template: str, **values: object) -> str:
    page = _templates().get_template(template).render(words=wording, version=version("milepost"), **values)
    return page.encode(errors="replace").decode()


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("milepost.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["file_name"] = lambda text: Path(text).name if Path(text).is_absolute() else text
    environment.filters["shorten"] = wording.shorten
    return environment


def run_page(run: RunResults) -> str:
    return render(
        "run.html",
        run=run,
        grids={name: _grid(result) for name, result in run.results.items()},
        allowance={name: _allowance(result) for name, result in run.results.items()},
        timing=Timing.of(run),
        charts=list(charts(run)),
        recipe_text=dump_recipe(run.named({})),
        kinds=KINDS,
        place=place,
        shown_samples=SHOWN_SAMPLES,
        shown_rows=SHOWN_ROWS,
    )


def _grid(result: Result) -> list[Cell]:
    """Return the problems, from the largest gain to the largest loss."""
    cells = [
        Cell(number, problem, result.before.shares[problem.id], result.after.shares[problem.id])
        for number, problem in enumerate(result.before.problems[:SHOWN_PROBLEMS], 1)
    ]
    return sorted(cells, key=lambda cell: (cell.before - cell.after, -cell.after))


def _allowance(result: Result) -> int:
    """Return how many characters of each response the page has room for."""
    samples = min(SHOWN_SAMPLES, result.before.manifest.settings["samples"])
    return RESPONSE_CHARACTERS // (2 * samples * min(SHOWN_PROBLEMS, len(result.before.problems)))
