"""The `choice` reward: which lettered option a response chooses."""

import re
from collections import deque
from collections.abc import Sequence
from string import ascii_uppercase

from milepost.grading.answers import last_boxes

WINDOW = 4000

_TYPESETTING = re.compile(r"\\(?:text\w*|math\w+)|[*_`${}\"]|\\[()\[\]]")
_BARE = r"[B-HJ-Z]|[AI](?! +(?!or\b|and\b|is\b|because\b)[a-z])"
"""A letter without brackets. A and I are also words."""
_OPTION = rf"(?:(?i:option|choice) +)?(?:\(([A-Za-z])\)|\[([A-Z])\]|({_BARE})(?![\w'\u2019-]))"
_ONE = re.compile(_OPTION)
_JOINED = rf"{_OPTION}(?:[ ,/&]*(?:(?i:and/or|or|and|maybe|possibly|perhaps|also)[ ,]+)*{_OPTION})*"
_MARKED = re.compile(
    rf"(?i:\b(?:answers?|choice|option)(?: +(?:is|are|would be|should be|must be))?)\s*[:=-]?\s*(?<=[\s:=])"
    rf"(?i:(?:either|both) +)?(?P<options>{_JOINED})"
)
_CLAIM = re.compile(r"(?i)answers?\b|(?:choice|option) +(?:is|are|would|should|must)")
_DISMISSED = re.compile(
    rf"(?i:\b(?:incorrect|wrong|other) +answers?\b)[^\n.]*"
    rf"|(?i:\banswers?) +{_JOINED} +(?:is|are) +(?:incorrect|wrong|not)\b"
    rf"|(?:,|,? and) +{_OPTION} +is +(?:incorrect|wrong|not)\b"
)
"""What a response says of the options that it does not choose."""
_ALTERNATIVE = re.compile(
    rf"[^\n]*?\b(?:or|and)\b(?: +(?:maybe|possibly|perhaps|also))? +(?=\([A-Z]\)|[A-Z][.)]){_OPTION}"
)


def chosen(response: str, options: Sequence[str] = ()) -> str | None:
    """Return the letters of the last answer that the response states, joined by commas if it names several."""
    text = response.rpartition("</think>")[2][-WINDOW:].replace("<answer>", "\nAnswer: ")
    if boxed := last_boxes(text):
        plain = _plain(boxed, options)
        if found := re.match(_JOINED, plain.upper() if len(plain) == 1 else plain):
            return _letters(found[0])
    text = _DISMISSED.sub(".", _plain(text, options))
    if last := deque((each for each in _MARKED.finditer(text) if _CLAIM.match(each[0])), maxlen=1):
        further = _ALTERNATIVE.match(text, last[0].end())
        return _letters(last[0]["options"] + (f" ({''.join(further.groups(''))})" if further else ""))
    # With no such statement, a response may be the option alone.
    lines = [line for line in text.splitlines() if re.match(r"\(?[A-Z](?:[.):]|$| *(?:,|or|and) )", line)]
    is_alone = (lines and text.startswith(lines[0])) or (lines and text.endswith(lines[-1]))
    return (
        _letters(" ".join(f"{found[0]}," for line in lines if (found := re.match(_JOINED, line))))
        if is_alone
        else None
    )


def _plain(text: str, options: Sequence[str]) -> str:
    """Drop typesetting, and an option's own words after its letter: "(C) Both A and B" names one option."""
    text = _TYPESETTING.sub("", text)
    for letter, option in zip(ascii_uppercase, options, strict=False):
        if words := _TYPESETTING.sub("", str(option)).strip(" ."):
            text = re.sub(rf"(\b{letter}[).:]) *{re.escape(words)}(?!\w)", r"\1", text)
    return re.sub(r"(\s)\1+", r"\1", text).strip()


def _letters(text: str) -> str | None:
    return ", ".join(dict.fromkeys("".join(groups).upper() for groups in _ONE.findall(text))) or None
