"""What the trainer is handed, and what it hands back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    start: int
    """The first token that is scored. Those before it are only context."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """Whatever the loss needs."""
    routes: NDArray[np.int16] | None = None
    """The experts for every token but the last: [tokens − 1, layers, top-k]."""
    mask: NDArray[np.bool_] | None = None
    """Which tokens from `start` on are scored, if not all. A loss never sees the others."""

    @property
    def scored(self) -> int:
        return len(self.tokens) - self.start if self.mask is None else int(self.mask.sum())

    def slots(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the rank of each of these tokens among the scored ones, or -1 if it is not scored."""
        offsets = places - self.start
        if self.mask is not None:
            ranks = np.where(self.mask, self.mask.cumsum() - 1, -1)
            offsets = np.where(offsets >= 0, ranks[offsets.clip(0)], -1)
        return offsets.clip(-1)


class Loss(Protocol):
    @property
    def temperature(self) -> float:
        """Logits are divided by it."""
        ...

    def __call__(self, logprobs: Tensor, entropy: Tensor, example: Example) -> dict[str, Tensor]:
        """Turn one example's [scored] log-probabilities and entropies into scalars that include "loss".

        The trainer adds these over all examples on all ranks and divides by nothing, so the
        normaliser is the loss's own business, and no layout can change it.
        """
        ...


@dataclass(frozen=True)
class Update:
    sums: dict[str, float]
    grad_norm: float
    lr: float
    loss_scale: float | None = None
    """In fp16. When the scaled gradient overflows, `grad_norm` is infinite and no weight moves."""
