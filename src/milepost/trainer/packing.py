"""Which examples go into which micro-batch, and on which data-parallel rank.

The answer follows from the examples alone, so the driver and any rank find the same one.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from milepost.trainer.batch import Example


@dataclass(frozen=True)
class Bundle:
    """Examples that begin with the same `shared` tokens, which are computed once."""

    members: tuple[int, ...]
    shared: int
    tokens: int


@dataclass(frozen=True)
class Packing:
    budget: int
    """Tokens in a micro-batch, over all context-parallel ranks."""
    ranks: int
    """Data-parallel ranks."""
    multiple: int = 1
    """Each rank's number of micro-batches is a multiple of this."""
    align: int = 1
    """Each example is padded to a multiple of this."""
    share: bool = False
    """Whether examples with the same context compute it once."""
    size: int | None = None
    """Examples in a micro-batch, in place of `budget`."""

    def plan(self, examples: Sequence[Example]) -> list[list[list[Bundle]]]:
        """Return each rank's micro-batches. All ranks get equally many, some of them empty if need be."""
        bundles = sorted(self._bundles(examples), key=lambda bundle: -bundle.tokens)
        step = self.ranks * self.multiple
        most = self.size or math.inf
        count = sum(1 if self.size else min(bundle.tokens / self.budget, 1) for bundle in bundles) / (
            self.size or 1
        )
        while True:
            count = max(1, math.ceil(count / step)) * step
            batches = [
                [bundles[i] for i in part] for part in _balance([b.tokens for b in bundles], count, most)
            ]
            if self.size or all(len(batch) < 2 or _size(batch) <= self.budget for batch in batches):
                break
            count *= 1.03
        batches.sort(key=_size, reverse=True)
        parts = _balance([_size(batch) for batch in batches], self.ranks, most=len(batches) // self.ranks)
        return [[batches[i] for i in part] for part in parts]

    def _bundles(self, examples: Sequence[Example]) -> list[Bundle]:
        lengths = [math.ceil((len(example.tokens) - 1) / self.align) * self.align for example in examples]
        if self.size or not self.share:
            return [Bundle((index,), 0, length) for index, length in enumerate(lengths)]
        limit = min(self.budget, math.ceil(sum(lengths) / self.ranks))
        by_context: dict[Hashable, list[Bundle]] = defaultdict(list)
        for index, (example, length) in enumerate(zip(examples, lengths, strict=True)):
            shared = example.start - 1  # The last token of the context predicts the first scored one.
            routes = None if example.routes is None else example.routes[:shared].tobytes()
            bundles = by_context[example.tokens[:shared].tobytes(), routes]
            if bundles and (tokens := bundles[-1].tokens + length - shared) <= limit:
                bundles[-1] = Bundle((*bundles[-1].members, index), shared, tokens)
            else:
                bundles.append(Bundle((index,), 0, length))
        return [bundle for bundles in by_context.values() for bundle in bundles]


def _size(batch: list[Bundle]) -> int:
    return sum(bundle.tokens for bundle in batch)


def _balance(sizes: list[int], count: int, most: float = math.inf) -> list[list[int]]:
    """Give each of `sizes`, which descend, to the lightest of `count` parts that has room."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, part) for part in range(count)]
    for index, size in enumerate(sizes):
        load, part = heapq.heappop(loads)
        parts[part].append(index)
        if len(parts[part]) < most:
            heapq.heappush(loads, (load + size, part))
    return parts
