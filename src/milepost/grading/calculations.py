"""The result at the end of a written calculation."""

import re

_TOKEN = re.compile(
    r"(?P<open>[(\[{]|\\begin\b)|(?P<close>[)\]}]|\\end\b)|(?P<equals>(?<![<>!])=(?!>))|(?P<about>≈|\\approx)"
    r"|(?P<step>\\(?:[Rr]ightarrow|Longrightarrow|implies|iff|Leftrightarrow|therefore)|=>|⇒|\\\\(?=.*=))"
    r"|(?P<list>(?<!\\),(?!\d{3}|\\!| *\\\\)|\\text\{ ?(?:or|and)\b| (?:or|and) |[<>≤≥≠]|\\[lgn]eq?\b)"
)
_EXACT = re.compile(r"\\frac|sqrt|pi|[/√π]")
_FRAGMENT = re.compile(r"^(?:[+*/×]|x \d)|[-+*/×=]$|<<|>>")


def is_calculation(formula: str) -> bool:
    """Say whether this is an equation with no variable on its left."""
    left, equals, _ = formula.partition("=")
    return bool(equals) and not re.search(r"[A-Za-z]", re.sub(r"\\[a-z]+|(?<=[\d)]) ?x(?= *[\d(])", "", left))


def result(formula: str) -> str | None:
    """Return the last side of a chain. A list stays whole, and so does one equation, because the label may be one."""
    sides, approximation = _last_step(formula)
    if approximation and not _EXACT.search(sides[-1]):
        text = approximation
    elif len(sides) > 1 and re.fullmatch(r" *[A-Za-z] *", sides[-1]) and sides[-2].strip().isdecimal():
        text = sides[-2]  # 20 - 3 = 17 = x
    else:
        text = sides[-1] if len(sides) > 2 or is_calculation("=".join(sides)) else "=".join(sides)
    if "\\begin" not in text:
        text = text.replace("&", "").removesuffix("\\\\")
    return None if _FRAGMENT.search(text.strip()) else text.strip() or None


def _last_step(formula: str) -> tuple[list[str], str]:
    """Return the sides of the equation after the last arrow or line break, and what follows a closing ≈."""
    sides: list[str] = []
    depth = start = 0
    about = None
    for token in _TOKEN.finditer(formula):
        depth += bool(token["open"]) - bool(token["close"])
        if depth > 0:
            continue
        if token["list"]:
            return [formula], ""
        if token["about"]:
            about = token
        elif token["step"] or token["equals"]:
            sides = [*sides, formula[start : token.start()]] if token["equals"] else []
            start, about = token.end(), None
    if about:
        return [*sides, formula[start : about.start()]], formula[about.end() :]
    return [*sides, formula[start:]], ""
