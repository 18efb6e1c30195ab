"""Calling a user's reward by the names of its parameters, so that those written for verl and TRL work as they are."""

import inspect
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from milepost.grading.verdicts import CORRECT, Attempt, Grade, Verdict, graded

_BY_PLACE = ("response", "label", "row")
_VERLS = {"response": "solution_str", "label": "ground_truth"}
_FROM_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_LABELS = ("label", "answer", "solution", "ground_truth")


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = list(inspect.signature(function).parameters.values())
        names = [parameter.name for parameter in self.parameters]
        self.is_trl, self.is_verl = "completions" in names, "solution_str" in names

    def arguments(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments of a call.

        Unknown names take in turn those of the response, the label and the row that no parameter names.
        """
        known = _for_trl(attempt) if self.is_trl else _by_name(attempt, self.is_verl)
        names = {each.name for each in self.parameters}
        free = [key for key in _BY_PLACE if not (self.is_trl or names & {key, _VERLS.get(key)})]
        placed, named = list[Any](), dict[str, Any]()
        for place, each in enumerate(self.parameters):
            if each.kind is each.VAR_KEYWORD:
                further = known if self.is_trl else _FROM_VERL if self.is_verl else ()
                named |= {key: known[key] for key in further if key not in names}
            elif each.kind is each.VAR_POSITIONAL:
                placed += [] if self.is_verl else [known[key] for key in free]
            else:
                value = known.get(each.name, attempt.row.get(each.name, each.default))
                if free and each.name not in known and each.kind is not each.KEYWORD_ONLY:
                    in_place = _BY_PLACE.index(free[0]) == place and not self.is_verl
                    value = known[free.pop(0)] if in_place or value is each.empty else value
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
                for key, given in result.items()
                if isinstance(value := _scalar(given), Real) and math.isfinite(value)
            }
            return graded(
                _number(result.get("score")),
                cut,
                parts=parts | ({CORRECT: parts["acc"]} if "acc" in parts else {}),
            )
        if not (parts := {str(key): _number(value) for key, value in result.items()}):
            raise ValueError
        return graded(math.fsum(parts.values()), cut, parts=parts)


def _by_name(attempt: Attempt, is_verl: bool) -> dict[str, Any]:
    """Return the values by their parameters' names. verl hands over its column's own number or list."""
    column = attempt.row.get("reward_model")
    own = column.get("ground_truth") if is_verl and isinstance(column, dict) else None
    return {
        **dict.fromkeys(("response", "solution_str"), attempt.response),
        "label": attempt.label,
        "ground_truth": attempt.label if own is None else own,
        **{key: attempt.row.get(key) for key in ("data_source", "extra_info")},
        "row": attempt.row,
        "prompt": attempt.question,
        "messages": attempt.messages,
    }


def _for_trl(attempt: Attempt) -> dict[str, Any]:
    """Return the values as TRL hands them over: in lists, here of one sample.

    They hold text if the data's `prompt` column does, or else chats.
    """
    prompt, completion = attempt.messages[: attempt.given], attempt.messages[attempt.given :]
    pair = (attempt.question, attempt.response) if attempt.plain else (prompt, completion)
    columns = (
        dict.fromkeys(_LABELS, attempt.label) | attempt.row | {"prompts": pair[0], "completions": pair[1]}
    )
    return {key: [value] for key, value in columns.items()}


def _scalar(result: Any) -> Any:
    return result.item() if getattr(result, "shape", None) == () else result


def _number(result: Any) -> float:
    value = _scalar(result)
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError
    return float(value)
