"""Weights on their way to the engines: checked, quantised if need be, and cut into bounded buckets."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from milepost.errors import GuardError
from milepost.models import Architecture
from milepost.weights.fp8 import quantize_stream
from milepost.weights.shards import SCALE

type Tensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Bucket:
    """The bytes of some tensors, one after another. The widest types come first, so that all are aligned."""

    entries: list[Entry]
    data: Tensor

    @classmethod
    def pack(cls, tensors: Tensors) -> Self:
        ordered = sorted(tensors, key=lambda item: -item[1].element_size())
        entries = [Entry(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in ordered]
        return cls(entries, torch.cat([tensor.reshape(-1).view(torch.uint8) for _, tensor in ordered]))

    def unpack(self) -> dict[str, Tensor]:
        parts = self.data.split([entry.size for entry in self.entries])
        return {e.name: part.view(e.dtype).view(e.shape) for e, part in zip(self.entries, parts, strict=True)}


@dataclass(frozen=True)
class Bucketer:
    """What one update of the engines must hold. It travels to the trainer's ranks."""

    model: Path
    """The Hugging Face folder that training started from."""
    fp8: bool
    bucket_bytes: int
    whole: bool = True
    """False for one stage's part, which need not have every tensor."""

    def buckets(self, tensors: Tensors) -> Iterator[Bucket]:
        """Check, quantise and pack the tensors.

        A tensor larger than a bucket gets one of its own. A scale stays with its weight.
        """
        tensors = _accounted(tensors, expected_shapes(self.model), self.whole)
        model = Architecture.read(self.model)
        if self.fp8:
            tensors = quantize_stream(tensors, model)
        waiting: list[tuple[str, Tensor]] = []
        size = 0
        for name, tensor in tensors:
            if (
                waiting
                and size + tensor.nbytes > self.bucket_bytes
                and not name.endswith((SCALE, *model.inseparable))
            ):
                yield Bucket.pack(waiting)
                waiting, size = [], 0
            waiting.append((name, tensor))
            size += tensor.nbytes
        yield Bucket.pack(waiting)

    def check_whole(self, names: list[str]) -> None:
        """Refuse an update whose parts together do not hold each of the model's tensors once."""
        counts = Counter(names)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise GuardError(f"A weight update holds {twice[0]} more than once.")
        _require_none([name for name in expected_shapes(self.model) if name not in counts])


def expected_shapes(model: Path) -> dict[str, tuple[int, ...]]:
    return {name: tuple(spec.shape) for name, spec in Architecture.read(model).tensors().items()}


def _accounted(
    tensors: Tensors, expected: dict[str, tuple[int, ...]], whole: bool
) -> Iterator[tuple[str, Tensor]]:
    """Pass on the model's tensors, each once.

    An engine would sample on with a stale one, and SGLang answers "Success" to an unknown one.
    """
    due = dict(expected)
    for name, tensor in tensors:
        if (shape := due.pop(name, None)) != tuple(tensor.shape):
            fault = f"of shape {list(shape)}" if shape else "only once" if name in expected else "not at all"
            raise GuardError(f"A weight update holds {name} {list(tensor.shape)}. The model has it {fault}.")
        yield name, tensor
    _require_none(list(due) if whole else [])


def _require_none(due: list[str]) -> None:
    if due:
        more = f" and {len(due) - 4} more" if len(due) > 4 else ""
        raise GuardError(f"A weight update lacks {', '.join(due[:4])}{more}.")


Shipment = Bucketer  # Its released name.
