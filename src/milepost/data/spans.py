"""Which characters of a rendered chat the assistant wrote, in any chat template.

A turn begins after whatever the template would have put into the prompt for it, and ends with the token at which
sampling would stop. Both are found in one rendering of the whole chat, from a mark at the end of the message before.
"""

import json
import re
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from milepost.data.chat import Chat
from milepost.data.dialogues import Dialogue
from milepost.data.problems import Messages
from milepost.errors import UserError

_MARK = "milepost7mark"
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
_QUESTION = {"role": "user", "content": "What is 2 + 3?"}
_ANSWER = {"role": "assistant", "content": _MARK}
_FUNCTION = {"name": "tool", "arguments": {"text": _MARK}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call12345", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "name": "tool", "tool_call_id": "call12345", "content": "5"}


class Unusable(Exception):
    """A chat that cannot be trained on. Its arguments are the kind of finding, and a note."""


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[tuple[int, int, float]]
    """The start, the end and the weight of each trained turn."""
    lost_reasoning: bool
    """Whether the template left out the reasoning of a trained turn."""


class Renderer:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        added = chat.tokenizer.added_tokens_decoder
        self.added = _any_of([each.content for each in added.values() if len(each.content.strip()) > 1])
        self.special = {each.content for each in added.values() if each.special}
        self.stops = set(chat.tokenizer.convert_ids_to_tokens(list(chat.stop_tokens)))

    def render(self, dialogue: Dialogue) -> Rendered:
        (chat := copy(self.chat)).tools = dialogue.tools
        chat.options = chat.options | dialogue.options
        messages = list(map(self._as_taken, dialogue.messages))
        if forged := self._markers.search(
            json.dumps([messages, dialogue.tools], ensure_ascii=False, default=str)
        ):
            raise Unusable("marker", forged[0])
        turns = [n for n in range(1, len(messages)) if messages[n]["role"] == "assistant"]
        if any(messages[n - 1]["role"] == "assistant" for n in turns):
            raise Unusable("refused", "two of the assistant's messages in a row")
        marked = [
            _marked(each) if after["role"] == "assistant" else each for each, after in pairwise(messages)
        ]
        marked.append(messages[-1])
        text, pieces = _rendered(chat, messages), _rendered(chat, marked).split(_MARK)
        if len(pieces) != len(turns) + 1 or "".join(pieces) != text:
            raise Unusable("refused", "the template rewrites or leaves out a message")
        if not all(each["function"]["name"] in text for each in dialogue.tools):
            raise _leaves_out("the tools")
        spans, place, lost = [], len(pieces[0]), False
        for number, (turn, piece) in enumerate(zip(turns, pieces[1:], strict=True)):
            if weight := dialogue.weights[turn]:
                # What lies between the first turn and the one before this has no say in this one's header.
                window = [*marked[: turns[0]], *marked[turns[number - 1] : turn]] if number else marked[:turn]
                start = _agreed(_rendered(chat, window, generation=True).rpartition(_MARK)[2], piece)
                written = self._turn(piece[start:], messages[turn], is_last=turn == turns[-1])
                lost |= not _shows(written, messages[turn])
                spans.append((place + start, place + start + len(written), weight))
                text = text[: place + start] + written if turn == turns[-1] else text
            place += len(piece)
        return Rendered(text, spans, lost)

    def _turn(self, text: str, message: dict[str, Any], *, is_last: bool) -> str:
        """Return the text as far as the end of its turn. GLM ends one only with the next one's header."""
        calls = bool(message.get("tool_calls"))
        own = self._ends[calls]
        for ends in (self.stops | {own} if calls else self.stops, {own}):
            if found := next((each for each in self.added.finditer(text) if each[0] in ends), None):
                return text[: found.end()]
        if not (is_last and own):
            raise UserError(
                "The chat template ends a turn with no token of its own, so the model could not learn to stop. "
                "Set prompt.template_file to plain, or to a template that has one."
            )
        return text + own

    @cached_property
    def _ends(self) -> dict[bool, str | None]:
        """The token that ends an answer, and the one that ends a call."""
        ends = {}
        probes: dict[bool, Messages] = {False: [_ANSWER, _QUESTION], True: [_CALL, _RESULT]}
        for calls, turns in probes.items():
            try:
                after = _rendered(self.chat, list(map(self._as_taken, [_QUESTION, *turns]))).partition(_MARK)[
                    2
                ]
            except Unusable:
                after = ""
            found = self.added.findall(after)
            closing = [each for each in found if each in self.special and each[:2] != "</"]
            ends[calls] = next(iter([*(each for each in found if each in self.stops), *closing]), None)
        return ends | {True: ends[True] or ends[False]}

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """The special tokens that make turns. In a message's text they would make another."""
        text = _rendered(self.chat, [_QUESTION, _ANSWER], generation=False)
        used = self.special.intersection(self.added.findall(text)) - {"<think>", "</think>"}
        return _any_of([*used, *self.stops])

    @cached_property
    def _wants_text(self) -> bool:
        """Whether a call's arguments must be JSON text, as DeepSeek-V3's template has it."""
        try:
            return "{'text'" in _rendered(self.chat, [_QUESTION, _CALL, _RESULT])
        except Unusable as refusal:
            return "concatenate" in refusal.args[1]

    def _as_taken(self, message: dict[str, Any]) -> dict[str, Any]:
        if not (message.get("tool_calls") and self._wants_text):
            return message
        calls = [
            call
            | {
                "function": call["function"]
                | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            }
            for call in message["tool_calls"]
        ]
        return message | {"tool_calls": calls}


def _rendered(chat: Chat, messages: Messages, generation: bool = False) -> str:
    try:
        return chat.render(messages, generation)
    except (UserError, TypeError) as error:
        raise Unusable("refused", f"{str(error).rpartition('refuses a prompt: ')[2]:.100}") from None


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    """Mark the end of a message, before any last white space, which a template may trim."""
    body = (content := message["content"]).rstrip()
    return message | {"content": body + _MARK + content[len(body) :]}


def _agreed(prompt: str, text: str) -> int:
    """Return how many characters both begin with, in whole words and tags: `<think>` is no start of `<tool_call>`."""
    length = 0
    for ours, theirs in zip(_PIECE.finditer(prompt), _PIECE.finditer(text), strict=False):
        if ours[0] != theirs[0] and not (ours.end() == len(prompt) and theirs[0].startswith(ours[0])):
            break
        length = ours.end()
    return length


def _shows(written: str, message: dict[str, Any]) -> bool:
    """Return whether a turn has its message's reasoning. Raise if it lacks the answer or a call."""
    if not all(call["function"]["name"] in written for call in message.get("tool_calls", ())):
        raise _leaves_out("tool calls")
    thought, _, answer = message["content"].rpartition("</think>")
    if answer.strip() not in written:
        raise Unusable("refused", "the template leaves out some of the assistant's text")
    return (message.get("reasoning_content") or thought.rpartition("<think>")[2]).strip() in written


def _leaves_out(what: str) -> UserError:
    return UserError(
        f"The chat template leaves out {what}. Set prompt.template_file to chatml, or to another that has them."
    )


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
