"""The layouts of chats for SFT: messages, ShareGPT, Alpaca, and a prompt with its completion."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.data.layouts import plain_name
from milepost.data.problems import Messages
from milepost.data.rows import Row, file_kind
from milepost.errors import UserError
from milepost.recipe.sft import Chats

WHOLE = ("messages", "conversations", "conversation", "chat", "dialogue")
PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
COMPLETIONS = ("completion", "response", "output", "solution")
_FURTHER = ("input", "context")
"""These follow a prompt that is text."""
ANSWER = "answer"
"""The completion's column when there is no other. Beside one, it holds only the final result."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(
        ("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"
    ),
}
_WEIGHTS = ("weight", "train", "training", "loss", "step_loss_mask", "loss_mask")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_LISTED = re.compile(r"\s*\[\s*\{")
_SPEAKER = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(_ROLES)})["']""", re.IGNORECASE)
"""It tells a list of messages from an answer that is a list of other objects."""


@dataclass(frozen=True)
class Dialogue:
    messages: Messages
    """They end with the last assistant's message that is trained, or there are none."""
    weights: list[float]
    """Of each message. Only an assistant's is above 0."""
    tools: list[dict[str, Any]]
    options: dict[str, Any]
    """Of the chat template."""


def is_header(names: list[str], chats: Chats) -> bool:
    plain = set(map(plain_name, names))
    if chats.prompt_column:
        return plain_name(chats.prompt_column) in plain
    return bool(plain & set(WHOLE) or (sum(map(bool, names)) > 1 and plain & set(PROMPTS)))


def read_dialogue(row: Row, chats: Chats) -> Dialogue:
    cells = {plain_name(name): None if _is_empty(cell) else cell for name, cell in row.cells.items()}
    if file_kind(Path(row.file)) in (".parquet", ".arrow"):  # Each row has the keys of all rows there.
        cells = {name: _without_nulls(cell) for name, cell in cells.items()}
    try:
        weighed = _turns(cells, row, chats)
        system = cells.get("system") or cells.get("system_prompt")
        if system and weighed and weighed[0][0]["role"] != "system":
            weighed.insert(0, (_message({"role": "system", "content": system}), 0.0))
        while weighed and not weighed[-1][1]:
            weighed.pop()
        messages = _with_names([message for message, _ in weighed])
        tools = [_tool(each) for each in _decoded(cells.get("tools") or cells.get("functions")) or []]
        options = dict(_decoded(cells.get("chat_template_kwargs")) or {})
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        reason = (
            error
            if type(error) is ValueError
            else f"it is not laid out as one ({type(error).__name__}: {error})"
        )
        raise UserError(f"{row.place}: cannot read the chat: {reason}.") from None
    return Dialogue(messages, [weight for _, weight in weighed], tools, options)


def _turns(cells: dict[str, Any], row: Row, chats: Chats) -> list[tuple[dict[str, Any], float]]:
    """Return each message with its weight. Of a prompt, even the assistant's messages are only context."""
    whole = None if chats.completion_column else _column(cells, chats.prompt_column, WHOLE, row)
    completion = _completion_column(cells, row, chats)
    if whole and (whole in WHOLE or not completion):
        listed = _listed(cells[whole], None)
        has_answer = completion and cells[completion] is not None
        if not (has_answer and listed and _message(listed[-1])["role"] != "assistant"):
            return _weighed(listed)
    prompt = whole or _prompt_column(cells, row, chats)
    if not (prompt and completion):
        raise UserError(
            f"{row.place}: a chat is a column of messages, or a prompt and a completion. The columns are: "
            f"{', '.join(row.cells):.400}. Name yours as chats.prompt_column and chats.completion_column."
        )
    asked = cells[prompt]
    further = [
        cells[name] for name in _FURTHER if cells.get(name) is not None and name not in (prompt, completion)
    ]
    if further and asked is not None and not _has_messages(asked):
        asked = "\n\n".join(map(_as_written, [asked, *further]))
    history = [
        each
        for question, answer in _decoded(cells.get("history")) or []
        for each in (*_listed(question, "user"), *_listed(answer, "assistant"))
    ]
    context = [(message, 0.0) for message, _ in _weighed(_listed(asked, "user"))]
    return (
        [*_weighed(history), *context, *_weighed(_listed(cells[completion], "assistant"))] if context else []
    )


def _prompt_column(cells: dict[str, Any], row: Row, chats: Chats) -> str | None:
    found = [name for name in PROMPTS if name not in _FURTHER and cells.get(name) is not None]
    if chats.prompt_column or not found:
        usual = ("input",) * (cells.get("input") is not None) + (*PROMPTS, *WHOLE)
        return _column(cells, chats.prompt_column, usual, row)
    if any(cells[name] != cells[found[0]] for name in found):
        raise UserError(
            f"{row.place}: the prompt could be {' or '.join(found)}. Set chats.prompt_column. "
            "To have both, name the second column input."
        )
    return found[0]


