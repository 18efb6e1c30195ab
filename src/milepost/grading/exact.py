"""The comparisons that need no algebra: the same text once tidied, or the same rational number."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Self

from milepost.grading.spelling import respell
from milepost.grading.units import CHANGES_VALUE, MEASURE, MULTIPLIERS, NUMBER_WORDS, unit_key

MAX_LENGTH = 2000
"""A longer answer equals only its own text."""

ROUNDED_PLACES = 6
"""A decimal of this many places stands for any value that rounds to it."""

_DEGREES = re.compile(r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b")
_OF_DEGREES = re.compile(
    r"(?P<function>\\(?:sin|cos|tan|cot|sec|csc)(?:\^\d|\^\{\d\})?) ?(?P<open>[({] ?)?"
    rf"(?P<angle>\d+(?:\.\d+)?) ?(?:{_DEGREES.pattern})(?(open) ?[)}}])"
)
_REPEATING = re.compile(r"(-?)(\d*)\.(\d*) ?\\(?:overline|bar) ?\{(\d+)\}")
_TRAILING_OFF = re.compile(r"(-?)(\d*)\.(\d{0,9}?)(\d{1,9}?)\4{2,} ?\\ldots")
_MULTIPLIED = re.compile(rf"(-?\d{{1,9}}(?:\.\d{{1,9}})?) ?(\\text\{{ ?)?({'|'.join(MULTIPLIERS)})\b(.*)")
_ORDINAL = re.compile(r"(\d+)(?:st|nd|rd|th|\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}*)(?: [A-Za-z]+)?")
_UNIT = re.compile(
    r"(?P<value>.*?[\w})\]]) ?(?P<unit>\\?%|(?:\\text\{[A-Za-z ./-]+(?:\^\d)?\}(?:\^\{?\d\}?)?[ /]*)+"
    rf"|(?<=[\d}}] )[a-z]{{4,}}(?:[ /][a-z]+)*(?:\^\{{?\d\}}?)?|(?:(?<=[\d}}])|(?<=[\d}}] )|(?<=pi )){MEASURE}"
    r"|(?<=\d )(?:[ap]\.m|[AP]\.?M)|(?<=:\d\d )[ap]m)"
)
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d+)(?:\.\d*)?(?:[eE][-+]?\d{1,3})?|\.\d+"
_RATIONAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?\d+))?"
    r"|(?P<whole>\d*) ?\\frac ?\{ ?(?P<over>-?\d+) ?\} ?\{ ?(?P<under>-?\d+) ?\}"
    r"|(?P<mixed>\d+) (?P<part>\d+/0*[1-9]\d*))"
)
_IN_BASE = re.compile(r"(\d+) (?:\\text\{ ?)?\(?(?:in )?base (\d+)\)?\}?")
_WORDS = re.compile(r"[^\W\d_]{3,}(?: [^\W\d_]+)*|[^\W\d_]{2}(?: [^\W\d_]{2,})+|[Nn][Oo]")
_TIME = re.compile(r"[0-2]?\d:[0-5]\d")
_CHOICE = re.compile(r"(?:(?:[Oo]ption|[Cc]hoice) (?=\(?[A-Z]\)?$)\(?|\(|(?=.\)))([A-Z])\)?")
_CHOICE_AND_VALUE = re.compile(
    r"(?P<text>\\text\{ ?)?\(?(?P<letter>[A-E])\) ?(?(text)\}) ?"
    r"(?P<value>(?!.*\b(?:[A-E]\)|or\b|not\b|is\b))(?:-?(?:\d|\\frac|\\sqrt)|[A-Za-z][a-z ]{2}).*)"
)


@dataclass(frozen=True)
class Answer:
    """An answer or a label, with what is only typesetting removed and its unit set apart."""

    text: str
    unit: str = ""
    choice: str = ""
    """The letter of an answer like (C) 113."""

    @classmethod
    def read(cls, source: str) -> Self:
        if len(source) > MAX_LENGTH or source.isdecimal():
            return cls(source.strip())
        text = respell(source)
        if chosen := _CHOICE_AND_VALUE.fullmatch(text.strip()):
            return replace(cls.read(chosen["value"]), choice=chosen["letter"])
        text, degrees = _DEGREES.subn("", _OF_DEGREES.sub(r"\g<function>(\g<angle>\\pi/180)", text))
        text = text.strip().rstrip(". ")
        if repeating := _REPEATING.fullmatch(text) or _TRAILING_OFF.fullmatch(text):
            sign, whole, once, period = repeating.groups()
            numerator = int(whole + once + period) - int(whole + once or 0)
            return cls(f"{sign}{numerator}/{'9' * len(period)}{'0' * len(once)}")
        if multiplied := _MULTIPLIED.fullmatch(text):
            digits, opening, word, rest = multiplied.groups("")
            text = f"{Fraction(digits) * MULTIPLIERS[word]}{opening}{rest}".removesuffix(opening + "}")
        if len(forms := re.split(",? or ", text)) == 2:  # 3/4 or 0.75 is one value, said twice.
            one, other = map(cls.read, forms)
            if one.number is not None and (one.number, one.unit) == (other.number, other.unit):
                return one
        if based := _IN_BASE.fullmatch(text):
            return cls(f"{based[1]}_{{{based[2]}}}")
        if bare := _CHOICE.fullmatch(text) or _ORDINAL.fullmatch(text):
            return cls(bare[1])
        if (found := _UNIT.fullmatch(text)) and not CHANGES_VALUE.search(found["unit"].lower()):
            return cls(found["value"], unit_key(found["unit"]))
        return cls(text, "degree" if degrees and _RATIONAL.fullmatch(text) else "")

    @cached_property
    def number(self) -> Fraction | None:
        if len(self.text) > MAX_LENGTH or not (found := _RATIONAL.fullmatch(self.text)):
            return None
        if self.text.isdecimal():
            return Fraction(int(self.text))
        if found["mixed"]:
            value = int(found["mixed"]) + Fraction(found["part"])
        elif not (divisor := int(found["bottom"] or found["under"] or 1)):
            return None
        else:
            top = Fraction((found["top"] or found["over"]).replace(",", ""))
            value = int(found["whole"] or 0) + top / divisor
        return -value if found["sign"] == "-" else value

    @property
    def places(self) -> int:
        """The digits after the point, if this is a plain decimal."""
        found = re.fullmatch(r"[-+]?\d*\.(\d+)", self.text)
        return len(found[1]) if found else 0

    @property
    def is_words(self) -> bool:
        return bool(_WORDS.fullmatch(self.text)) and " and " not in self.text and " or " not in self.text

    @property
    def is_blank(self) -> bool:
        """Whether nothing here could be an answer."""
        return not any(character.isalnum() for character in self.text)

    @property
    def key(self) -> str:
        """A text that is equal for two answers that are plainly the same."""
        if (number := self.number) is not None:
            return str(number)
        if self.is_words:
            return re.sub("^(?:an|the) ", "", self.text.casefold())
        return re.sub(r"(?<!\d) | (?!\d)", "", self.text)

    def stands_for(self, value: Fraction) -> bool:
        """Say whether this is `value` written out to enough places, as 0.333333 is for 1/3."""
        if self.places < ROUNDED_PLACES or (number := self.number) is None:
            return False
        return round(value, self.places) == number and abs(value - number) * 100_000 <= abs(value)


def compare_exactly(answer: Answer, label: Answer) -> bool | None:
    """Say whether the two are equal, or None if it takes algebra to tell."""
    if answer.is_blank or (answer.unit and label.unit and answer.unit != label.unit):
        return False
    if answer.choice and label.choice and answer.choice != label.choice:
        return False
    if answer.key == label.key or answer.choice == label.text != "" or label.choice == answer.text:
        return True
    if max(len(answer.text), len(label.text)) > MAX_LENGTH:
        return False
    for words, other in ((answer, label), (label, answer)):
        if other.number is not None and words.text.lower() in NUMBER_WORDS:
            return other.number == NUMBER_WORDS[words.text.lower()]
    if answer.is_words and label.is_words and " " in label.text:
        return answer.key.removesuffix("s") == label.key.removesuffix("s")  # No solution, or no solutions.
    if (answer.is_words or label.is_words) and (answer.text + label.text).replace(" ", "").isalpha():
        return False  # To algebra, "seat" and "east" are the same product.
    if _TIME.fullmatch(answer.text) and _TIME.fullmatch(label.text):
        return answer.text.lstrip("0") == label.text.lstrip("0")  # 4:30 and 2:15 are the same ratio.
    given, wanted = answer.number, label.number
    if given is None or wanted is None or ("," in answer.text and "," in label.text):
        return None  # 100,200 may be a list.
    if "%" in (answer.unit, label.unit) and "" in (answer.unit, label.unit):
        return given == wanted * 100 if answer.unit else given * 100 == wanted
    if answer.places and label.places:
        return False
    return answer.stands_for(wanted) or label.stands_for(given)
