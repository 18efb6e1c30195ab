"""Calling a user's reward by the names of its parameters, so that those written for verl and TRL work as they are."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from milepost.grading.verdicts import CORRECT, Attempt, Grade, Verdict, graded

_BY_PLACE = ("response", "label", "row")
_LABELS = ("label", "answer", "solution", "ground_truth")


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in self.parameters]
        self.is_trl, self.is_verl = "completions" in names, "solution_str" in names

    def arguments(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
        """A parameter with a name that we do not know is the response, the label or the row, by its place."""
        known = _for_trl(attempt) if self.is_trl else _by_name(attempt)
        placed, named = list[Any](), dict[str, Any]()
        for place, each in enumerate(self.parameters):
            by_place = each.kind is not each.KEYWORD_ONLY and place < 3 and not (self.is_trl or self.is_verl)
            if each.kind is each.VAR_KEYWORD:
                further = known if self.is_trl else {}
                named |= {
                    key: further[key] for key in further.keys() - {other.name for other in self.parameters}
                }
            elif each.kind is each.VAR_POSITIONAL:
                placed += [known[key] for key in _BY_PLACE[place:]] if by_place else []
            else:
                value = known.get(
                    each.name,
                    known[_BY_PLACE[place]] if by_place else attempt.row.get(each.name, each.default),
                )
                if value is each.empty:
                    raise TypeError(
                        f"nothing is called {each.name}: there are {', '.join({**known, **attempt.row})}"
                    )
                named.update({each.name: value}) if each.kind is each.KEYWORD_ONLY else placed.append(value)
        return placed, named

    def grade(self, result: Any, cut: bool) -> Grade:
        """Raise ValueError for what is no reward."""
        if self.is_trl:
            [result] = result
        if result is None:  # To TRL, that says only that this function does not apply.
            return Grade(0.0, Verdict.error, left_out=True, abstains=self.is_trl)
        if not isinstance(result, Mapping):
            return graded(_number(result), cut)
        if self.is_verl:  # Its other entries are only for the curves.
            parts = {
                str(key): float(value)
                for key, value in result.items()
                if isinstance(value, Real) and math.isfinite(value)
            }
            return graded(
                _number(result.get("score")),
                cut,
                parts=parts | ({CORRECT: parts["acc"]} if "acc" in parts else {}),
            )
        if not (parts := {str(key): _number(value) for key, value in result.items()}):
            raise ValueError
        return graded(math.fsum(parts.values()), cut, parts=parts)


def _by_name(attempt: Attempt) -> dict[str, Any]:
    return {
        **dict.fromkeys(("response", "solution_str"), attempt.response),
        **dict.fromkeys(("label", "ground_truth"), attempt.label),
        **{key: attempt.row.get(key) for key in ("data_source", "extra_info")},
        "row": attempt.row,
        "prompt": attempt.question,
        "messages": attempt.messages,
    }


def _for_trl(attempt: Attempt) -> dict[str, Any]:
    """TRL hands over lists, here of one sample. They hold text if the data's `prompt` column does, or else chats."""
    prompt, completion = attempt.messages[: attempt.given], attempt.messages[attempt.given :]
    pair = (attempt.question, attempt.response) if attempt.plain else (prompt, completion)
    columns = (
        dict.fromkeys(_LABELS, attempt.label) | attempt.row | {"prompts": pair[0], "completions": pair[1]}
    )
    return {key: [value] for key, value in columns.items()}


def _number(result: Any) -> float:
    value = result.item() if getattr(result, "shape", None) == () else result
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError
    return float(value)
