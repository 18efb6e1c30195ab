"""A comparison as CSV, LaTeX, figures, a page and console lines."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path

from milepost.console import printable
from milepost.report import latex, training, wording
from milepost.report.arms import Arms, LeftOut
from milepost.report.charts import Chart, overlays
from milepost.report.comparison import Row
from milepost.report.curves import curves
from milepost.report.page import render
from milepost.store import write_atomically

HEADINGS = ("Set", "Arm", "Seeds", "Before", "After ± sd", "Cut off", "Difference (95% interval)")
PREVIEW = "comparison_preview.tex"
_COLUMNS = ("set", "arm", "seeds", "before", "after", "sd", "cut_share", "difference", "low", "high")


def write_comparison(
    rows: list[Row], folder: Path, arms: Arms | None = None, left_out: Sequence[LeftOut] = ()
) -> list[str]:
    """Write the comparison's files, and return the lines to print. With `arms`, their training is compared too."""
    runs, drawn = training.labelled(arms or {}), curves(arms or {})
    figures, published = training.table(runs), _published(arms or {})
    images = {f"curves/{each.name}.{kind}": each.figure(kind) for each in drawn for kind in ("pdf", "svg")}
    page = render(
        "comparison.html",
        rows=rows,
        headings=HEADINGS,
        cells=_cells,
        published=published,
        left_out=left_out,
        training=figures,
        bands=[Chart.of(each.title, images[f"curves/{each.name}.svg"]) for each in drawn],
        charts=list(overlays(runs)),
    )
    notes = [*published, *(f"Left out: {each.run} {each.state}." for each in left_out)]
    files = {"training.csv": _as_csv(figures)} if runs else {}
    files["comparison.html"] = page
    files["comparison.tex"] = latex.table(HEADINGS, [(_cells(row), row.flags) for row in rows], notes)
    files["comparison.csv"] = _csv(rows)
    numbers = {f"curves/{each.name}.csv": _as_csv(each.table()) for each in drawn}
    for group in (images, numbers, files):
        for name, content in group.items():
            write_atomically(folder / name, content)

    table = [(*HEADINGS, ""), *((*_cells(row), "; ".join(row.flags)) for row in rows)] if rows else figures
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    lines += [*published, *(f"Left out: {each}" for each in left_out)]
    lines.append(f"Tables: {', '.join(str(folder / name) for name in files)}")
    if drawn:
        lines.append(f"Figures: {folder / 'curves'}")
        pdfs = [name for name in images if name.endswith(".pdf")]
        write_atomically(folder / PREVIEW, latex.document(bool(rows), pdfs))
        lines.append(f"Both together: {latex.compile_document(folder / PREVIEW) or folder / PREVIEW}")
    return list(map(printable, lines))


def _published(arms: Arms) -> list[str]:
    results = (result for runs in arms.values() for run in runs for result in run.results.values())
    return list(dict.fromkeys(wording.published_figures(each) for each in results if each.published))


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows([_inert(str(label)), *values] for label, *values in rows)
    return text.getvalue()


def _inert(name: str) -> str:
    """Quote a name that starts like a formula, which a spreadsheet would run."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _cells(row: Row) -> tuple[str, ...]:
    shares = row.is_accuracy
    spread = "" if row.spread is None else f" ± {wording.percent(row.spread, shares).removesuffix('%')}"
    difference = "baseline" if row.is_baseline else "not comparable"
    if gain := row.difference:
        noise = "" if gain.excludes_zero else ", within noise"
        difference = f"{wording.points(gain.value, shares)} ({wording.signed_interval(gain, shares)}){noise}"
    before, after = (wording.percent(score, shares) for score in (row.before, row.after))
    cut = wording.percent(row.cut_share)
    return row.set, row.arm, str(row.seeds), before, after + spread, cut, difference


def _csv(rows: list[Row]) -> str:
    """Return the rows as CSV, with scores as unrounded fractions."""
    lines: list[Sequence[object]] = [(*_COLUMNS, "baseline", "flags")]
    for row in rows:
        difference = astuple(row.difference) if row.difference else ("", "", "")
        scores = (row.before, row.after, row.spread, row.cut_share, *difference)
        lines.append((row.set, _inert(row.arm), row.seeds, *scores, row.is_baseline, "; ".join(row.flags)))
    return _as_csv(lines)
