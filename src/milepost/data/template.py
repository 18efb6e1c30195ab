"""What a chat template puts between two of the model's turns, and how it writes tool calls.

Both are learnt by rendering a short made-up conversation. The real one is never rendered again, so history stays as
it was sampled, also where a template would drop earlier reasoning.
"""

import json
import re
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from milepost.data.chat import Chat
from milepost.data.problems import Messages
from milepost.errors import UserError
from milepost.tools.parsers import PARSERS, Parser, ToolCall

_QUESTION = {"role": "user", "content": "What is 2 + 3?"}
_MARK = "milepostmark"
_BREAK = "\U000f0000"
"""A private character. Inside a special token's text, it keeps that from being the token."""


class Template:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    def opening(self, prompt: Messages, added: Messages) -> tuple[int, ...]:
        """Return the tokens of a prompt to which an environment has added messages."""
        added = list(map(self._disarmed, added))
        return tuple(self._encode(_showing(added, self.chat.render([*prompt, *added]))))

    def bridge(self, last: int, added: Messages) -> list[int]:
        """Return the tokens from the end of a turn, whose last token was `last`, to the start of the next."""
        added = list(map(self._disarmed, added))
        called = next((each.get("name", "tool") for each in added[:1] if each["role"] == "tool"), None)
        after = _showing(added, self._after(called, added))
        if not (end := self._end_of_turn(after)):
            return self._encode(after)
        tokens = self._encode(after[after.index(end) :])
        # GLM ends a turn with the next one's header, for which no other stop token can stand.
        has_ended = last == tokens[0] or (last in self.chat.stop_tokens and self._closes_turns)
        return tokens[1:] if has_ended else tokens

    def tool_calls(self, tokens: list[int]) -> list[ToolCall]:
        """Return the calls in a turn, apart from any that the model only thought of."""
        text = self.verbatim(tokens[:-1] if tokens[-1] in self.stop_tokens else tokens)
        return list(self._parser(text.rpartition("</think>")[2], self._parameters))

    def check(self) -> None:
        """Refuse a template whose tool calls no parser can read."""
        self._parser("", {})

    def verbatim(self, tokens: list[int]) -> str:
        return self.chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The chat's, and the token that ends a call."""
        if not getattr(self.chat, "tools", None):
            return self.chat.stop_tokens
        self.check()
        end = self._end_of_turn(self._after("tool", [{"role": "tool", "name": "tool", "content": "5"}]))
        return tuple(sorted({*self.chat.stop_tokens, *([self._added[end]] if end else [])}))

    def may_end(self, stops: list[str]) -> set[int]:
        """Return the tokens that could complete one of these strings. Engines have no tokenizer to look for them."""
        [*_, anchor] = self._encode("a")  # Some tokenizers drop a first token's space.
        rows = [[anchor, token] for token in range(len(self.chat.tokenizer))]
        pieces = self.chat.tokenizer.decode(rows, clean_up_tokenization_spaces=False)
        endings = tuple(stop[start:] for stop in stops for start in range(len(stop)))
        endings += ("\ufffd",) * any(not stop[-1].isascii() for stop in stops)
        return {
            token
            for token, piece in enumerate(piece.partition("a")[2] for piece in pieces)
            if piece.startswith(endings) or any(stop in piece for stop in stops)
        }

    def _after(self, called: str | None, added: Messages, generation: bool = True) -> str:
        return self._render(called, added, generation).partition(_MARK)[2]

    def _render(self, called: str | None, added: Messages, generation: bool) -> str:
        turn: dict[str, Any] = {"role": "assistant", "content": "" if called else _MARK}
        if called:
            call = {"name": called, "arguments": {"text": _MARK}}
            turn["tool_calls"] = [{"type": "function", "function": call}]
        if _MARK not in (text := self.chat.render([_QUESTION, turn, *added], generation)):
            what = "tool calls" if called else "the model's earlier turns"
            raise UserError(
                f"The chat template leaves out {what}. Set prompt.template_file to one that shows them."
            )
        return text

    def _end_of_turn(self, after: str) -> str | None:
        special = self.chat.tokenizer.added_tokens_decoder
        for text in self._markers.findall(after):
            if (token := self._added[text]) in self.chat.stop_tokens or (
                special[token].special and text[:2] != "</"
            ):
                return text
        return None

    @cached_property
    def _closes_turns(self) -> bool:
        return bool(self._after(None, [], generation=False).strip())

    @cached_property
    def _parser(self) -> Parser:
        """The one that reads back a call as this template writes it."""
        before, _, after = self._render("tool", [], generation=False).partition(_MARK)
        turn = (
            before.rpartition(_QUESTION["content"])[2]
            + _MARK
            + after.partition(self._end_of_turn(after) or _BREAK)[0]
        )
        for parser in PARSERS:
            for text in (turn, turn[turn.find("{") :]):
                if list(parser(text, {})) == [ToolCall("tool", {"text": _MARK})]:
                    return parser
        raise UserError(
            f"The chat template writes a tool call as {turn!r}, which Milepost cannot read. "
            "Set prompt.template_file to chatml, or read the calls in an environment of your own."
        )

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return {
            each["function"]["name"]: each["function"]["parameters"]["properties"] for each in self.chat.tools
        }

    @cached_property
    def _added(self) -> dict[str, int]:
        return {
            text: token
            for text, token in self.chat.tokenizer.get_added_vocab().items()
            if len(text.strip()) > 1
        }

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return re.compile(
            f"({'|'.join(map(re.escape, sorted(self._added, key=len, reverse=True))) or '(?!)'})"
        )

    def _disarmed(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return the message with its text unable to forge a turn, or any other marker."""
        return message | {
            key: self._markers.sub(lambda found: _BREAK.join(found[0]), text.replace(_BREAK, ""))
            for key, text in message.items()
            if isinstance(text, str)
        }

    def _encode(self, text: str) -> list[int]:
        if _BREAK not in text:
            return self.chat.tokens_of(text)
        tokens: list[int] = []
        for place, part in enumerate(self._markers.split(text)):
            plain = part.replace(_BREAK, "")
            tokens += (
                [self._added[part]] if place % 2 else self._plain.encode(plain, add_special_tokens=False).ids
            )
        return tokens

    @cached_property
    def _plain(self) -> Tokenizer:
        """The tokenizer without its added tokens."""
        described = json.loads(self.chat.tokenizer.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(described | {"added_tokens": []}))


def _showing(added: Messages, text: str) -> str:
    """Return the rendered text, unless it lacks a system message. gpt-oss's template drops all but the first."""
    if any(each["role"] == "system" and each["content"].strip() not in text for each in added):
        raise UserError(
            "The chat template leaves out a system message that is not the first. Add it as a user's."
        )
    return text
