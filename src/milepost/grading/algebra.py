"""Equality by math-verify, with a check of its yes. Only workers import this: it is slow and can hang."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import verify
from math_verify.grader import should_treat_as_complex

from milepost.grading.exact import Answer
from milepost.grading.structure import has_inequality, parts, same

# It warns that its own timeouts are off. The worker has a stricter one.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# By default math-verify takes the m of 2m for a unit, and reads R as r.
_TIDY = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
# Its parser takes any number that follows an integer for a mixed fraction, so 2(3) and "2 3" would be 5.
_FACTOR = re.compile(r"(?<![\d^_])\d+(?= ?(?:[(\[]|\\binom|\\lfloor|\\lceil))|\)(?= ?(?:[(\d]|\\frac))")
_TWO_NUMBERS = re.compile(r"(?<![\d^_])\d+ \d")
_SCIENTIFIC = re.compile(r"^(-?\d+(?:\.\d+)?)e\+?(-?\d{1,3})$")
_BASE = re.compile(r"(?<![\w^{])\d+_\{?(\d+)")
_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\\in ?\\mathbb ?\{R\} ?)?(?:\||\\mid|:)(?P<condition>.*?)\\\}")
_DROPPED = re.compile(r"'|\\prime|\\ldots")
_GROWING = (sympy.Pow, sympy.exp, sympy.factorial, sympy.binomial, sympy.gamma)

ENORMOUS = 100_000
"""A power or factorial of more than this is never worked out."""
DIGITS = 50


def is_equal(answer: str, label: str) -> bool:
    given, wanted = Answer.read(answer), Answer.read(label)
    if has_inequality(given) or has_inequality(wanted):
        regions = _region(given.text), _region(wanted.text)
        if None not in regions:
            return len(_variables(given.text) | _variables(wanted.text)) < 2 and _same_region(*regions)
    return same(given, wanted, _equal)


def is_readable(label: str) -> bool:
    whole = Answer.read(label)
    if _parse(whole.text) is not None or _region(whole.text) is not None:
        return True
    return all(part.is_words or _parse(part.text) is not None for part in parts(whole))


def _equal(answer: Answer, label: Answer) -> bool:
    given, wanted = _parse(_in_radians(answer, label)), _parse(_in_radians(label, answer))
    if given is None or wanted is None or _is_enormous(given) != _is_enormous(wanted):
        return False
    bases = [_BASE.findall(side.text) for side in (answer, label)]
    if all(bases) and bases[0] != bases[1]:
        return False  # The parser drops a number's base.
    if len(_DROPPED.findall(answer.text)) != len(_DROPPED.findall(label.text)):
        return False  # It also reads f' as f, and 5\ldots as 5.
    if given == wanted or _rounds_to(wanted, answer) or _rounds_to(given, label):
        return True
    return not _differ(given, wanted) and verify(wanted, given, timeout_seconds=None)


def _in_radians(angle: Answer, other: Answer) -> str:
    if angle.unit == "degree" and r"\pi" in other.text:
        return rf"({angle.text}) \cdot \pi / 180"
    return angle.text


def _rounds_to(expression: Any, decimal: Answer) -> bool:
    if not (decimal.places and _is_value(expression) and expression.is_number):
        return False
    value = expression.evalf(DIGITS)
    return value.is_Float and abs(sympy.log(abs(value))) < 1000 and decimal.stands_for(Fraction(str(value)))


def _region(text: str) -> Any:
    """Return the real numbers that an interval, an inequality or {x | ...} describes, or None if it is none."""
    if len(sides := re.split(r"(?<=[)\]}]) ?(?:-|\\setminus) ?(?=\\\{)", text)) == 2:
        whole, removed = map(_region, sides)
        return None if None in (whole, removed) else whole - removed
    if builder := _BUILDER.fullmatch(text):
        text = builder["condition"]
    for word, combine in ((" or ", sympy.Union), (" and ", sympy.Intersection)):
        if word in text:
            regions = [_region(part.strip(" ,")) for part in text.split(word)]
            return None if None in regions else combine(*regions)
    found = _parse(re.sub(r"^[a-z] ?\\in(?![a-z])", "", text))
    if found is None or _is_enormous(found):
        return None
    if isinstance(found, sympy.Set):
        return None if found.free_symbols else found.doit()
    if isinstance(found, sympy.Rel | sympy.And) and len(found.free_symbols) == 1:
        # Only a condition that is solved for its variable. Solving one is the model's task.
        relations = found.args if isinstance(found, sympy.And) else [found]
        if all(side.is_Symbol or side.is_number for relation in relations for side in relation.args):
            return sympy.Intersection(*(_solved(relation) for relation in relations))
    return None


def _solved(relation: Any) -> Any:
    plain = relation.func(*(side.doit() for side in relation.args))
    return sympy.S.Reals if plain is sympy.true else plain.as_set()  # x < ∞ is simply true.


def _variables(text: str) -> set[str]:
    """Return the letters that an inequality is about. Those of an interval or of {x | ...} do not matter."""
    letters = re.findall(r"(?<![A-Za-z\\])[A-Za-df-z](?![A-Za-z])", text)
    return set() if _BUILDER.match(text) else set(letters)


def _same_region(given: Any, wanted: Any) -> bool:
    if isinstance(given, sympy.Union) and isinstance(wanted, sympy.Union):
        pieces = [sorted(side.args, key=lambda piece: piece.inf) for side in (given, wanted)]
        return len(pieces[0]) == len(pieces[1]) and all(map(_same_region, *pieces))
    return given == wanted or (not _differ(given, wanted) and verify(wanted, given, timeout_seconds=None))


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Parse by the LaTeX grammar alone. math-verify's reader of plain expressions would pass the text to eval."""
    if _TWO_NUMBERS.search(text):
        return None
    text = _SCIENTIFIC.sub(r"\1 \\cdot 10^{\2}", text)
    try:
        found = latex2sympy(
            normalize_latex(_FACTOR.sub(r"\g<0> \\cdot ", text), _TIDY),
            is_real=not should_treat_as_complex(text),
            normalization_config=None,
            conversion_config=_CONVERSION,
        )
    except MemoryError:
        raise
    except Exception:  # The parser raises plain Exception for text that is not mathematics.
        return None
    if _is_value(found) and list(map(str, found.free_symbols)) == ["i"]:
        with sympy.evaluate(False):
            return found.xreplace(dict.fromkeys(found.free_symbols, sympy.I))
    return found


