"""Where each built-in reward finds a response's final answer. Each search is linear or reads a bounded window."""

import re
from collections import deque
from collections.abc import Callable

from milepost.grading.claims import HEDGE
from milepost.grading.exact import Answer
from milepost.grading.prose import WINDOW, after_retraction, prose_answer, revision

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_EMPTY_BOX = re.compile(r"\\boxed ?\{ ?\}")
_TYPESETTING = re.compile(r"\\(?:q?quad|text|[()\[\],;: ])|[\s$*{}]")
_BETWEEN_BOXES = re.compile(rf"[,;/]|,?and|[,.]?\(?[Oo]r,?(?:{HEDGE}|else|itis)?,?(?:[a-z]=)?|,(?:{HEDGE})")
_DENIED = re.compile(
    r"(?:(?:\b(?:not|never|cannot)|n't)(?: be| equal(?: to)?)?|[Ii]f \w+(?: answer)? were) (?:[\s$*]|\\[(\[])*$"
)
_DISOWNED = re.compile(
    rf"(?:[ $*,(]|\\[)\]])*+(?:or,? (?:{HEDGE})\b|(?:is|was) (?:wrong|incorrect|not (?:right|correct|the answer)))"
)
_SIGN = re.compile(r"(?:\$|\\[(\[]|= ?|\bis )-$")
_FACTOR = re.compile(r"\\sqrt ?(?:\d|\{\w+\})|\\pi\b|\^(?:\d|\{\d+\})")
_OR_INTEGER = re.compile(r"(?:[ $*]|\\[)\]])*+or \$?(-?\d+)\$?\.?\s*$")
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after an operand is a subtraction or a range, not a sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])[-−]\$?)?(?:{_DIGITS})(?:[eE][-+]?\d+)?(?:/\d+)?")
_AFTER_HASHES = re.compile(rf"(?:[\s*$]|\\\$|\\boxed\{{)*+({_NUMBER.pattern})")

MAX_BOXES = 20
"""How many boxes in a row may make up one answer."""


def last_number(response: str) -> str | None:
    found = deque(_NUMBER.finditer(response), maxlen=1)
    return found[0][0] if found else None


def gsm8k(response: str) -> str | None:
    _, marker, rest = _after_thinking(response).rpartition("####")
    found = _AFTER_HASHES.match(rest)
    return found[1] if marker and found else None


def deepscaler(response: str) -> str | None:
    for marker in ("</think>", "###Response"):
        if marker in response:
            return last_box(response.rpartition(marker)[2])
    return None


def math(response: str) -> str | None:
    """Return the last box, unless it is denied or taken back. Without one, the answer that the prose gives."""
    text = _conclusion(response)
    if not (boxes := deque(_BOX.finditer(text), maxlen=1)):
        return prose_answer(text)
    start = boxes[0].start()
    if not (box := _read_box(text, boxes[0].end())):
        return None
    before, later = text[max(0, start - 40) : start], text[box[1] : box[1] + WINDOW]
    if _DENIED.search(before) or _DISOWNED.match(later):
        return None
    # An "or" after a box mostly brings in another form of the same value, and leaves nothing to resume.
    if resumed := after_retraction(later):
        return prose_answer(resumed)
    answer = last_boxes(text)
    if answer is None or not re.fullmatch(r"-?\d+", answer):
        return answer  # Prose may restate anything else as a decimal, or in other words.
    sign, factor = _SIGN.search(before), _FACTOR.match(later)
    if sign or factor:  # The box holds only a part of the value.
        return f"{'-' if sign else ''}({answer}){factor[0] if factor else ''}"
    if other := _OR_INTEGER.match(later):
        return f"{answer} or {other[1]}"
    revised = revision(later)
    read = Answer.read(revised or "")
    return revised if read.number not in (None, Answer.read(answer).number) and not read.unit else answer


FINDERS: dict[str, Callable[[str], str | None]] = {
    "math": math,
    "deepscaler": deepscaler,
    "gsm8k": gsm8k,
    "last_number": last_number,
}


def final_answer(reward: str, response: str, *, cut: bool, opened_thinking: bool) -> str | None:
    if reward == "last_number":
        return last_number(response)
    if is_thinking(response, opened_thinking):
        return None
    answer = FINDERS[reward](response)
    # Only a closed box shows that an answer was complete when the limit struck.
    if cut and reward == "math" and answer != last_boxes(_conclusion(response)):
        return None
    if cut and reward == "gsm8k" and answer and response.rstrip(",./").endswith(answer):
        return None
    return answer


def is_thinking(response: str, opened_thinking: bool) -> bool:
    """Say whether the response ends inside <think>, which the chat template may have opened."""
    closed = response.rfind("</think>")
    return response.find("<think>", closed + 1) >= 0 or (opened_thinking and closed < 0)


def ends_in_box(response: str) -> bool:
    boxes = deque(_BOX.finditer(response), maxlen=1)
    return bool(boxes) and _read_box(response, boxes[0].end()) is None


def last_box(text: str) -> str | None:
    boxes = deque(_BOX.finditer(text), maxlen=1)
    box = _read_box(text, boxes[0].end()) if boxes else None
    return box[0] or None if box else None


def _after_thinking(response: str) -> str:
    closed = response.rfind("</think>")  # `rpartition` would copy all the thinking.
    return response[closed + len("</think>") :] if closed >= 0 else response


def _conclusion(response: str) -> str:
    """Return what follows the thinking, without empty boxes, which only quote the instruction."""
    return _EMPTY_BOX.sub("", _after_thinking(response))


def last_boxes(text: str) -> str | None:
    """Return the last answer in boxes.

    Boxes joined only by a space, a comma, "and" or "or" are one answer, so a hedge is not its end.
    """
    parts: list[str] = []
    following = None
    for start in reversed(deque(_BOX.finditer(text), maxlen=MAX_BOXES)):
        box = _read_box(text, start.end())
        if box is None or (following and not _joined(text[box[1] : following.start()])):
            break
        parts.insert(0, box[0])
        following = start
    if len(parts) > 1:
        parts = list({Answer.read(part).key: part for part in parts}.values())
    return ", ".join(parts) or None


def _joined(between: str) -> bool:
    if not between.strip(" "):
        return True
    return len(between) < 50 and bool(_BETWEEN_BOXES.fullmatch(_TYPESETTING.sub("", between)))


def _read_box(text: str, start: int) -> tuple[str, int] | None:
    """Return a box's content and end, or None if it never closes."""
    if not text.startswith("{", start):
        bare = re.compile(r"[^\s$]+(?=[\s$])").match(text, start)
        return (bare[0], bare.end()) if bare else None
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return None
