"""The recipe's types as a JSON Schema for editors, and as the manual's table of settings."""

import json
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from milepost.recipe.pretraining import Pretraining
from milepost.recipe.schema import Posttraining, Recipe, Training
from milepost.recipe.section import Operational
from milepost.recipe.sft import Sft

_PREFACE = """\
# Settings

`milepost schema --markdown` writes this page from the recipe's types. A setting marked ↻ is left out of the run's ID,
so changing it continues the same run. [Recipes](recipes.md) says how they are put together.
"""
_WORDS = {
    "integer": "whole number",
    "string": "text",
    "boolean": "true, false",
    "array": "list",
    "object": "mapping",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def json_schema() -> dict[str, Any]:
    """Return the schema of a recipe. No key is required, as a recipe may inherit it."""
    kinds = (Recipe, Sft, Pretraining)
    _, schema = models_json_schema([(kind, "validation") for kind in kinds])
    definitions = schema["$defs"]
    keys = {
        key: value for kind in kinds for key, value in definitions.pop(kind.__name__)["properties"].items()
    }
    for definition in definitions.values():
        definition.pop("required", None)
    for name in ("eval", "mix"):
        [(pattern, each)] = keys[name]["patternProperties"].items()
        keys[name]["patternProperties"][pattern] = {"anyOf": [each, {"type": "null"}]}
    keys["eval"]["type"] = keys["mix"]["type"] = keys["sweep"]["type"] = ["object", "null"]
    keys["reward"]["anyOf"].append({"type": "null"})
    extends = {"type": "string", "description": "The name or file of the recipe that this one changes."}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A Milepost recipe",
        "type": "object",
        "additionalProperties": False,
        "properties": {"extends": extends} | keys,
        "$defs": definitions,
    }


def markdown() -> str:
    lines = [_PREFACE]
    kinds: dict[str, type[Training]] = {
        "Every recipe": Training,
        "RL and SFT": Posttraining,
        "RL": Recipe,
        "SFT": Sft,
        "Pretraining": Pretraining,
    }
    for title, kind in kinds.items():
        lines += [f"## {title}\n", "| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
        own = [name for name in kind.model_fields if name in kind.__annotations__]
        lines += [*_rows(kind, own), ""]
    return "\n".join(lines)


def _rows(
    section: type[BaseModel], names: list[str], prefix: str = "", operational: bool = False
) -> Iterator[str]:
    schemas = section.model_json_schema()["properties"]
    for name in names:
        field = section.model_fields[name]
        outside = operational or Operational in field.metadata
        kinds = (field.annotation, *get_args(field.annotation))
        if name != "pins" and (
            below := next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        ):
            path = f"{prefix}{name}.{'NAME.' * (get_origin(field.annotation) is dict)}"
            yield from _rows(below, list(below.model_fields), path, outside)
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
        meaning = " ".join((field.description or "").split()).replace("|", "\\|")
        yield f"| `{prefix}{name}`{' ↻' * outside} | {_takes(schemas[name])} | {default} | {meaning} |"


def _takes(schema: dict[str, Any]) -> str:
    schema = next((option for option in schema.get("anyOf", ()) if option.get("type") != "null"), schema)
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return ", ".join(f"`{choice}`" for choice in choices)
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema]
    return " ".join([_WORDS.get(schema["type"], schema["type"]), *bounds])
