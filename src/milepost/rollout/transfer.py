"""The ways from the trainer's ranks into an engine's. No weight passes through the driver or the disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import distributed_c10d

from milepost.network.collectives import all_gather_values, gather_values
from milepost.rollout.buckets import Bucket, Bucketer, Tensors
from milepost.rollout.http import Endpoint, EngineGone


@dataclass(frozen=True)
class HandOver[C: Endpoint](ABC):
    """Sends weights to engines on the trainer's own devices, where NCCL cannot join the two sides.

    Each rank packs the bucket on its device, and the engine's rank there opens that memory by a handle, while the
    next is gathered. Every device needs every stage's tensors, so here they do cross stages.
    An engine that dies is left out from then on, while the ranks finish the stream together.
    """

    engines: dict[C, list[int]]
    """For each engine, the trainer's rank that shares a device with each of its own."""
    bucketer: Bucketer

    def __call__(self, tensors: Tensors) -> list[C]:
        """Send the weights. On rank 0, return the engines that missed the update."""
        share_by_name()
        alive = self.engines
        wanted = any(dist.get_rank() in ranks for ranks in self.engines.values())
        with ThreadPoolExecutor(1) as pool:
            delivery: Future[dict[C, list[int]]] | None = None
            held: list[Bucket] = []
            for bucket in self.bucketer.buckets(tensors):
                held.append(bucket)
                handles = gather_values(self.handle(bucket) if wanted else None)
                if dist.get_rank() == 0:
                    alive = delivery.result() if delivery else alive
                    delivery = pool.submit(deliver, alive, handles, self.post)
                all_gather_values(None)  # The bucket before has now been read, and can go.
                del held[:-1]
            alive = delivery.result() if delivery else alive
            all_gather_values(None)
        return [engine for engine in self.engines if engine not in alive]

    @abstractmethod
    def handle(self, bucket: Bucket) -> str: ...

    @abstractmethod
    def post(self, engine: C, handles: list[str]) -> None: ...


def share_by_name() -> None:
    """Share CPU tensors by name. Passing a descriptor needs a key that only related processes have."""
    torch.multiprocessing.set_sharing_strategy("file_system")


def deliver[C: Endpoint](
    engines: dict[C, list[int]], handles: Sequence[str], post: Callable[[C, list[str]], None]
) -> dict[C, list[int]]:
    """Give every engine the handles at its indices, all at once. Returns those that took them."""
    with ThreadPoolExecutor(len(engines) or 1) as pool:
        replies = {e: pool.submit(post, e, [handles[i] for i in indices]) for e, indices in engines.items()}
    return {engine: engines[engine] for engine, reply in replies.items() if succeeded(reply)}


def succeeded(reply: Future[Any]) -> bool:
    try:
        reply.result()
    except EngineGone:
        return False
    return True


def side_group(
    name: str, store: dist.Store, rank: int, size: int, backend: str, timeout: timedelta
) -> dist.ProcessGroup:
    """Make a group outside the default one. torch has no public way, and SGLang does the same on its side."""
    group, _ = distributed_c10d._new_process_group_helper(
        size,
        rank,
        [],
        dist.Backend(backend),
        dist.PrefixStore(name, store),
        distributed_c10d.GroupName(name),
        timeout=timeout,
    )
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group
