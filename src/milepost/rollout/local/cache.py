"""What sequences of different lengths remember, so that no padding token goes through the model.

transformers calls `attend` in place of its own attention, and recurrent layers call `recur`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from milepost.rollout.local.sinks import attend_with_sinks

type Pair = tuple[Tensor, Tensor]
type Memory = dict[tuple[str, int], Pair]
"""One sequence's, by kind and layer: keys and values [1, heads, length, size], or a recurrence's two states."""
type Scan = Callable[[Tensor, Pair | None], tuple[Tensor, Pair]]

CURRENT: ContextVar["Prefill | Rows"] = ContextVar("cache")
_SPARE = 32
"""Tokens that the rows have room for when they have just grown, beside a quarter of those that they hold."""


def recur_with(mixer: Any, scan: Callable[[Any, Tensor, Pair | None], tuple[Tensor, Pair]]) -> None:
    """Make one of transformers' recurrent layers run `scan` on the current cache's states."""

    def forward(own: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        return CURRENT.get().recur(own.layer_idx, hidden_states, partial(scan, own))

    mixer.forward = MethodType(forward, mixer)


class Prefill:
    """New tokens of several sequences, in one row. The memories that it is given are left as they are."""

    def __init__(self, memories: list[Memory], sizes: list[int]) -> None:
        self.memories, self.sizes = [dict(memory) for memory in memories], sizes

    def attend(
        self,
        layer: int,
        query: Tensor,
        new: Pair,
        scale: float | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        outputs, parts = [], (each.split(self.sizes, 2) for each in (query, *new))
        for memory, queries, keys, values in zip(self.memories, *parts, strict=True):
            if past := memory.get(("attention", layer)):
                keys, values = torch.cat((past[0], keys), 2), torch.cat((past[1], values), 2)
            memory["attention", layer], mask = (keys, values), None
            if past or window:
                places = torch.arange(keys.shape[2], device=keys.device)
                mask = _visible(places[-queries.shape[2] :], places, window)
            by_head = None if sinks is None else sinks[:, None, None]
            outputs.append(
                attend_with_sinks(queries, keys, values, mask, by_head, scale=scale, enable_gqa=True)
            )
        return torch.cat(outputs, 2).transpose(1, 2)

    def recur(self, layer: int, hidden: Tensor, scan: Scan) -> Tensor:
        outputs = []
        for memory, part in zip(self.memories, hidden.split(self.sizes, 1), strict=True):
            output, memory["recurrence", layer] = scan(part, memory.get(("recurrence", layer)))
            outputs.append(output)
        return torch.cat(outputs, 1)


class Rows:
    """The sequences that are being decoded, one a row. Each row's memory begins at column 0."""

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.buffers: Memory = {}

    def join(self, memories: list[Memory], lengths: list[int]) -> None:
        first, self.lengths = len(self.lengths), self.lengths + lengths
        for key, like in memories[0].items():
            self._reserve(key, like)
            for row, memory in enumerate(memories, first):
                for place, part in zip(self._row(key, row), memory[key], strict=True):
                    place.copy_(part)

    def memory(self, row: int) -> Memory:
        return {key: _cloned(self._row(key, row)) for key in self.buffers}

    def leave(self, row: int) -> None:
        """Remove a row. The last one takes its place, so no other moves."""
        self.lengths[row] = self.lengths[last := len(self.lengths) - 1]
        for key in self.buffers if row != last else ():
            for place, part in zip(self._row(key, row), self._row(key, last), strict=True):
                place.copy_(part)
        self.lengths.pop()
        self.buffers = self.buffers if self.lengths else {}

    def step(self, device: torch.device) -> Tensor:
        """Make room for one more token in each row, and return its position."""
        self.positions = torch.tensor(self.lengths, device=device)
        self.lengths, self.masks = [length + 1 for length in self.lengths], dict[int | None, Tensor]()
        self.index, self.longest = torch.arange(len(self.lengths), device=device), max(self.lengths)
        for key, like in self.buffers.items():
            self._reserve(key, like)
        return self.positions

    def attend(
        self,
        layer: int,
        query: Tensor,
        new: Pair,
        scale: float | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, _, size = query.shape
        keys, values = (buffer[:rows, :, : self.longest] for buffer in self.buffers["attention", layer])
        keys[self.index, :, self.positions], values[self.index, :, self.positions] = (
            part[:, :, 0] for part in new
        )
        if window not in self.masks:
            places = torch.arange(self.longest, device=query.device)
            self.masks[window] = _visible(self.positions, places, window)[:, None, None]
        # The heads that share a key become that key's queries, so that no key is copied for each head.
        grouped = query.reshape(rows, keys.shape[1], -1, size)
        by_group = None if sinks is None else sinks.view(keys.shape[1], -1, 1)
        output = attend_with_sinks(grouped, keys, values, self.masks[window], by_group, scale=scale)
        return output.reshape(rows, 1, heads, -1)

    def recur(self, layer: int, hidden: Tensor, scan: Scan) -> Tensor:
        first, second = (buffer[: len(hidden)] for buffer in self.buffers["recurrence", layer])
        output, (first[:], second[:]) = scan(hidden, (first, second))
        return output

    def _row(self, key: tuple[str, int], row: int) -> Pair:
        first, second = (buffer[row : row + 1] for buffer in self.buffers[key])
        if key[0] == "recurrence":
            return first, second
        return first[:, :, : self.lengths[row]], second[:, :, : self.lengths[row]]

    def _reserve(self, key: tuple[str, int], like: Pair) -> None:
        old, rows = self.buffers.get(key), len(self.lengths)
        longest = max(self.lengths) if key[0] == "attention" else 0
        if old and len(old[0]) >= rows and old[0].shape[2] >= longest:
            return
        grown = []
        for index, part in enumerate(like):
            shape = [rows, *part.shape[1:]]
            shape[2] = longest + longest // 4 + _SPARE if longest else shape[2]
            grown.append(buffer := part.new_zeros(shape))  # A masked NaN would still spread.
            if old:
                kept = old[index][:rows, :, : shape[2]]
                buffer[: len(kept), :, : kept.shape[2]] = kept
        self.buffers[key] = grown[0], grown[1]


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    window, sinks = module.config.windows[module.layer_idx], options.get("s_aux")
    return CURRENT.get().attend(
        module.layer_idx, query, (key, value), options.get("scaling"), window, sinks
    ), None


def _visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _cloned(pair: Pair) -> Pair:
    return pair[0].clone(), pair[1].clone()
