"""A weight update in which each pipeline stage sends its own tensors."""

import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import torch.distributed as dist

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.network.collectives import all_gather_values
from milepost.rollout.buckets import Bucket, Bucketer, Tensors

type Missed = list[int]
"""The engines that have missed a bucket, by their places."""


@dataclass(frozen=True, kw_only=True)
class StageSender(ABC):
    """Runs on every rank, with its stage's tensors. A stage's first rank quantises, packs and sends them.

    All stages gather at once, and each gathers its next bucket while its last is on the way. An engine takes one
    bucket at a time, and all its ranks must take them in one order, so the stages send in turns.
    """

    bucketer: Bucketer
    stages: int = 1
    update: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self, tensors: Tensors) -> Any:
        """Return, on rank 0, what `end` does."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        stage, place = divmod(rank, ranks // self.stages)
        own = self._send_all(tensors, stage) if place == 0 else ([], [])
        deque(tensors, maxlen=0)
        sent = all_gather_values(own) if self.stages > 1 else [own]
        if rank != 0:
            return None
        if self.stages > 1:
            self.bucketer.check_whole([name for names, _ in sent for name in names])
        return self.end(sorted({engine for _, missed in sent for engine in missed}))

    @abstractmethod
    def begin(self, bucket: Bucket, stage: int, missed: Missed) -> Callable[[], Missed]:
        """Start sending a bucket. Return what waits for it to arrive, which is called in another thread."""

    @abstractmethod
    def end(self, missed: Missed) -> Any: ...

    def _send_all(self, tensors: Tensors, stage: int) -> tuple[list[str], Missed]:
        names, lock = list[str](), _TicketLock(self.update if self.stages > 1 else None)
        with ThreadPoolExecutor(1) as pool:
            sending: Future[None] | None = None
            for bucket in replace(self.bucketer, whole=self.stages == 1).buckets(tensors):
                names += (entry.name for entry in bucket.entries)
                if sending:
                    sending.result()
                sending = pool.submit(lock.release_after, self.begin(bucket, stage, lock.acquire()))
            if sending:
                sending.result()
        return names, lock.missed


def stage_addresses(nodes: Nodes, placement: Placement, stages: int) -> list[str]:
    """Return the address of each stage's first rank."""
    return [nodes.nodes[slot.node].address for slot in placement.trainer[:: len(placement.trainer) // stages]]


class _TicketLock:
    """A queue in the ranks' store. With a turn comes the list of the engines that are out of this update."""

    def __init__(self, name: str | None) -> None:
        self.store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store()) if name else None
        self.ticket, self.missed = 0, list[int]()

    def acquire(self) -> Missed:
        if self.store:
            self.ticket = self.store.add("tickets", 1)
            if self.ticket > 1:
                self.missed = msgspec.json.decode(self.store.get(str(self.ticket)))
                self.store.delete_key(str(self.ticket))
        return self.missed

    def release_after(self, wait: Callable[[], Missed]) -> None:
        self.missed = wait()
        if self.store:
            self.store.set(str(self.ticket + 1), msgspec.json.encode(self.missed).decode())
