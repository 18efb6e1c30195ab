"""The part of a batch that one rank works on: its data-parallel share, with the routes of its own layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from milepost.trainer.batch import Example
from milepost.trainer.packing import Bundle, Packing


@dataclass(frozen=True)
class Position:
    """Where a rank stands in the layout. The ranks of a tensor- or context-parallel group share one."""

    forward: Packing
    backward: Packing
    """How a batch is packed for a pass without and with gradients."""
    dp_rank: int
    layers: tuple[int, ...] | None
    """The layers whose routes it needs. None for all."""


@dataclass(frozen=True)
class BatchShard:
    size: int
    """How many examples the whole batch has."""
    indices: list[int]
    """The place of each of `examples` in the whole batch."""
    examples: list[Example]
    micro_batches: list[list[Bundle]]
    """Their members are places in `examples`."""
    tokens: int = 0
    """How many the model reads in the whole batch."""


def shard_batch(
    examples: Sequence[Example], positions: Sequence[Position], *, backward: bool
) -> Iterator[tuple[list[int], BatchShard]]:
    """Pack a batch once, and yield each shard of it with the ranks that take it. `positions` is by rank."""
    plans = (positions[0].backward if backward else positions[0].forward).plan(examples)
    tokens = sum(len(example.tokens) - 1 for example in examples)
    ranks = defaultdict(list)
    for rank, position in enumerate(positions):
        ranks[position].append(rank)
    for position, takers in ranks.items():
        plan = plans[position.dp_rank]
        indices = [index for bundles in plan for bundle in bundles for index in bundle.members]
        place = {index: number for number, index in enumerate(indices)}
        micro_batches = [
            [replace(bundle, members=tuple(map(place.__getitem__, bundle.members))) for bundle in bundles]
            for bundles in plan
        ]
        own = [_with_routes_of(examples[index], position.layers) for index in indices]
        yield takers, BatchShard(len(examples), indices, own, micro_batches, tokens)


def _with_routes_of(example: Example, layers: tuple[int, ...] | None) -> Example:
    if example.routes is None or layers is None:
        return example
    return replace(example, routes=example.routes.take(layers, axis=1) if layers else None)
