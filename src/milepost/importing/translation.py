"""Choosing the source, checking what its rules made, and writing that as a recipe."""

import textwrap
from collections.abc import Sequence
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from milepost.errors import UserError
from milepost.importing import miles, verl
from milepost.importing.ledger import Ledger
from milepost.importing.words import flags, overrides, read_command
from milepost.recipe import Recipe
from milepost.recipe.messages import explain
from milepost.recipe.problems import MIX

_WIDTH = 110


def translate(arguments: Sequence[str], allowed: Sequence[str] = ()) -> Ledger:
    """Translate a command's arguments. `allowed` has the names, or patterns, of the settings that may be left out."""
    command = read_command(arguments)
    if command.is_hydra:
        verl.read(ledger := Ledger(overrides(command.words), "verl"), command.program)
    else:
        miles.read(ledger := Ledger(flags(command.words), "miles"), command.program)
    ledger.close()
    if command.variables:
        ledger.notes.append(
            f"Set {', '.join(command.variables)} in the shell, or under environment in the site file."
        )
    if command.unread:
        ledger.notes.append(f"These parts of the command were not read: {', '.join(command.unread)}.")
    problems = []
    if refused := ledger.refused(list(allowed)):
        problems += ["A recipe cannot express these:", *(f"- {line}" for line in _left_out(ledger, refused))]
        problems.append(
            f"To go on without one, put `--allow {refused[0].lstrip('-')}` before the `--`, or `--allow-all`."
        )
    try:
        ledger.settings = _stated(Recipe.model_validate(ledger.settings))
    except ValidationError as error:
        # That check is of the whole recipe, so its error names no key whose origin could be looked up.
        alone = "rollout.samples is 1" in str(error) and ledger.origins.get(("rollout", "samples"))
        problems.append(explain(error, ledger.origins, alone or f"From {ledger.origin}", Recipe))
    if problems:
        raise UserError("\n".join(problems))
    return ledger


def as_yaml(ledger: Ledger) -> str:
    """Return the recipe, under comments that account for every setting which is not in it."""
    parts = {
        "LEFT OUT, so the run differs from the script's": _left_out(ledger, list(ledger.left_out)),
        "To check": list(dict.fromkeys(ledger.notes)),
        "Not needed": [f"{why}: {', '.join(names)}" for why, names in ledger.needless.items()],
    }
    lines = [f"# Imported from the arguments of {ledger.origin}."]
    for title, items in parts.items():
        lines += [f"# {title}:"] if items else []
        for item in items:
            lines += textwrap.wrap(
                item,
                _WIDTH,
                initial_indent="# - ",
                subsequent_indent="#   ",
                break_on_hyphens=False,
                break_long_words=False,
            )
    body = yaml.safe_dump(
        ledger.settings, sort_keys=False, default_flow_style=None, allow_unicode=True, width=_WIDTH
    )
    return "\n".join([*lines, body])


def _left_out(ledger: Ledger, names: list[str]) -> list[str]:
    return [f"{ledger.shown(name)}: {ledger.left_out[name]}" for name in names]


def _stated(recipe: BaseModel) -> dict[str, Any]:
    """Return the settings that differ from the defaults."""
    return {
        key: value
        for key, value in recipe.model_dump(mode="json", exclude_defaults=True).items()
        if value != {} and (key, value) != ("data", {"source": MIX})
    }
