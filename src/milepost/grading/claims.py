"""Which value a sentence gives as its result. Where that is unclear there is none: a guess could be rewarded."""

import re
from dataclasses import replace

from milepost.grading.calculations import is_calculation, result
from milepost.grading.sentences import Value, values, without_asides
from milepost.grading.units import CHANGES_VALUE

HEDGE = r"maybe|perhaps|possibly|alternatively"
_DOUBT = re.compile(
    rf"\b(?:{HEDGE}|cannot (?:solve|find|tell|determine)|might|(?:could|may) (?:also )?be|suppose"
    r"|assume|whether|not sure|unsure|(?:not"
    r"|\w+n't) (?:think|believe))\b"
    r"|\?\W*$|\(or\b(?! [\d./]+%?\))|\b(?:no|wait)[,!]|^(?:let|try)\b(?!.*\b(?:so|then)\b)|\b(?:is"
    r"|was) (?:wrong|incorrect|impossible|a contradiction)",
    re.IGNORECASE,
)
_QUALIFIED_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot)(?: \w+){0,2}|\bas \w+ as|\b(?:or|nor|than|minus|plus|times|least|most"
    r"|between|almost|nearly|though|except|anything but|(?:close|near) to|rule[ds]? out|reject|discard"
    r"|exclude|instead of"
    r"|exceeds?|below|above|under|beyond|up to|twice|half|double|triple|negative|modulo|mod|base"
    r"|(?:is|are|be) (?:over|before|after|from)|(?:divisible|divided|multiplied) by|to the|remainder(?= *$)"
    r"|(?:multiple|factor|divisor|power|root|square|cube|half|third|reciprocal|inverse|opposite)s? of))\W*$",
    re.IGNORECASE,
)
_QUALIFIED_AFTER = re.compile(
    r",? (?:[a-z]+ )?(?:or|and (?:up|above|over|more)|at (?:least|most|best)|below zero|is too|fails"
    r"|(?:is|are|does|do|can) ?n[o']t)\b"
    r"| (?:[a-z]+ )?(?:more|less|fewer|[a-z]+er) (?:[a-z]+ )?than (?:before|that|this|it)\b"
    r"| (?:and an? |to the |out of $|times (?:the|as|that|its|a|more|less|[a-z]+er)\b)|-[a-z]"
)
# A value after one of these words tells when, where or for what, and is not the result.
_CIRCUMSTANCE = re.compile(
    r"\b(?:for|in|on|at|over|after|before|during|within|with|from|per|into|by|among|across|using|of|when|if"
    r"|where|since|because|the|all|each|every|those|these|his|her|their|its|step|case|figure|page|part"
    r"|problem|question)"
    r"(?: (?:the|all|a|first|last|next|other|remaining|day|week|year))* *$",
    re.IGNORECASE,
)
_AMOUNT = re.compile(
    r"\b(?:total|sum|answer|result|profit|probability|area|cost|speed|maximum"
    r"|minimum|average|distance|length|remainder) of *$|\b(?:left with|arrive at|up with) *$"
)
_REASON = re.compile(r"\b(?:because|since|when|whenever|where|if|which (?:occurs|happens|is (?:at|ach)))\b")
CONSEQUENCE = re.compile(r"\b(?:so|thus|therefore|hence|then)\b", re.IGNORECASE)
_COPULA = re.compile(
    r"(?:\b(?:is|are|be|was|were|equals?|equal to|get|gives?|obtain)(?: (?:about|approximately|exactly))?|:)\s*$"
)
_CONDITION = re.compile(r"\b(?:for|at|with|when|if|where|since|because|using|case)\b\W*$", re.IGNORECASE)
_PURPOSE = re.compile(r"\bto [a-z]+(?: the| all)? $")
_PREPOSITION = re.compile(r"\b(?:in|for|by|after|at|with) $")
_OPERATOR = re.compile(r"[+*/×÷=]|[-\N{EN DASH}] |x [\d.(]")
_UNFINISHED = re.compile(r"[\d.]+(?: ?[+*] ?[\d.]+)+")
_JOINT = re.compile(r",? *(?:and|or)? *")
_OPENING = re.compile(
    r"(?:\b(?:about|approximately|approx|exactly|roughly|simply|just|indeed|therefore|thus|then|equal to|actually"
    r"|still|also|clearly|option|choice)\b|[\s,.:\"])*",
    re.IGNORECASE,
)


def announced_value(sentence: str) -> str | None:
    """Return the value of a sentence that follows "The answer is", which is the one that it opens with."""
    found = _grouped(values(without_asides(sentence)))
    if not found or _DOUBT.search(sentence):
        return None
    first = found[0]
    if not _OPENING.fullmatch(first.before) or re.match(
        r"(?: [a-z]+)?,? but\b.*\b(?:so|actually)\b", first.after
    ):
        return concluded_value(sentence, [])
    if other := re.search(r"\(or ([^()]+)\)", sentence):
        return f"{first.text} or {other[1]}"
    conditional = re.match(
        r",?(?: [a-z]+)? (?:if|unless|(?:\w+ )?(?:more|less|fewer)|out of|to *$)", first.after
    )
    if conditional or _is_qualified(first):
        return None
    if any(_is_rival(first, value) for value in found[1:]):
        return None
    return result(first.text)


