"""A comparison's table in LaTeX, and a document that shows it with the figures."""

import shutil
import subprocess
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from milepost.console import warn
from milepost.store import write_atomically

_ESCAPES = (
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "−": "$-$", "±": r"$\pm$", "×": r"$\times$", '"': "''"}
)
_DOCUMENT = r"""\documentclass{article}
\usepackage[margin=0.85in]{geometry}
\usepackage{booktabs,graphicx}
\pagestyle{empty}
\begin{document}
%s
\end{document}
"""
_TABLE = r"""\begin{table}[!ht]
\centering
\caption{Scores before and after training, as means over the seeds. A difference is in points and paired by problem.
With two seeds or more, its interval covers both the draw of problems and the draw of seeds.}
\medskip
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\input{comparison.tex}}
\end{table}
"""
_FIGURE = r"""\begin{figure}[!ht]
\centering
%s
\caption{Each line is the mean of an arm's seeds, and its band reaches from the lowest seed to the highest.}
\end{figure}
"""
_FIGURES_A_PAGE = 6


def escape(text: str) -> str:
    return "".join(map(_character, text))


def table(headings: Sequence[str], rows: Sequence[tuple[Sequence[str], list[str]]], notes: list[str]) -> str:
    """Return a tabular of rows with their flags. Flags become numbered notes, so that they travel with the numbers."""
    flags = list(dict.fromkeys(flag for _, own in rows for flag in own))
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{tabular}{llrrrrl}", r"\toprule"]
    lines += [" & ".join(map(escape, headings)) + r" \\", r"\midrule"]
    for row, own in rows:
        cells = list(map(escape, row))
        if own:
            cells[1] += f"$^{{{','.join(str(flags.index(flag) + 1) for flag in own)}}}$"
        lines.append(" & ".join(cells) + r" \\")
    lines.append(r"\bottomrule")
    numbered = [f"$^{{{number}}}$ {escape(flag)}" for number, flag in enumerate(flags, 1)]
    lines += [
        rf"\multicolumn{{7}}{{l}}{{\footnotesize {note}}} \\" for note in (*numbered, *map(escape, notes))
    ]
    return "\n".join([*lines, r"\end{tabular}", ""])


def document(has_table: bool, figures: list[str]) -> str:
    """Return a document that takes in comparison.tex and these files as they are."""
    images = [rf"\includegraphics{{{name}}}" for name in figures]
    pages = ("\n".join(images[n : n + _FIGURES_A_PAGE]) for n in range(0, len(images), _FIGURES_A_PAGE))
    return _DOCUMENT % "".join([_TABLE * has_table, *(_FIGURE % page for page in pages)])


def compile_document(source: Path) -> Path | None:
    """Write the PDF beside `source`, if pdflatex is installed and can."""
    (pdf := source.with_suffix(".pdf")).unlink(missing_ok=True)
    if not shutil.which("pdflatex"):
        warn(f"pdflatex is not installed, so {source} is not compiled.")
        return None
    with TemporaryDirectory() as scratch:
        flags = [
            "-no-shell-escape",
            "-halt-on-error",
            "-interaction=nonstopmode",
            f"-output-directory={scratch}",
        ]
        done = subprocess.run(["pdflatex", *flags, source.name], cwd=source.parent, capture_output=True)
        if done.returncode or not (made := Path(scratch) / pdf.name).exists():
            errors = [
                line for line in done.stdout.decode(errors="replace").splitlines() if line.startswith("!")
            ]
            warn(f"pdflatex could not compile {source}. {' '.join(errors[:1])}")
            return None
        write_atomically(pdf, made.read_bytes())
    return pdf


def _character(character: str) -> str:
    """Escape a character. One that pdflatex's fonts lack would stop it, and is written as its number."""
    if character in _ESCAPES or character.isspace():
        return _ESCAPES.get(character, " ")
    is_accented = "À" <= character <= "ÿ" and unicodedata.decomposition(character)
    return character if " " < character <= "~" or is_accented else f"(U+{ord(character):04X})"
