"""The words beside a number: units, multipliers such as "million", and words that make it another value."""

import re

_SPELLINGS = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "ms": "millisecond",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "day": "",
    "week": "",
    "month": "",
    "yr": "year",
    "mi/h": "mph",
    "km/h": "kph kmh",
    "dollar": "usd",
    "cent": "",
    "degree": "deg",
    "rad": "radian",
    "%": "percent",
}
_UNITS = {
    spelling + plural: unit
    for unit, spellings in _SPELLINGS.items()
    for spelling in [unit, *spellings.split()]
    for plural in ("", "s")[: 1 + (len(spelling) > 1)]
}
# A letter is a variable, and "in" is a preposition, unless \text says otherwise.
_NAMES = "|".join(sorted((name for name in _UNITS if len(name) > 1 and name != "in"), key=len, reverse=True))
MEASURE = (
    rf"(?:(?:square|sq\.?|cubic) )?(?:{_NAMES}|m(?=/s))(?:\^\{{?\d\}}?|[²³])?"
    rf"(?:(?:/| per )(?:{_NAMES}|[hs])(?:\^\d|²)?)?(?![A-Za-z])"
)
"""A pattern for a unit of measure in plain text."""

MULTIPLIERS = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

CHANGES_VALUE = re.compile(
    r"\b(?:hundred|thousand|[a-z]+illion|dozen|half|halve|third|quarter|[a-z]+th(?<!month)|squared|cubed"
    r"|factorial|sqrt|root|pi|times|plus|minus|or|and|not|than|least|most|alpha|beta|gamma|theta"
    r"|remainder|mod|modulo|divided|multiplied|is|are|was|if|unless|never|cannot|fail|impossible|wrong"
    r"|below|above|incorrect|maybe|perhaps|possibly)s?\b"
)
"""Words that are no part of a unit, because they alter the number before them or make a claim about it."""

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: number for number, word in enumerate(_SMALL.split())} | {
    f"{tens}{joint}{ones}" if number else tens: 20 + 10 * row + number
    for row, tens in enumerate(_TENS.split())
    for number, ones in enumerate(_SMALL.split()[:10])
    for joint in "- "
}


def unit_key(written: str) -> str:
    """Return a key that is equal for two spellings of a unit, such as "sq cm" and "\text{ centimeters}^2"."""
    text = re.sub(r"\\text|[\\{}.]", " ", written).lower()
    text = re.sub(r"\b(?:square|sq) +(\w+)", r"\1^2", re.sub(r"\bcubic +(\w+)", r"\1^3", text))
    text = re.sub(r"\b([ap]) m\b", r"\1m", re.sub(r"\bper\b", "/", text))
    return "".join(_UNITS.get(word, word.removesuffix("s")) for word in re.findall(r"[a-z]+|\S", text))