def concluded_value(sentence: str, stressed: list[str], *, is_alone: bool = False) -> str | None:
    """Return the value of a closing sentence.

    `stressed` is what it emphasises, and `is_alone` that none precedes it.
    """
    if _DOUBT.search(sentence) or "(or " in sentence:
        return None
    found = _main_clause(_grouped(values(without_asides(sentence))))
    marked = {value.text for text in stressed if len(inside := values(text)) == 1 for value in inside}
    chosen = [
        value for value in found if any(re.match(rf"{re.escape(m)}(?: |$)", value.text) for m in marked)
    ]
    if len(chosen) != 1:
        chosen = _candidates(found)
    if not chosen and len(found) == 1 and "=" not in found[0].text and _PREPOSITION.search(found[0].before):
        chosen = found if is_alone or CONSEQUENCE.match(sentence) else []  # So he finishes in 5 hours.
    if not chosen:
        return None
    last = chosen[-1]
    if len(chosen) > 1 and not (_is_result(last) or re.search(r"\bthen *$", last.before)):
        return None
    if _is_qualified(last) or (
        " or " in last.text and "=" not in last.text and not re.search("[<>\\\\]", last.text)
    ):
        return None
    return None if _UNFINISHED.fullmatch(last.text) else result(last.text)


def _is_rival(first: Value, value: Value) -> bool:
    """Say whether a later value completes the first, as in "2 hours and 30 minutes", or competes with it."""
    if value.before == first.after == " in " and not value.after.strip(".") and value.text.isdecimal():
        return True
    if value.before == first.after and re.fullmatch(r"(?: [a-z]+){0,2},? (?:and )?", first.after):
        return not _CIRCUMSTANCE.search(first.after) and not _REASON.search(first.after)
    if re.search(
        r"\b(?:but (?:it is|it's|I get|we get)|remainder(?: is| of)?|otherwise|I think, or) $", value.before
    ):
        return True
    is_case = re.match(r",? (?:for|when)\b", first.after) and re.search(r"\b(?:and|but|or) $", value.before)
    return bool(is_case and re.match(r",? (?:for|when|if|otherwise)\b", value.after))


def _candidates(found: list[Value]) -> list[Value]:
    """Drop the values that only give circumstances, as the 2 and 4 of "$6 for 2 tubs and 4 packets" do."""
    chosen: list[Value] = []
    aside = False
    if (
        len(found) == 2
        and re.search(r"\bnot $", found[0].before)
        and re.fullmatch(",? but ", found[1].before)
    ):
        return found[1:]
    for value in found:
        aside = not _is_result(value) and bool(
            _CIRCUMSTANCE.search(value.before)
            or (aside and re.fullmatch(r"(?: [a-z]+){0,4} and ", value.before))
            or (chosen and _is_result(chosen[-1]) and _PURPOSE.search(value.before))
            or value.after.startswith((" ago", " later"))
        )
        if not aside:
            chosen.append(value)
    return chosen


def _is_result(value: Value) -> bool:
    if "=" in value.text:
        return not _CONDITION.search(value.before) or is_calculation(value.text)
    return bool(_COPULA.search(value.before) or _AMOUNT.search(value.before))


def _is_qualified(value: Value) -> bool:
    """Say whether the words around a value deny it, bound it, or make it a part of another value."""
    following = re.match(r" (?!(?:is|are|was|and|if|times)\b)[a-z]+", value.after)
    return bool(
        (_QUALIFIED_BEFORE.search(value.before) and not value.text.startswith("="))
        or _QUALIFIED_AFTER.match(value.after)
        or (following and CHANGES_VALUE.search(following[0]))
        or (value.text.isdecimal() and re.fullmatch(" (?:times|by|over|point) ", value.after))
    )


def _main_clause(found: list[Value]) -> list[Value]:
    """Return the values after the last "so", and before a reason that follows them."""
    start = max((i for i, value in enumerate(found) if CONSEQUENCE.search(value.before)), default=0)
    for end in range(start + 1, len(found)):
        if _REASON.search(found[end].before) and not re.search(r", |\b(?:is|are) *$", _last_gap(found, end)):
            return found[start:end]
    return found[start:]


def _last_gap(found: list[Value], reason: int) -> str:
    """Return the words before the last value, if they follow a reason: "the rest when 7 is divided by 4 is 3"."""
    return found[-1].before if reason < len(found) - 1 else ""


def _grouped(found: list[Value]) -> list[Value]:
    """Join values with only commas, "and" or "or" between them, so that no member is taken for the answer."""
    groups: list[Value] = []
    for value in found:
        if groups and _OPERATOR.match(value.text) and not re.search(r"[,:;]", value.before):
            # Units interrupt a calculation, as in "3 apples + 4 pears = 7 fruits".
            _, equals, right = value.text.rpartition("=")
            text = equals + right if equals else f"{groups[-1].text} {value.text}"
            groups[-1] = replace(groups[-1], text=text, after=value.after)
        elif (
            groups
            and value.before.strip() in ("or", ", or")
            and is_calculation(value.text)
            and "=" not in groups[-1].text
        ):
            groups[-1] = replace(value, before=groups[-1].before)  # It works out the value before it.
        elif groups and _JOINT.fullmatch(value.before) and not _is_new_clause(groups[-1], value):
            joint = " or " if "or" in value.before else " and " if "and" in value.before else ", "
            groups[-1] = replace(groups[-1], text=groups[-1].text + joint + value.text, after=value.after)
        else:
            groups.append(value)
    return groups


def _is_new_clause(previous: Value, value: Value) -> bool:
    """Say whether a value begins a clause, as in "Since x = 2, y = 5" or "x = 1 and x + y = 3"."""
    if "or" in value.before or "=" not in value.text:
        return False
    is_premise = re.search(r"\b(?:since|if|when|because|as|for) *$", previous.before, re.IGNORECASE)
    is_compound = re.search(r"[-+*/]", value.text.rpartition("=")[0])
    is_solved = re.match(r"[a-z] ?=", value.text) and re.match(r"\d*[a-z] ?[-+] ?\d+ ?=", previous.text)
    return bool(is_compound or is_solved or (is_premise and "and" not in value.before))
