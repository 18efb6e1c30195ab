"""What every engine does: tokens in, tokens out."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from milepost.concurrency import as_finished
from milepost.store.hashes import sample_seed as sample_seed


@dataclass(frozen=True)
class Request:
    """One sample. Engines compute a prompt once for the requests that share it."""

    prompt: tuple[int, ...]
    seed: int
    goes_on: bool = False
    """Whether the session may ask again, with a prompt that begins with this one and its response."""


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
    """Whether the length limit truncated the response."""
    routes: NDArray[np.int16] | None = None
    """[prompt + response − 1, layers, top-k]"""
    versions: tuple[tuple[int, int], ...] = ()
    """Each run of tokens that the same weights sampled, as the number of their update and the run's length."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        """Yield every request's index and completion, in the order in which they finish."""
        ...


class Session(Protocol):
    """One episode's line to one engine, which keeps the episode's cache between its turns."""

    async def complete(self, request: Request, sampling: Sampling) -> Completion: ...

    def close(self) -> None:
        """Say that no request will follow."""
        ...


class SessionEngine(ABC):
    """An engine that answers one request at a time, with any number of them in flight."""

    @abstractmethod
    def open(self, groups: Sequence[Hashable]) -> list[Session]:
        """Open a session for each entry, on the event loop. Equal entries share a prompt, and so an engine."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        async def ask(session: Session, request: Request) -> Completion:
            with closing(session):
                return await session.complete(request, sampling)

        return as_finished(lambda: map(ask, self.open([request.prompt for request in requests]), requests))
