"""Reading tool calls out of a model's text, in each of the formats that chat templates teach.

A call that cannot be read is still a call, so that the model can be told what was wrong with it.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Why the call could not be read."""


type Parser = Callable[[str, dict[str, Any]], Iterator[ToolCall]]
"""From a turn's text, and the schemas of the tools' parameters by tool."""


def hermes(text: str, _: dict[str, Any]) -> Iterator[ToolCall]:
    """Read Qwen2.5's and Qwen3's calls: JSON between tags."""
    return _tagged(text, _json_call)


def xml(text: str, tools: dict[str, Any]) -> Iterator[ToolCall]:
    """Read Qwen3.5's and Nemotron's calls: a tag for the function, and one for each parameter."""

    def read(body: str) -> ToolCall:
        if not (found := re.fullmatch(r"<function=([^>\n]*)>(.*)</function>", body, re.DOTALL)):
            raise ValueError("it should be <function=NAME>...</function>")
        pairs = [(key, value.removeprefix("\n").removesuffix("\n")) for key, value in _pairs(found[2], *_XML)]
        return _typed(found[1], pairs, tools)

    return _tagged(text, read)


def glm(text: str, tools: dict[str, Any]) -> Iterator[ToolCall]:
    """Read GLM's calls: the name, and then tags for keys and values."""

    def read(body: str) -> ToolCall:
        name, tag, rest = body.partition("<arg_key>")
        return _typed(name.strip(), _pairs(tag + rest, *_GLM), tools)

    return _tagged(text, read)


def llama(text: str, tools: dict[str, Any]) -> Iterator[ToolCall]:
    """Read Llama 3's call: a turn that is all JSON. With no arguments and no tool's name, that is an answer."""
    body = text.strip().removeprefix("<|python_tag|>")
    signs = ("parameters", "arguments", *tools)
    if re.match(r'\{\s*"(name|type)"', body) and any(f'"{sign}"' in body for sign in signs):
        yield _guarded(_json_call, body)


def harmony(text: str, _: dict[str, Any]) -> Iterator[ToolCall]:
    """Read gpt-oss's call: a last message whose header names a recipient."""
    header, _mark, body = text.rpartition("<|start|>")[2].partition("<|message|>")
    if found := re.search(r"to=(?:functions\.)?([\w.-]+)", header):
        yield _guarded(lambda arguments: _call(found[1], json.loads(arguments)), body)


def deepseek(text: str, _: dict[str, Any]) -> Iterator[ToolCall]:
    """Read DeepSeek's calls. V3.1 separates the name from JSON, and V3 has both after a type, the JSON in a fence."""
    begin, separator, end = (
        f"<\uff5ctool\u2581{x}\uff5c>" for x in ("call\u2581begin", "sep", "call\u2581end")
    )

    def read(body: str) -> ToolCall:
        name, _, arguments = body.partition(separator)
        if fenced := re.fullmatch(r"([^\n]*)\n```json\n(.*)```", arguments, re.DOTALL):
            name, arguments = fenced.groups()
        return _call(name.strip(), json.loads(arguments))

    return _tagged(text, read, begin, end)


PARSERS: tuple[Parser, ...] = (hermes, xml, glm, deepseek, llama, harmony)
_XML = (r"\s*<parameter=([^>\n]*)>(.*)", "</parameter>")
_GLM = (r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*)", "</arg_value>")


def _tagged(
    text: str, read: Callable[[str], ToolCall], begin: str = "<tool_call>", end: str = "</tool_call>"
) -> Iterator[ToolCall]:
    before, *parts = text.split(begin)
    if end in before:  # Qwen3-Coder often leaves out the first tag.
        yield ToolCall(error=f"{begin} is missing")
    for part in parts:
        body, closed, _ = part.partition(end)
        yield _guarded(read, body.strip()) if closed else ToolCall(error=f"{end} is missing")


def _guarded(read: Callable[[str], ToolCall], body: str) -> ToolCall:
    try:
        return read(body)
    except (ValueError, RecursionError) as error:
        return ToolCall(error=str(error))


def _json_call(body: str) -> ToolCall:
    if not isinstance(call := json.loads(body), dict):
        raise ValueError("it should be a JSON object")
    arguments = call.get("arguments", call.get("parameters", {}))
    return _call(call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments)


def _call(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("it needs a name, and an object of arguments")
    return ToolCall(name, arguments)


def _pairs(text: str, opening: str, closing: str) -> list[tuple[str, str]]:
    *parts, rest = text.split(closing)
    found = [re.fullmatch(opening, part, re.DOTALL) for part in parts]
    if rest.strip() or not all(found):
        raise ValueError(f"each argument needs its tags, and must end with {closing}")
    return [(each[1], each[2]) for each in found if each]


def _typed(name: str, pairs: list[tuple[str, str]], tools: dict[str, Any]) -> ToolCall:
    """Give the arguments their schema's types. These formats quote nothing, so 12 may be a text or a number."""
    arguments: dict[str, Any] = {}
    for key, value in pairs:
        schema = tools.get(name, {}).get(key, {})
        kinds = [each.get("type") for each in schema.get("anyOf", [schema])]
        if (schema.get("nullable") or "null" in kinds) and value in ("null", "None"):
            arguments[key] = None
            continue
        try:
            arguments[key] = value if "string" in kinds else json.loads(value)
        except ValueError:
            arguments[key] = value
    return ToolCall(name, arguments)
