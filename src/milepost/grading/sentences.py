"""Markdown and LaTeX prose, taken apart into sentences and the values in them.

Callers bound the length of the text, as some of the patterns take quadratic time.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from milepost.grading.units import MEASURE, MULTIPLIERS

_STRUCK_OUT = re.compile(r"~~[^~\n]+~~|<(s|del)>[^<]*</\1>|\\(?:cancel|sout)\{[^{}]*\}")
_MARKUP = re.compile(r"<<[^<>\n]*>>|https?://\S+|```[a-z]*|</?(?:p|div|span|br|h\d) ?/?>")
_EMPHASIS = re.compile(
    r"(?<![\w)}*^\\])(?P<mark>\*{1,3}|_{1,2}|`)(?=[^\s*_])(?P<markdown>[^\n]{1,300}?)(?<=[^\s*])(?P=mark)(?![\w(*])"
    r"|<(?P<tag>b|i|u|em|strong|mark|code)>(?P<html>[^<]*)</(?P=tag)>"
    r"|\\(?:textbf|textit|emph|underline)\{(?P<latex>[-\d.,/ ]+)\}"
)
# Emphasis may have opened before the text began. Between two operands, ** is a power.
_STRAY = re.compile(r"(?<![\w)}* ])\*+(?![\w(])|(?<![\w)}*])\*{2,}(?! )|(?<! )\*{2,}(?![\w(-])")
_MATH = re.compile(
    r"\$\$(?:[^$]|(?<=\\)\$)+?(?<!\\)\$\$|(?<!\\)\\\[(?:(?!(?<!\\)\\\[).)+?\\\]|\\\((?:(?!\\\().)+?\\\)"
    r"|\\begin\{(?P<name>[a-zA-Z*]+)\}(?:(?!\\begin\{(?P=name)).)*?\\end\{(?P=name)\}"
    # A dollar sign before a digit may be money.
    r"|(?<![\\\d])\$(?:(?! ?\.?\d)(?:\\.|[^$\\])++\$|(?:\\.|[^$\\\n])++(?<![ (-])\$(?!\.?\d))",
    re.DOTALL,
)
_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|operatorname) ?\{[^{}]*\}")
_DELIMITERS = re.compile(
    r"(?<!\\)(?:\$|\\[()\[\]])|\\(?:begin|end)\{(?:align|eqnarray|equation|gather|split)[a-z*]*\}"
)
_END = re.compile(
    r"\n|(?<!\.\.)(?<!\bsq)(?<!\bi\.e)(?<!\be\.g)(?<!\bM[rs])(?<!\bMrs)(?<!\bapprox)[.?][)\"]?(?=\s|$)|!(?= +[A-Z])"
)
_WORD = re.compile(
    r"(?<![\\\w^{])(?!(?:sqrt|pi|sin|cos|tan|cot|ln|log|inf|infinity|oo|[A-Z]{2,4})\b)"
    r"[A-Za-z]{2,}+(?:['\N{RIGHT SINGLE QUOTATION MARK}][a-z]+)?(?![(^_\d*])"
    r"|(?<![-+*/=] )(?<!\S)[aAI](?= +[\w$\x00])|\b(?:i\.e|e\.g)\.|[\u0400-\u1fff\u3000-\ud7ff]+"
)
_PIECE = re.compile(
    r"(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<stop>\x01+|[,;:](?=\s|$)|\N{EM DASH}| - (?=\x01))"
)
_MEASURED = re.compile(
    rf" (?:(?:{'|'.join(MULTIPLIERS)})\b ?)?(?:{MEASURE}|(?<=\d\d )[ap]m\b)?", re.IGNORECASE
)
_LETTER_UNIT = re.compile(r"((?:^|= ?)[\d,.]+|\d\$|\d\\\)) ([mgL])$")
_ASIDE = re.compile(r"(?<=\s)\([^()]*\)")
_WORKING = re.compile(r"(?<=\d )\((?:[\d. ]+(?:[-+*/×=][\d. ]+)+)\)\.?$")


@dataclass(frozen=True)
class Value:
    """A number or a formula with its unit, and the prose that parts it from its neighbours."""

    text: str
    before: str
    after: str


def without_emphasis(text: str) -> str:
    text = _MARKUP.sub("", _STRUCK_OUT.sub("", text))
    for _ in range(2):  # Italics may lie inside bold.
        text = _EMPHASIS.sub(_emphasised, text)
    return _STRAY.sub("", text)


def emphasised(text: str) -> list[str]:
    return [_emphasised(found) for found in _EMPHASIS.finditer(text)]


def _emphasised(found: re.Match[str]) -> str:
    return found["markdown"] or found["html"] or found["latex"] or ""


def sentences(text: str) -> list[str]:
    """Split a text into sentences.

    A line break ends a sentence, except inside mathematics. So does a full stop that closes a formula.
    """
    ends = {found.end() for found in _END.finditer(_masked(text))}
    for formula in _MATH.finditer(text):
        if _DELIMITERS.sub("", formula[0]).rstrip().endswith(".") and "\\right." not in formula[0]:
            ends.add(formula.end())
    cuts = sorted(ends)
    pieces = (text[start:end].strip() for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
    return [piece for piece in pieces if re.search(r"[^-\s=*_#>.|]", piece)]


def has_words(sentence: str) -> bool:
    return bool(_WORD.search(_masked(sentence)))


def bare(formula: str) -> str:
    """Strip the delimiters of mathematics and the punctuation of the sentence."""
    return " ".join(_DELIMITERS.sub("", formula).split()).rstrip(" ,;").removesuffix(".").strip()


def without_asides(sentence: str) -> str:
    for aside in reversed(list(_ASIDE.finditer(_masked(sentence)))):
        if _WORD.search(aside[0]):
            sentence = sentence[: aside.start()].rstrip() + sentence[aside.end() :]
    return _WORKING.sub("", sentence)


def values(sentence: str) -> list[Value]:
    """Return each stretch between words that holds a digit or is marked as mathematics."""
    mask = _WORD.sub(lambda word: "\x01" * len(word[0]), _masked(sentence))
    spans: list[tuple[int, int]] = []
    start = depth = 0
    for piece in _PIECE.finditer(mask + "\x01"):
        depth = max(0, depth + bool(piece["open"]) - bool(piece["close"]))
        if piece["stop"] and (depth == 0 or piece[0][0] == "\x01"):
            stretch = mask[start : piece.start()]
            if re.search(r"[\d\x00\\π∞½-¾⅐-⅞]|pi", stretch):
                end = start + len(stretch.rstrip(' .?"/'))
                unit = _MEASURED.match(sentence, end)
                end += len(unit[0].rstrip()) if unit else 0
                start += len(stretch) - len(stretch.lstrip(' "'))
                if not spans or start >= spans[-1][1]:  # The 2 of cm^2 is taken already.
                    spans.append((start, end))
            start, depth = piece.end(), 0
    edges = [0, *(edge for span in spans for edge in span), len(sentence)]
    parts = [sentence[start:end] for start, end in pairwise(edges)]
    return [
        Value(bare(_LETTER_UNIT.sub(r"\1\\text{ \2}", parts[i])), parts[i - 1], parts[i + 1])
        for i in range(1, len(parts), 2)
    ]


def _masked(text: str) -> str:
    """Blank out marked mathematics, keeping the text's length."""
    for pattern in (_MATH, _TEXT):
        text = pattern.sub(lambda found: "\x00" * len(found[0]), text)
    return text
