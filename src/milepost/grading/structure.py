"""Answers with parts: lists in any order, tuples in their order, and values that are given names."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from milepost.grading.exact import Answer, compare_exactly

type Equal = Callable[[Answer, Answer], bool]

_TOKEN = re.compile(r"(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<comma>, (?:and|or) |[,;]| and | or )")
_NAME = re.compile(
    r"(?P<name>(?:\\text\{[\w ]+\}|\\?[A-Za-z]+(?: [A-Za-z]+)*)(?:_\w|_\{[^{}]*\})?"
    r"'*(?:\((?P<argument>[a-z])\))?"
    r"|\((?:(?:[A-Za-z]|\\[a-z]++)(?:_\w|\([a-z]\))?,? ?)++\)) ?(?:=|\\in(?![a-z]))(?P<value>[^=<>]+)"
)
_CAPTION = re.compile(r"(?:\\text\{[A-Za-z][\w ]+(?:: ?\}|\} ?:)|[A-Za-z]{3}[\w ]*:)(?P<value>.+)")
_FOR_ALL = re.compile(r",? ?(?:\\text\{ ?)?(?:\bfor (?:all|every|any)\b|\\forall)(?!.*(?:[=<>]|\\[lgn]e)).*")
_INEQUALITY = re.compile(r"[<>]|\\(?:[lg]eq?(?:slant)?|neq?|lt|gt)(?![a-z])")
_MATRIX = re.compile(
    r"\\begin\{pmatrix\}(?P<cells>(?:(?!\\begin).)*)\\end\{pmatrix\}(?P<transposed> ?\^ ?\{?(?:T|\\top)\}?)?"
)
_ARROW = re.compile(r"\\(?:[Rr]ightarrow|Longrightarrow|implies|iff)|⇒")
_CURVE = re.compile(r"(?=.*[xyz])(?:[-+^|{}()\dxyz ]|\\(?:sin|cos|tan|log|ln|frac))+")
_AXES = re.compile(r"(?:(?:^|[-+]) ?-?[\d.]* ?(?:[ijk]|\\(?:hat|vec) ?\{[ijk]\}) ?){2,3}")
_AT_A_POINT = re.compile(r"([A-Za-z]'*\([-\d., ]+\)) ?=")
_GROUPING_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_ARITHMETIC = re.compile(r"\\(?:frac|cdot|times|div|sqrt)|(?<=\d) ?x(?= ?\d)|[-+*/^{}()\d. ]")


def same(answer: Answer, label: Answer, equal: Equal) -> bool:
    """Say whether all the parts agree. `equal` compares two that have no parts of their own."""
    if (known := compare_exactly(answer, label)) is not None:
        return known
    if has_inequality(answer) or has_inequality(label):
        # Here "and" and "or" are logic, which the parser would read as a list.
        return (" or " in answer.text) == (" or " in label.text) and equal(answer, label)
    answer, label = _ungrouped(answer, label), _ungrouped(label, answer)
    given, wanted = parts(answer), parts(label)
    if len(given) == len(wanted) == 1:
        return _same_part(given[0], wanted[0], equal)
    if len(given) == 1:
        return (
            _in_order(_coordinates(_unnamed(given[0])), _by_axis(wanted), equal) and "\\{" not in label.text
        )
    if len(wanted) == 1:
        return (
            _in_order(_by_axis(given), _coordinates(_unnamed(wanted[0])), equal) and "\\{" not in answer.text
        )
    for part in given:
        match = next((other for other in wanted if same(part, other, equal)), None)
        if match is None:
            return False
        wanted.remove(match)
    return not wanted


def has_inequality(answer: Answer) -> bool:
    return bool(_INEQUALITY.search(answer.text))


def parts(answer: Answer) -> list[Answer]:
    """Return the members of a list or a set, with each ± written out."""
    text = _FOR_ALL.sub("", answer.text) or answer.text
    if answer.number is not None and "," not in text:
        return [answer]
    if text.startswith("\\{") and text.endswith("\\}") and not re.search(r"[|:]|\\mid", text):
        text = ",".join(_split(text[2:-2])) or text
    found = []
    for part in _split(text) or [text]:
        signs = "+-" if part.count("\\pm") == 1 else "+"
        found += [part.replace("\\pm", sign) if len(signs) > 1 else part for sign in signs]
    members = [Answer.read(re.sub(r"^ ?\+", "", part)) for part in found]
    return [replace(member, unit=member.unit or answer.unit) for member in members]


def _ungrouped(answer: Answer, other: Answer) -> Answer:
    """Drop the commas of 1,024 where it stands beside a single value such as 2^{10}, and so is no list."""
    if "," not in answer.text or "," in other.text or len(parts(other)) > 1:
        return answer
    if answer.number is not None:
        return Answer(answer.text.replace(",", ""), answer.unit)
    if re.search(r"(?:^|=|\\in) ?(?:[(\[]|\\\{)", answer.text):
        return answer  # (1,234) is a point.
    return Answer(_GROUPING_COMMA.sub("", answer.text), answer.unit)


def _by_axis(members: list[Answer]) -> list[Answer]:
    """Sort by axis, so that y = 2, x = 1 is the point (1, 2). Other letters have no agreed order."""
    on_axes = all(re.match(r" ?[xyz] ?=", member.text) for member in members)
    return sorted(members, key=lambda member: member.text.lstrip()[0]) if on_axes else members


def _same_part(answer: Answer, label: Answer, equal: Equal) -> bool:
    if "=" in answer.text and "=" not in label.text and not _NAME.fullmatch(answer.text):
        *_, left, right = sides = answer.text.split("=")
        if _split(right) and right.strip():  # Otherwise the sign is inside brackets, as in a sum's limit.
            result = Answer.read(right)
            step = _ARROW.split(left)
            unsolved = (len(sides) == 2 or len(step) > 1) and _is_unsolved(step[-1], right)
            return not unsolved and same(replace(result, unit=result.unit or answer.unit), label, equal)
    points = [
        found[1].replace(" ", "") for side in (answer, label) if (found := _AT_A_POINT.match(side.text))
    ]
    if len(set(points)) > 1:
        return False  # f(3) = 6 is not f(2) = 6.
    given, wanted = _NAME.fullmatch(answer.text), _NAME.fullmatch(label.text)
    if given and wanted:
        if given["argument"] and wanted["argument"] and given["name"][:-3] == wanted["name"][:-3]:
            return _same_function(given, wanted, equal)
        if Answer.read(given["name"]).key != Answer.read(wanted["name"]).key:
            return equal(answer, label)
    elif (given or wanted) and "=" in (label if given else answer).text:
        return equal(answer, label)
    answer, label = _unnamed(answer), _unnamed(label)
    if (known := compare_exactly(answer, label)) is not None:
        return known
    if len(parts(answer)) > 1 or len(parts(label)) > 1:
        return bool(given or wanted) and same(answer, label, equal)
    rows, wanted_rows = _rows(answer), _rows(label)
    if rows and wanted_rows:
        return len(rows) == len(wanted_rows) and all(map(partial(_in_order, equal=equal), rows, wanted_rows))
    one, other = (_coordinates(side, is_vector=bool(rows or wanted_rows)) for side in (answer, label))
    return _in_order(one, other, equal) if one and other else equal(answer, label)


def _is_unsolved(left: str, right: str) -> bool:
    """Say whether an equation is still to be solved, as 2x = 10 is, and m + n = 33 or f(2) = 6 is not."""
    letters = set(_ARITHMETIC.sub("", left))
    if right.strip() == "0" and len(letters) > 1 and re.search(r"[a-z].*[-+] ?\d+ ?$", left):
        return True  # x + y - 3 = 0 is a line.
    if _CURVE.fullmatch(left.strip()) and re.search(r"\^|\||\\(?:sin|cos|tan|log|ln)", left):
        return not re.search("[xyz]", right)  # So are |x| = 4 and x^2 + y^2 = 1.
    if len(letters) != 1 or re.match(r" ?[a-z](?:\^\{-1\})?\(", left):
        return False
    return (unknown := letters.pop()).islower() and unknown not in _ARITHMETIC.sub("", right)


def _same_function(given: re.Match[str], wanted: re.Match[str], equal: Equal) -> bool:
    """Say whether two definitions agree, as f(m) = 2m and f(n) = 2n do."""

    def body(definition: re.Match[str]) -> Answer:
        argument = definition["argument"]
        pieces = re.split(r"(\\[A-Za-z]+)", definition["value"])
        return Answer.read("".join(p if p[:1] == "\\" else p.replace(argument, r"{\xi}") for p in pieces))

    return same(body(given), body(wanted), equal)


def _unnamed(answer: Answer) -> Answer:
    found = _NAME.fullmatch(answer.text) or _CAPTION.fullmatch(answer.text)
    if not found:
        return answer
    value = Answer.read(found["value"])
    return Answer(value.text, answer.unit or value.unit)


def _rows(answer: Answer) -> list[list[Answer]]:
    """Return the cells of a matrix, and none of anything else."""
    if not (matrix := _MATRIX.fullmatch(answer.text)):
        return []
    rows = [[Answer.read(cell) for cell in row.split("&")] for row in matrix["cells"].split("\\\\")]
    if len(set(map(len, rows))) > 1:
        return []
    return [list(column) for column in zip(*rows, strict=True)] if matrix["transposed"] else rows


def _coordinates(answer: Answer, *, is_vector: bool = False) -> list[Answer]:
    """Return the members of a tuple or a vector. [1, 2] is an interval, unless it is known to be a vector."""
    if rows := _rows(answer):
        return [cell for row in rows for cell in row] if 1 in (len(rows), len(rows[0])) else []
    if is_vector and _AXES.fullmatch(answer.text):  # 2i - j + 3k
        terms = re.findall(r"(-?)([\d.]*)(?:\\[a-z]{3}\{)?([ijk])", answer.text.replace(" ", ""))
        along = {axis: sign + (size or "1") for sign, size, axis in terms}
        axes = "ijk" if "k" in along else "ij"
        return [Answer.read(along.get(axis, "0")) for axis in axes] if len(along) == len(terms) else []
    brackets = answer.text[:1] + answer.text[-1:]
    members = _split(answer.text[1:-1]) if brackets == "()" or (is_vector and brackets == "[]") else []
    return [Answer.read(member) for member in members] if len(members) > 1 else []


def _in_order(given: list[Answer], wanted: list[Answer], equal: Equal) -> bool:
    return len(given) == len(wanted) and all(same(a, b, equal) for a, b in zip(given, wanted, strict=True))


def _split(text: str) -> list[str]:
    """Split at the commas outside all brackets. Empty if the brackets do not pair up."""
    found, depth, start = [], 0, 0
    for token in _TOKEN.finditer(text):
        depth += bool(token["open"]) - bool(token["close"])
        if depth < 0:
            return []
        if token["comma"] and depth == 0:
            found.append(text[start : token.start()])
            start = token.end()
    return [part for part in [*found, text[start:]] if part.strip()] if depth == 0 else []
