"""gpt-oss's responses, which are messages on channels, written in the form that rewards read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self


@dataclass(frozen=True)
class Harmony:
    """The tokens of `<|start|>assistant<|channel|>final<|message|>`, with which a message begins."""

    start: int
    channel: int
    message: int

    @classmethod
    def of(cls, added: Mapping[str, int]) -> Self | None:
        """Return None for a tokenizer whose added tokens lack these."""
        names = ("<|start|>", "<|channel|>", "<|message|>")
        return cls(*(added[name] for name in names)) if added.keys() >= set(names) else None

    def as_thinking(self, tokens: list[int], decode: Callable[[Sequence[int]], str]) -> str:
        """Return `<think>`, the other channels, `</think>` and the final channel. Without that it stays open."""
        thoughts, answer = [], None
        for message in (list(run) for starts, run in groupby(tokens, self.start.__eq__) if not starts):
            end = message.index(self.message) if self.message in message else 0
            header, text = message[:end], decode(message[end:])
            if answer is not None:  # The model went on after it.
                thoughts.append(answer)
            named = decode(header[header.index(self.channel) :]) if self.channel in header else ""
            answer = text if named.split()[:1] == ["final"] else None
            thoughts += [text] if answer is None else []
        thinking = "<think>" + "\n".join(thoughts).replace("</think>", " ")
        return thinking if answer is None else f"{thinking}</think>{answer}"
