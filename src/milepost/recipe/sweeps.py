"""Sweeps: one recipe that stands for several, each with a name of its own."""

import re
from itertools import product
from math import prod
from typing import Any

from milepost.errors import UserError
from milepost.recipe.document import Keys

MAX_CELLS = 1000


def cells(sweep: dict[str, Any]) -> dict[str, dict[Keys, Any]]:
    """Return each cell's name and settings.

    A list gives the values of one setting, and a mapping is one named cell. Lists and named cells multiply.
    """
    axes: list[list[tuple[str, dict[Keys, Any]]]] = []
    named = [(name, _dotted(settings)) for name, settings in sweep.items() if isinstance(settings, dict)]
    if named:
        axes.append(named)
    for key, values in sweep.items():
        if isinstance(values, list) and values:
            axes.append(
                [(f"{key.rpartition('.')[2]}-{_word(value)}", _dotted({key: value})) for value in values]
            )
        elif not isinstance(values, dict):
            raise UserError(
                f"sweep.{key} is {values!r}, but should be a list of values, or a named cell's settings."
            )
    if (count := prod(map(len, axes))) > MAX_CELLS:
        raise UserError(f"The sweep has {count:,} cells, and the limit is {MAX_CELLS:,}.")
    found: dict[str, dict[Keys, Any]] = {}
    for choice in product(*axes) if axes else ():
        name = "_".join(_word(part) for part, _ in choice)
        if name in found:
            raise UserError(
                f"Two cells of the sweep would be named {name}. Remove one, or name the cells yourself."
            )
        found[name] = {keys: value for _, settings in choice for keys, value in settings.items()}
    return found


def _dotted(settings: dict[str, Any]) -> dict[Keys, Any]:
    return {tuple(str(key).split(".")): value for key, value in settings.items()}


def _word(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value).rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-")
