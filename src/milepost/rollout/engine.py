"""What every engine does: tokens in, tokens out."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Request:
    """One sample. Engines compute a prompt once for the requests that share it."""

    prompt: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_tokens: tuple[int, ...]
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None
    routes: bool = False
    """Whether to return the experts that each token went to."""
    context: int | None = None
    """How many tokens the model holds, prompt and response together."""

    def limit(self, prompt: Sequence[int]) -> int:
        """Return how many tokens may follow this prompt. A long one shortens its own response."""
        return min(self.max_tokens, max(1, self.context - len(prompt))) if self.context else self.max_tokens


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The response, with its stop token if it reached one."""
    logprobs: NDArray[np.float32]
    """Of each token, after the temperature and before top-p and top-k. NaN where an engine cannot give that."""
    cut: bool
    """Whether the length limit ended the response."""
    routes: NDArray[np.int16] | None = None
    """[prompt + response − 1, layers, top-k]"""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        """Every request's index and completion, in the order in which they finish."""
        ...


def sample_seed(*position: int | str) -> int:
    """The seed of one sample, from its position alone: the run's seed, the step, the prompt and the index."""
    digest = hashlib.sha256(repr(position).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
