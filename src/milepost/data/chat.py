"""A model's tokenizer and chat template, as training and evaluation both use them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import decoders, pre_tokenizers

from milepost.data.harmony import CHANNEL, Harmony
from milepost.data.problems import Messages, Problem
from milepost.data.tokenizer import load_checked
from milepost.errors import UserError
from milepost.grading.answers import is_thinking
from milepost.models.config import refuse_adapter, text_model
from milepost.models.positions import usable_context
from milepost.recipe import Prompt
from milepost.store import hash_file, hash_json

_FILES = ("tokenizer*", "chat_template*", "vocab*", "merges*", "*_tokens*.json", "*config.json")
TODAY = datetime(2024, 7, 26)
"""What a template that asks for the date is told, on every day. It is the default in Llama 3's templates."""
_PIECE = 100_000
_LONG = 256
"""Below this many tokens, a response is not worth building `_pieces` for."""
_MARKERS = ("<think>", "</think>")
_PROBE = Problem("probe", [{"role": "user", "content": "What is 2 + 3?"}], "5")


class Chat:
    def __init__(self, model_dir: Path, prompt: Prompt) -> None:
        self._folder, self.options = Path(model_dir), prompt.template
        refuse_adapter(self._folder)
        self.tokenizer = load_checked(self._folder)
        self.tools: list[dict[str, Any]] = []
        if prompt.template_file:
            self.tokenizer.chat_template = Path(prompt.template_file).read_text(encoding="utf-8-sig")
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{model_dir} has no chat template. Set prompt.template_file to plain, chatml or a file with one."
            )
        self._template: str = self.tokenizer.get_chat_template()
        for option in self.options:
            if option not in self._template:
                raise UserError(
                    f"prompt.template.{option} would do nothing: the chat template of {model_dir} "
                    "has no such option."
                )
        self.embedded([token for token in [self._end_of_turn()] if token is not None])

    def with_tools(self, tools: list[dict[str, Any]]) -> "Chat":
        """Return a chat whose prompts show these tools to the model."""
        (other := copy(self)).tools = tools
        shown = other.render(_PROBE.prompt)
        if shown == self.render(_PROBE.prompt) or not all(
            each["function"]["name"] in shown for each in tools
        ):
            raise UserError(
                f"The chat template of {self._folder} would not show the tools to the model. "
                "Set prompt.template_file to chatml, or to another that has them."
            )
        return other

    def encode(self, problem: Problem) -> tuple[int, ...]:
        """Return the prompt's tokens, up to where the model starts to write."""
        return tuple(self.tokens_of(self.render(problem.prompt)))

    def tokens_of(self, text: str) -> list[int]:
        return self.embedded(self.tokenizer.encode(text, add_special_tokens=False))

    def count(self, problem: Problem, limit: int) -> int:
        """Return the prompt's length. A huge one is counted in pieces, and only until it is far over `limit`."""
        text, seen = self.render(problem.prompt), 0
        for start in range(0, len(text), _PIECE) if len(text) > _PIECE else ():
            seen += len(self.tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False))
            if seen > 2 * limit + 1000:
                return seen
        return len(self.tokens_of(text))

    def decode(self, tokens: Sequence[int]) -> str:
        """Return a response's text, without special tokens other than those that mark thinking."""
        if self._harmony and (CHANNEL in self._template or self._harmony.channel in tokens):
            return self._harmony.as_thinking(list(tokens), self._text)
        return self._text(tokens)

    def _text(self, tokens: Sequence[int]) -> str:
        if len(tokens) >= _LONG and self._pieces is not None:
            with suppress(IndexError):
                _, _, joined = self._pieces.take(np.asarray(tokens)).buffers()
                return str(joined, errors="replace")
        hidden = self._hidden
        kept = [token for token in tokens if token not in hidden]
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        stops = {self.tokenizer.eos_token_id}
        listed = (self._config("generation_config.json") or self._config("config.json")).get("eos_token_id")
        stops.update(listed if isinstance(listed, list) else [listed])
        return tuple(sorted(token for token in {*stops, self._end_of_turn()} if token is not None))

    @cached_property
    def opens_thinking(self) -> bool:
        """Whether the template leaves <think> open, so that a response starts inside it."""
        return is_thinking(self.render(_PROBE.prompt).rpartition(_PROBE.text)[2], opened_thinking=False)

    @cached_property
    def can_think(self) -> bool:
        """Whether the template or the vocabulary knows </think>."""
        return "</think>" in self._template or "</think>" in self.tokenizer.get_vocab()

    @cached_property
    def context(self) -> int | None:
        """How many tokens the model holds, prompt and response together."""
        return usable_context(self._config("config.json"))

    @cached_property
    def _harmony(self) -> Harmony | None:
        return Harmony.of(self.tokenizer.get_added_vocab())

    @cached_property
    def _hidden(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        special = {token for token, entry in added if entry.special and entry.content not in _MARKERS}
        return frozenset(special.union(self.stop_tokens))

    @cached_property
    def _pieces(self) -> Any:
        """Each token's bytes, for a byte-level tokenizer. Joining them is many times as fast as its decoder."""
        import pyarrow

        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None or not isinstance(backend.decoder, decoders.ByteLevel):
            return None
        values = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
        vocabulary = backend.get_vocab()
        # A model may have more rows than its tokenizer has tokens. Those stand for no text.
        pieces = [b""] * max(max(vocabulary.values()) + 1, self._config("config.json").get("vocab_size", 0))
        for text, token in vocabulary.items():
            if token not in self._hidden:
                pieces[token] = (
                    bytes(map(values.__getitem__, text)) if values.keys() >= set(text) else text.encode()
                )
        return pyarrow.array(pieces, pyarrow.binary())

    @cached_property
    def _vocab(self) -> int | None:
        return self._config("config.json").get("vocab_size")

    def embedded(self, tokens: list[int]) -> list[int]:
        """Refuse a token that the model has no row for. Some tokenizers have such, and it matters only in use."""
        if self._vocab and (token := max(tokens, default=0)) >= self._vocab:
            raise UserError(
                f"A prompt or the chat template has {self.tokenizer.convert_ids_to_tokens(token)}, which is token "
                f"{token:,}, and the embedding in {self._folder} has {self._vocab:,} rows (vocab_size)."
            )
        return tokens

    def _end_of_turn(self) -> int | None:
        """Return the token with which the template ends an answer. A base model's config often omits it."""
        answered = [*_PROBE.prompt, {"role": "assistant", "content": "Five"}]
        try:
            after = self.render(answered, generation=False).partition("Five")[2].strip()
            # GLM ends it with the next turn's header.
            after = after or self.render([*answered, *_PROBE.prompt]).partition("Five")[2].strip()
        except UserError:  # It is a template for one turn.
            return None
        added = self.tokenizer.get_added_vocab()
        if ends := [text for text in added if text.strip() and after.startswith(text)]:
            return added[max(ends, key=len)]
        if marker := re.match(r"<\|\w+\|>", after):
            raise UserError(
                f"The chat template ends a turn with {marker[0]}, which is no token of {self._folder}, so no "
                "response would stop there. Set prompt.template_file to plain, or to a template of its own."
            )
        return None

    def render(self, messages: Messages, generation: bool = True) -> str:
        from jinja2 import TemplateError

        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=self.tools or None,
                add_generation_prompt=generation,
                tokenize=False,
                strftime_now=TODAY.strftime,
                **self.options,
            )
        except TemplateError as error:
            raise UserError(f"The chat template of {self._folder} refuses a prompt: {error}") from None

    def _config(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return text_model(json.loads(path.read_bytes())) if path.exists() else {}


def byte_symbols() -> list[str]:
    """Return a byte-level tokenizer's symbols: printable bytes as themselves, and the others from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    shifted = iter(symbol for symbol in alphabet if ord(symbol) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(shifted) for byte in range(256)]


def hash_tokenizer(model_dir: Path) -> str:
    """Return a hash of the files that `Chat` reads."""
    return hash_json({path.name: hash_file(path) for pattern in _FILES for path in model_dir.glob(pattern)})
