"""pydantic's findings, as messages that name the file, the line and the likely fix."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from milepost.recipe.document import Keys
from milepost.recipe.pretraining import Pretraining
from milepost.recipe.rewards import Part
from milepost.recipe.schema import Recipe
from milepost.recipe.sft import Sft

_KINDS: dict[type[BaseModel], str] = {
    Recipe: "RL",
    Sft: "recipes with chats",
    Pretraining: "recipes with a corpus",
}
_BECAUSE: dict[type[BaseModel], str] = {
    Sft: ", and this recipe has chats",
    Pretraining: ", and this recipe has a corpus",
}


def explain(error: ValidationError, origins: dict[Keys, str], file: str, root: type[BaseModel]) -> str:
    lines = []
    for finding in error.errors():
        # For a setting that takes several forms, pydantic reports on each, and puts its name among the keys.
        forms = [
            key
            for key in finding["loc"]
            if key == "str" or re.match(r"(dict|function-\w+|literal)\[|constrained-", str(key))
        ]
        if forms and (
            (forms[0] == "str" and isinstance(finding["input"], dict)) or str(forms[0]).startswith("literal")
        ):
            continue
        keys = tuple(str(key) for key in finding["loc"] if key not in forms)
        where = next((origins[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in origins), file)
        lines.append(f"{where}: {_describe(keys, finding, root)}")
    return "\n".join(lines)


def _describe(keys: Keys, finding: ErrorDetails, root: type[BaseModel]) -> str:
    name, value = ".".join(keys).removesuffix(".[key]"), finding["input"]
    match finding["type"]:
        case "extra_forbidden":
            return f"{name} is not a setting. {_suggest(keys, root)}"
        case "missing":
            return f"{name} is missing."
        case "model_type" | "dict_type":
            return f"{name} is {value!r}, but should hold settings, each as `key: value`."
        case "string_pattern_mismatch" if keys[-1] == "[key]":
            return f"{name}: a name may have letters, digits, `_`, `.` and `-`."
        case "string_pattern_mismatch" if (
            keys[0] == "judge"
        ):  # The value may be a key that was put there in error.
            wanted = "an http address with no password or query" if keys[1] == "url" else "a variable's name"
            return f"{name} should be {wanted}."
        case "string_pattern_mismatch":
            return f"{name} is {value!r}, but should name a function, as file.py:function or module:function."
        case "string_type" if isinstance(value, int | float):
            return f"{name} is {value!r}, but should be text. Put it in quotes."
    reason = finding["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return (
        f"{name} is {value!r}, but {reason}."
        if reason.startswith("should")
        else f"{name}: {reason}.".removeprefix(": ")
    )


def _suggest(keys: Keys, root: type[BaseModel]) -> str:
    if keys[-3:-2] == ("reward",):
        return f"A part has {', '.join(Part.model_fields)}."
    section = (keys[0], "*", *keys[2:-1]) if keys[0] in ("eval", "mix") else keys[:-1]
    known = list(_settings(root))
    if len(keys) == 1 and (
        others := [words for kind, words in _KINDS.items() if keys[0] in kind.model_fields]
    ):
        return f"It is for {' and '.join(others)}{_BECAUSE.get(root, '')}."
    siblings = [path[-1] for path in known if path[:-1] == section] + ["extends"] * (not section)
    elsewhere = [".".join(path) for path in known if path[-1] == keys[-1] or ".".join(path) == keys[-1]]
    if close := get_close_matches(keys[-1].lower(), siblings, n=1, cutoff=0.8 if elsewhere else 0.6):
        return f"Did you mean {'.'.join((*keys[:-1], close[0]))}?"
    if elsewhere:
        nested = elsewhere[0].replace(".", ": ", 1)
        return f"Did you mean `{nested}`, indented under its section? On a command line it is {elsewhere[0]}."
    return f"The settings there are: {', '.join(siblings)}."


def _settings(section: type[BaseModel], keys: Keys = ()) -> Iterator[Keys]:
    for name, field in section.model_fields.items():
        yield (*keys, name)
        below = (*keys, name, "*") if get_origin(field.annotation) is dict else (*keys, name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _settings(kind, below)