def _completion_column(cells: dict[str, Any], row: Row, chats: Chats) -> str | None:
    if not chats.completion_column and len(found := [name for name in COMPLETIONS if name in cells]) > 1:
        if cells.keys() & set(WHOLE):
            return None
        raise UserError(
            f"{row.place}: the completion could be {' or '.join(found)}. Set chats.completion_column."
        )
    return _column(cells, chats.completion_column, (*COMPLETIONS, ANSWER), row)


def _column(cells: dict[str, Any], named: str | None, usual: tuple[str, ...], row: Row) -> str | None:
    if named and plain_name(named) not in cells:
        raise UserError(
            f"{row.place}: there is no column {named}. The columns are: {', '.join(row.cells):.400}."
        )
    return plain_name(named) if named else next((name for name in usual if name in cells), None)


def _listed(cell: Any, role: str | None) -> list[Any]:
    """Return a cell's messages. Plain text is one message of `role`."""
    if isinstance(cell, str) and (_has_messages(cell) if role else _LISTED.match(cell)):
        with suppress(json.JSONDecodeError):
            return json.loads(cell)
        raise ValueError("its messages are text that is not valid JSON")
    if _is_empty(cell):
        return []
    if isinstance(cell, list):
        return cell
    if not role:
        raise ValueError(f"{cell!r:.60} is not a list of messages, and there is no completion")
    return [cell if isinstance(cell, dict) else {"role": role, "content": getattr(cell, "text", cell)}]


def _has_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_LISTED.match(cell) and _SPEAKER.search(cell))
    return isinstance(cell, list | dict)


def _is_empty(cell: Any) -> bool:
    """Say whether a cell is empty, which pandas writes as NaN."""
    return cell is None or cell == "" or (isinstance(cell, float) and math.isnan(cell))


def _as_written(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(getattr(cell, "text", cell))


def _weighed(listed: list[Any]) -> list[tuple[dict[str, Any], float]]:
    """Return each turn with its weight. ShareGPT's separate messages for a text and its calls become one."""
    weighed: list[tuple[dict[str, Any], float]] = []
    for given in listed:
        message = _message(given)
        weight = float(next((given[key] for key in _WEIGHTS if given.get(key) is not None), 1))
        if not 0 <= weight < math.inf:
            raise ValueError(f"a message has the weight {weight:g}, and it should be 0 or more")
        before = weighed[-1][0] if weighed else {}
        if before.get("role") == "assistant" and message.get("tool_calls") and not message["content"]:
            before["tool_calls"] = [*before.get("tool_calls", []), *message["tool_calls"]]
        else:
            weighed.append((message, weight * (message["role"] == "assistant")))
    return weighed


def _message(given: dict[str, Any]) -> dict[str, Any]:
    given = {key.strip().lower(): value for key, value in given.items() if value is not None}
    speaker = (given.get("role") or given["from"]).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"a message is from {speaker!r:.40}, and not from system, user, assistant or tool")
    content, calls = (
        given.get("content", given.get("value", "")),
        given.get("tool_calls") or given.get("function_call"),
    )
    if speaker in ("function_call", "tool_call"):
        content, calls = "", content
    message: dict[str, Any] = {"role": _ROLES[speaker], "content": _text(content, _ROLES[speaker])}
    message |= {key: given[key] for key in ("name", "tool_call_id") if key in given}
    if calls := _decoded(calls):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if reasoning := next((given[key] for key in _REASONING if given.get(key)), None):
        message |= {"reasoning_content": reasoning, "thinking": reasoning}  # Templates differ in the name.
    return message


def _text(content: Any, role: str) -> str:
    is_parts = isinstance(content, list) and all(
        isinstance(p, dict) and p.keys() & {"type", "text"} for p in content
    )
    if is_parts and (role != "tool" or all("text" in part for part in content)):
        if other := next((part["type"] for part in content if part.get("text") is None), None):
            raise ValueError(
                f"a message has a part of the type {other!r:.40}, and only text can be trained on"
            )
        content = "".join(part["text"] for part in content)
    if isinstance(content, list | dict):
        if role != "tool":
            raise ValueError(f"a message's content is {content!r:.60}, and not text or parts of text")
        return json.dumps(content, ensure_ascii=False, default=str)
    return str(content).replace("\r\n", "\n")


def _call(given: dict[str, Any]) -> dict[str, Any]:
    function = given.get("function") or given
    arguments = _decoded(function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']} are {arguments!r:.60}, and not a JSON object")
    identity = {"id": given["id"]} if given.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(given: Any) -> dict[str, Any]:
    function = (given := _decoded(given)).get("function") or given
    return {"type": "function", "function": {"name": function["name"]} | function}


def _with_names(messages: Messages) -> Messages:
    """Give each tool's result the name of its call, which some templates write."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", []))
        elif message["role"] == "tool" and waiting:
            call = next(
                (each for each in waiting if each.get("id") == message.get("tool_call_id")), waiting[0]
            )
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
    return messages


def _decoded(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell) if cell.strip() else None
    except json.JSONDecodeError:
        raise ValueError(f"{cell!r:.60} is not valid JSON") from None


def _without_nulls(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return list(map(_without_nulls, cell)) if isinstance(cell, list) else cell
