"""Continuous batching: sequences join between rounds, and leave as soon as their turn ends."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import batched, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.local.passes import passes_of
from milepost.rollout.local.sampler import draw

ROUND = 16
"""Tokens between two chances to join."""
_REREAD = 8
"""Sequences in one pass after an update."""


class _Past(NamedTuple):
    """Tokens that the model has read, with what it remembers of them and their experts."""

    tokens: tuple[int, ...] = ()
    memory: Any = None
    routes: tuple[np.ndarray, ...] = ()


@dataclass
class _Sequence:
    number: int
    request: Request
    sampling: Sampling
    generator: torch.Generator
    routes: list[np.ndarray]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: Counter[int] = field(default_factory=Counter)

    def has_ended(self) -> bool:
        limit = self.sampling.limit(self.request.prompt)
        return len(self.tokens) >= limit or self.tokens[-1] in self.sampling.stop_tokens

    def completion(self) -> Completion:
        routes = np.concatenate(self.routes) if self.sampling.routes else None
        cut = self.tokens[-1] not in self.sampling.stop_tokens
        return Completion(
            self.tokens, np.array(self.logprobs, np.float32), cut, routes, tuple(self.versions.items())
        )


class Batch:
    def __init__(self, model: Any) -> None:
        self.passes, self.device = passes_of(model), model.device
        self.active: list[_Sequence] = []
        self.resting: dict[int, _Past] = {}
        """Episodes between two turns."""
        self.version = 0

    @torch.inference_mode()
    def refresh(self) -> None:
        """Forget all that the old weights computed. Sequences that are under way are read again with the new ones."""
        self.version += 1
        self.resting.clear()
        for row in reversed(range(len(self.active))):
            self.passes.leave(row)
        for some in batched(self.active, _REREAD):
            read = [(*each.request.prompt, *each.tokens[:-1]) for each in some]
            _, memories = self.passes.prefill([(None, 0, tokens) for tokens in read])
            self.passes.join(memories, list(map(len, read)))

    @torch.inference_mode()
    def advance(self, joining: list[tuple[int, Request, Sampling]]) -> list[tuple[int, Completion]]:
        """Take in these requests, and decode for one round. Return those that have ended, by their numbers."""
        finished = self._join(joining) if joining else []
        for _ in range(ROUND):
            if not self.active:
                break
            logits = self.passes.step([sequence.tokens[-1] for sequence in self.active])
            if any(sequence.sampling.routes for sequence in self.active):
                for sequence, experts in zip(self.active, self.passes.routes(), strict=True):
                    sequence.routes.append(experts[None])
            finished += self._draw(self.active, logits)
        return finished

    def _join(self, joining: list[tuple[int, Request, Sampling]]) -> list[tuple[int, Completion]]:
        """Add sequences to the batch.

        A prompt is computed once for all its samples, and so is what all new prompts begin with.
        """
        routes, pasts = any(sampling.routes for *_, sampling in joining), dict[tuple[int, ...], _Past]()
        for number, request, _ in joining:
            past = self.resting.pop(number, _Past())
            pasts.setdefault(
                request.prompt, past if request.prompt[:-1][: len(past.tokens)] == past.tokens else _Past()
            )
        fresh = [prompt for prompt, past in pasts.items() if not past.tokens]
        columns = zip(*(prompt[:-1] for prompt in fresh), strict=False)
        if len(fresh) > 1 and (
            common := sum(1 for _ in takewhile(lambda each: len(set(each)) == 1, columns))
        ):
            pasts |= dict.fromkeys(fresh, self._prefill({fresh[0][:common]: _Past()}, routes)[1][0])
        logits, read = self._prefill(pasts, routes)
        places = {prompt: place for place, prompt in enumerate(pasts)}
        order = [places[request.prompt] for _, request, _ in joining]
        self.passes.join(
            [read[place].memory for place in order], [len(read[place].tokens) for place in order]
        )
        new = [
            _Sequence(
                *asked, torch.Generator(self.device).manual_seed(asked[1].seed), list(read[place].routes)
            )
            for asked, place in zip(joining, order, strict=True)
        ]
        self.active += new
        return self._draw(new, logits[order])

    def _prefill(self, pasts: dict[tuple[int, ...], _Past], routes: bool) -> tuple[Tensor, list[_Past]]:
        chunks = [
            (past.memory, len(past.tokens), prompt[len(past.tokens) :]) for prompt, past in pasts.items()
        ]
        logits, memories = self.passes.prefill(chunks)
        edges = np.cumsum([len(new) for *_, new in chunks])
        experts = (
            [(part,) for part in np.split(self.passes.routes(), edges[:-1])] if routes else [()] * len(chunks)
        )
        parts = zip(pasts.items(), memories, experts, strict=True)
        return logits, [_Past(prompt, memory, past.routes + new) for (prompt, past), memory, new in parts]

    def _draw(self, sequences: list[_Sequence], logits: Tensor) -> list[tuple[int, Completion]]:
        alike: dict[tuple[Any, ...], list[int]] = {}
        for row, each in enumerate(sequence.sampling for sequence in sequences):
            alike.setdefault((each.temperature, each.top_p, each.top_k), []).append(row)
        for rows in alike.values():
            own = logits if len(alike) == 1 else logits[rows]
            drawn, chosen = draw(own, [sequences[row].generator for row in rows], sequences[rows[0]].sampling)
            for row, token, logprob in zip(rows, drawn.tolist(), chosen.tolist(), strict=True):
                sequences[row].tokens.append(token)
                sequences[row].logprobs.append(logprob)
                sequences[row].versions[self.version] += 1
        return [self._leave(row) for row in reversed(range(len(self.active))) if self.active[row].has_ended()]

    def _leave(self, row: int) -> tuple[int, Completion]:
        sequence = self.active[row]
        if sequence.request.goes_on:
            read = (*sequence.request.prompt, *sequence.tokens[:-1])
            self.resting[sequence.number] = _Past(read, self.passes.memory(row), tuple(sequence.routes))
        self.passes.leave(row)
        self.active[row] = self.active[-1]
        self.active.pop()
        return sequence.number, sequence.completion()
