"""Running a model's tool calls. Whatever goes wrong with one becomes text for the model."""

import asyncio
import inspect
import json
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from milepost.concurrency import in_thread
from milepost.errors import MilepostError
from milepost.tools.parsers import ToolCall
from milepost.tools.schemas import Tool

THREADS = 64
"""Calls of plain functions at a time. Async ones have no limit."""


class Toolbox:
    def __init__(self, tools: dict[str, Tool], seconds: float, characters: int) -> None:
        self.tools, self.seconds, self.characters = tools, seconds, characters
        self.threads = asyncio.Semaphore(THREADS)

    async def run(self, call: ToolCall) -> tuple[str, bool]:
        """Return the text for the model, and whether the call failed."""
        text, failed = await self._answer(call)
        if len(text) > self.characters:
            text = f"{text[: self.characters]}\n[{len(text) - self.characters} more characters are left out]"
        return f"Error: {text}" if failed else text, failed

    async def _answer(self, call: ToolCall) -> tuple[str, bool]:
        if call.error:
            return f"the call cannot be read: {call.error}", True
        if (tool := self.tools.get(call.name)) is None:
            return f"there is no tool {call.name!r}. The tools are {', '.join(self.tools)}", True
        try:
            checked = tool.arguments.model_validate(call.arguments)
        except ValidationError as error:
            return "; ".join(
                f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()
            ), True
        arguments = {
            str(field.alias): getattr(checked, name) for name, field in type(checked).model_fields.items()
        }
        limit = asyncio.timeout(None)
        try:
            async with limit:
                result = await self._call(tool, arguments, limit)
            return _as_text(result), False
        except MilepostError:  # The run is set up wrongly, which no model can mend.
            raise
        except (Exception, SystemExit) as error:
            late = f"{call.name} took more than {self.seconds:g} s"
            return late if limit.expired() else f"{type(error).__name__}: {error}", True

    async def _call(self, tool: Tool, arguments: dict[str, Any], limit: asyncio.Timeout) -> Any:
        """Call a tool, timed from its start. A plain function cannot be stopped, so a late one is left to end."""
        now = asyncio.get_running_loop().time
        if inspect.iscoroutinefunction(tool.function):
            limit.reschedule(now() + self.seconds)
            return await tool.function(**arguments)
        async with self.threads:
            limit.reschedule(now() + self.seconds)
            result = await in_thread(partial(tool.function, **arguments))
        return await result if inspect.isawaitable(result) else result


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return result
    plain = to_jsonable_python(
        result, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
    )
    return json.dumps(plain, ensure_ascii=False)
