"""Between a live model and a Hugging Face folder's tensors, by the family's table."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory, is_main_replica
from torch import Tensor

from milepost.errors import MilepostError
from milepost.models import Architecture, Parameter
from milepost.network.collectives import all_gather_values
from milepost.weights.plain import PlainTensors
from milepost.weights.reading import check_finite
from milepost.weights.source import Source

type Place = tuple[str, tuple[int, ...]]
"""A parameter's key and index."""
type Held = dict[Place, list[tuple[Any, ShardedTensor]]]
"""This rank's shards of each parameter, each after the entry of the sharded state that it is part of."""
type Box = tuple[slice | int, ...]


class Exchange:
    def __init__(self, model: Architecture, device: torch.device) -> None:
        self.model, self.device = model, device
        self.owners: dict[Place, list[tuple[int, torch.dtype, Box]]] = {}

    def fill(self, state: dict[str, Any], folder: Path) -> None:
        """Read this rank's part of each tensor into a sharded state dict."""
        Source.open(folder)
        tensors, held = PlainTensors(folder), self._held(state)
        for parameter in self._parameters:
            if not (shards := held.pop((parameter.key, parameter.index), None)):
                continue
            whole = torch.empty(parameter.shape, dtype=shards[0][1].data.dtype)
            for name in parameter.parts:
                values = tensors.read(name)
                check_finite(values, name, range(len(values)), folder)
                for run, at in parameter.locate(name, range(len(values))):
                    whole[at : at + len(run)] = parameter.from_hf(values[run.start : run.stop])
            for _, shard in shards:
                own = whole[shard.global_slice()[len(parameter.index) :]]
                shard.data.detach().zero_()[: len(own)] = own  # A vocabulary may be padded.

    def gather(
        self,
        state: dict[str, Any],
        changed: Callable[[Tensor], Tensor],
        group: dist.ProcessGroup | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield every whole tensor that the ranks of `group` hold, on each of them. All ranks call this together.

        `changed` turns a live weight into what is sent of it.
        """
        held, pending = self._held(state), dict[str, Tensor]()
        self.owners = self.owners or self._find_owners(held)
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        for parameter in self._parameters:
            place = parameter.key, parameter.index
            if self.owners[place][0][0] not in ranks:
                continue
            entries = {id(entry): entry for entry, _ in held.get(place, ())}.values()
            own = (shard for entry in entries for shard in _shards(replace(entry, data=changed(entry.data))))
            mine = iter([s for s in own if self._place(s) == place and is_main_replica(s.replica_id)])
            whole = torch.empty(parameter.shape, dtype=self.owners[place][0][1], device=self.device)
            for rank, _, box in self.owners[place]:
                piece = whole[box].contiguous()
                if rank == dist.get_rank():
                    piece.copy_(next(mine).data.detach()[: len(piece)])
                if len(ranks) > 1:
                    dist.broadcast(piece, rank, group)
                whole[box] = piece
            yield from _parts(parameter, whole, pending)

    @cached_property
    def _parameters(self) -> list[Parameter]:
        return list(self.model.megatron_parameters())

    @cached_property
    def _axes(self) -> dict[str, int]:
        return {parameter.key: len(parameter.index) for parameter in self._parameters}

    def _place(self, shard: ShardedTensor) -> Place:
        if shard.key not in self._axes:
            raise MilepostError(
                f"The live model has {shard.key}, which the table of a {self.model.family} lacks."
            )
        return shard.key, tuple(shard.global_offset[: self._axes[shard.key]])

    def _held(self, state: dict[str, Any]) -> Held:
        held: Held = defaultdict(list)
        for entry in nested_values(state):
            for shard in _shards(entry):
                held[self._place(shard)].append((entry, shard))
        return dict(held)

    def _find_owners(self, held: Held) -> dict[Place, list[tuple[int, torch.dtype, Box]]]:
        """Return the rank, type and box of each parameter's pieces. One replica of each counts."""
        own = [
            (key, index, str(shard.dtype), [_edges(axis) for axis in shard.global_slice()[len(index) :]])
            for (key, index), shards in held.items()
            for _, shard in shards
            if is_main_replica(shard.replica_id)
        ]
        owners = defaultdict(list)
        for rank, pieces in enumerate(all_gather_values(own)):
            for key, index, dtype, edges in pieces:
                box = tuple(axis if isinstance(axis, int) else slice(*axis) for axis in edges)
                owners[key, tuple(index)].append((rank, getattr(torch, dtype.removeprefix("torch.")), box))
        for parameter in self._parameters:
            whole, pieces = (
                torch.empty(parameter.shape, device="meta"),
                owners[parameter.key, parameter.index],
            )
            if sum(whole[box].numel() for *_, box in pieces) != whole.numel():
                raise MilepostError(f"The ranks' parts of {parameter.key} do not add up to it.")
        return dict(owners)


def _shards(entry: Any) -> list[ShardedTensor]:
    """Return views of an entry's tensor. A gated MLP's weight, for one, is two shards."""
    built = entry.build() if isinstance(entry, ShardedTensorFactory) else entry
    return [shard for shard in nested_values([built]) if isinstance(shard, ShardedTensor)]


def _edges(axis: slice | int) -> int | tuple[int, int]:
    return (int(axis.start), int(axis.stop)) if isinstance(axis, slice) else int(axis)


def _parts(parameter: Parameter, whole: Tensor, pending: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that a parameter completes. One that has further sections waits in `pending`."""
    for name, spec in parameter.parts.items():
        runs = [whole[at : at + len(run)] for run, at in parameter.locate(name, range(spec.shape[0]))]
        runs = [pending.pop(name), *runs] if name in pending else runs
        values = torch.cat(runs) if len(runs) > 1 else runs[0]
        if len(values) < spec.shape[0]:
            pending[name] = values
        else:
            yield name, parameter.to_hf(values).contiguous()
