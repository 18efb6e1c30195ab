"""Tools: typed Python functions, and what a model is told of them."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from milepost.errors import UserError
from milepost.recipe.functions import load_function
from milepost.recipe.problems import TOOLS
from milepost.recipe.rewards import Grading
from milepost.tools.python import run_program


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    arguments: type[BaseModel]
    schema: dict[str, Any]
    """In the form that chat templates take."""


def load_tools(specs: Mapping[str, str], grading: Grading | None = None) -> dict[str, Tool]:
    """Return the tools in the order of their names, as the order in a recipe is no part of a run's ID."""
    tools = {name: _load(name, specs[name]) for name in sorted(specs)}
    run = partial(run_program, grading or Grading())
    return {
        name: replace(tool, function=run) if specs[name] == "python" else tool for name, tool in tools.items()
    }


def schemas_of(specs: Mapping[str, str]) -> list[dict[str, Any]]:
    return [tool.schema for tool in load_tools(specs).values()]


def _load(name: str, spec: str) -> Tool:
    function = resolve_name(TOOLS[spec]) if spec in TOOLS else load_function(spec)
    if not (docstring := inspect.getdoc(function.func if isinstance(function, partial) else function)):
        raise UserError(f"The tool {name} needs a docstring, which tells the model what it does.")
    summary, _, rest = docstring.partition("\nArgs:")
    try:
        arguments = _arguments(name, function, rest)
        parameters = _simplified(schema := arguments.model_json_schema(), schema.get("$defs", {}))
    except (NameError, PydanticUserError) as error:
        raise UserError(f"The types of the tool {name} cannot be told to a model: {error!s:.200}") from None
    parameters.pop("additionalProperties")
    described = {"name": name, "description": summary.strip(), "parameters": parameters}
    return Tool(function, arguments, {"type": "function", "function": described})


def _arguments(name: str, function: Callable[..., Any], explained: str) -> type[BaseModel]:
    """Return a model of the arguments. Each goes by an alias, as pydantic keeps some names for itself."""
    bound, fields = getattr(function, "keywords", ()), dict[str, Any]()
    for number, (key, parameter) in enumerate(inspect.signature(function, eval_str=True).parameters.items()):
        if key in bound:
            continue
        if parameter.annotation is parameter.empty or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise UserError(
                f"The tool {name} must give {key} a type and take it by name, as in `{key}: str`."
            )
        said = re.search(rf"^( +){key}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", explained, re.MULTILINE)
        about: dict[str, Any] = {"description": " ".join(said[2].split())} if said else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        own = default if isinstance(default, FieldInfo) else Field(default)
        fields[f"argument{number}"] = Annotated[parameter.annotation, own, Field(alias=key, **about)]
    return create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _simplified(schema: Any, definitions: dict[str, Any], within: tuple[str, ...] = ()) -> Any:
    """Write a schema as transformers does, since several templates show neither `$ref` nor `anyOf` to the model."""
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if (null := {"type": "null"}) in (choices := schema.get("anyOf", [])) and len(choices) == 2:
        schema = schema.pop("anyOf")[choices[0] == null] | schema | {"nullable": True}
    if name := schema.pop("$ref", "").rpartition("/")[2]:
        schema = ({"type": "object"} if name in within else definitions[name]) | schema
    below = partial(_simplified, definitions=definitions, within=(*within, name))
    for key, value in list(schema.items()):
        # gpt-oss's template fails on a choice whose default is not text.
        useless = key == "default" and (value is None or ("enum" in schema and type(value) is not str))
        if useless or key in ("title", "$defs"):
            del schema[key]
        elif key == "properties":
            schema[key] = {field: below(each) for field, each in value.items()}
        elif key in ("anyOf", "oneOf", "prefixItems"):
            schema[key] = list(map(below, value))
        elif key in ("items", "additionalProperties"):
            schema[key] = below(value)
    return schema
