"""gpt-oss's responses, which are messages on channels, written in the form that rewards read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Self

CHANNEL = "<|channel|>"


@dataclass(frozen=True)
class Harmony:
    """The tokens that frame a message, as in `<|start|>assistant<|channel|>final<|message|>Five<|end|>`."""

    start: int
    channel: int
    message: int
    end: int
    added: frozenset[int]

    @classmethod
    def of(cls, added: Mapping[str, int]) -> Self | None:
        """Return None for a tokenizer whose added tokens lack these."""
        if not added.keys() >= set(names := ("<|start|>", CHANNEL, "<|message|>", "<|end|>")):
            return None
        start, channel, message, end = (added[name] for name in names)
        return cls(start, channel, message, end, frozenset(added.values()))

    def as_thinking(self, tokens: list[int], decode: Callable[[Sequence[int]], str]) -> str:
        """Return `<think>`, the other channels, `</think>` and the final channel. Without that it stays open."""
        thoughts, answer = [], None
        runs = groupby(tokens, {self.start, self.end}.__contains__)
        for message in (list(run) for is_frame, run in runs if not is_frame):
            body = message.index(self.message) if self.message in message else 0
            header, text = message[:body], decode(message[body:])
            if not header and not text:  # It is only the token that stops the response.
                continue
            if answer is not None:  # The model went on after it.
                thoughts.append(answer)
            answer = text if decode(self._channel_name(header)).split()[:1] == ["final"] else None
            thoughts += [text] if answer is None else []
        thinking = "<think>" + "\n".join(thoughts).replace("</think>", " ")
        return thinking if answer is None else f"{thinking}</think>{answer}"

    def _channel_name(self, header: list[int]) -> list[int]:
        after = header[header.index(self.channel) + 1 :] if self.channel in header else []
        return list(takewhile(lambda token: token not in self.added, after))