def _is_value(expression: Any) -> bool:
    return isinstance(expression, sympy.Expr) and not expression.is_Matrix


def _is_enormous(expression: Any) -> bool:
    """Say whether a term is too large to evaluate. Inner terms come first, so none is on the way."""
    for term in sympy.postorder_traversal(expression):
        grows = isinstance(term, _GROWING) and term.args[0] not in (-1, 0, 1) and term.args[-1].is_number
        if grows and (size := abs(term.args[-1].evalf())).is_Float and size > ENORMOUS:
            return True
    return False


def _differ(given: Any, wanted: Any) -> bool:
    """Say whether the values differ at some point, relative to their size.

    math-verify's tolerance is absolute, so to it all tiny numbers are equal.
    """
    if isinstance(given, sympy.Eq) and _is_value(wanted):
        return _differ(given.rhs, wanted)
    if isinstance(given, sympy.Interval) and isinstance(wanted, sympy.Interval):
        return _differ(given.start, wanted.start) or _differ(given.end, wanted.end)
    if isinstance(given, sympy.MatrixBase) and isinstance(wanted, sympy.MatrixBase):
        return given.shape != wanted.shape or any(map(_differ, given, wanted))
    if not (_is_value(given) and _is_value(wanted)):
        return False
    names = sorted({str(symbol) for symbol in given.free_symbols | wanted.free_symbols})
    values = []
    for side in (given, wanted):
        exact = side.xreplace({number: sympy.Rational(str(number)) for number in side.atoms(sympy.Float)})
        point = {s: sympy.Rational(13 + 4 * names.index(str(s)), 7) for s in side.free_symbols}
        values.append(exact.subs(point).doit().evalf(DIGITS))
    if not all(value.is_number and value.is_finite for value in values):
        return False
    if 0 in values:
        # What is 0 but for rounding has no significant digit, and so is not comparable.
        return any(part != 0 and part.is_comparable for part in sympy.Add(*values).as_real_imag())
    return bool(abs(values[0] - values[1]) > max(map(abs, values)) / 10 ** (DIGITS - 10))
