"""A comparison as CSV, LaTeX, a page and console lines."""

import csv
import io
from dataclasses import astuple
from pathlib import Path

from milepost.report import training, wording
from milepost.report.charts import overlays
from milepost.report.comparison import Arms, Row
from milepost.report.page import render
from milepost.store import write_atomically

HEADINGS = ("Set", "Arm", "Seeds", "Before", "After ± sd", "Cut off", "Difference (95% interval)")
_COLUMNS = ("set", "arm", "seeds", "before", "after", "sd", "cut_share", "difference", "low", "high")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "−": "$-$", "±": r"$\pm$", "\n": " "}
)


def write_comparison(rows: list[Row], folder: Path, arms: Arms | None = None) -> list[str]:
    """Returns the lines to print. With `arms`, their training is compared too."""
    runs = training.labelled(arms or {})
    figures = training.table(runs)
    page = render(
        "comparison.html",
        rows=rows,
        headings=HEADINGS,
        cells=_cells,
        training=figures,
        charts=list(overlays(runs)),
    )
    writer = csv.writer(text := io.StringIO())
    writer.writerows([_inert(label), *values] for label, *values in figures)
    files = {"training.csv": text.getvalue()} if runs else {}
    files |= {"comparison.html": page, "comparison.tex": _latex(rows), "comparison.csv": _csv(rows)}
    for name, content in files.items():
        write_atomically(folder / name, content)
    table = [(*HEADINGS, ""), *((*_cells(row), "; ".join(row.flags)) for row in rows)] if rows else figures
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
    return [*lines, f"Tables: {', '.join(str(folder / name) for name in files)}"]


def _inert(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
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
    """Scores are fractions, unrounded."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow((*_COLUMNS, "baseline", "flags"))
    for row in rows:
        difference = astuple(row.difference) if row.difference else ("", "", "")
        scores = (row.before, row.after, row.spread, row.cut_share, *difference)
        writer.writerow((row.set, _inert(row.arm), row.seeds, *scores, row.is_baseline, "; ".join(row.flags)))
    return text.getvalue()


def _latex(rows: list[Row]) -> str:
    """Flags become numbered notes, so that they travel with the numbers."""
    notes = list(dict.fromkeys(flag for row in rows for flag in row.flags))
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{tabular}{llrrrrl}", r"\toprule"]
    lines += [" & ".join(heading.translate(_LATEX) for heading in HEADINGS) + r" \\", r"\midrule"]
    for row in rows:
        cells = [cell.translate(_LATEX) for cell in _cells(row)]
        if row.flags:
            cells[1] += f"$^{{{','.join(str(notes.index(flag) + 1) for flag in row.flags)}}}$"
        lines.append(" & ".join(cells) + r" \\")
    lines.append(r"\bottomrule")
    for number, note in enumerate(notes, 1):
        lines.append(rf"\multicolumn{{7}}{{l}}{{\footnotesize $^{{{number}}}$ {note.translate(_LATEX)}}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])
