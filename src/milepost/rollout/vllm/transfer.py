"""From the trainer's ranks into vLLM's, which always open a bucket by a handle to memory on their own device.

vLLM's environment has another NCCL than ours, and two versions cannot form a group. So on further nodes a
relay of ours sits on each device, takes the broadcast and holds the bucket. An engine's death breaks no group.
"""

import base64
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Self

import torch
import torch.distributed as dist
from torch.multiprocessing import reductions

from milepost.cluster.placement import Placement, Slot
from milepost.cluster.workers import Nodes, Worker, results
from milepost.devices.kinds import DEVICES
from milepost.network.stores import serve_store
from milepost.rollout import transfer
from milepost.rollout.buckets import Bucket, Entry
from milepost.rollout.stages import Missed, StageSender, stage_addresses
from milepost.rollout.vllm.client import Client

_groups: dict[str, dist.ProcessGroup] = {}


class HandOver(transfer.HandOver[Client]):
    def handle(self, bucket: Bucket) -> str:
        return _handle(bucket)

    def post(self, engine: Client, handles: list[str]) -> None:
        _post(engine, handles)


class Relay:
    """A process beside one of an engine's ranks."""

    def __init__(self, device: str, index: int, address: str) -> None:
        # With the trainer's settings of NCCL, on which the members of a group must agree.
        self.device = DEVICES[device].attach(index, address, trainer=True)
        self.bucket: Bucket | None = None
        self.groups: dict[str, dist.ProcessGroup] = {}
        transfer.share_by_name()

    def join(self, name: str, store: tuple[str, int], rank: int, size: int, timeout: timedelta) -> None:
        backend = DEVICES[self.device.type].backend
        self.groups[name] = transfer.side_group(
            name, dist.TCPStore(*store, timeout=timeout), rank, size, backend, timeout
        )

    def receive(self, name: str, entries: list[Entry], wanted: bool) -> str:
        """Returns the handle, which is good until the next call."""
        self.bucket = None
        data = torch.empty(sum(entry.size for entry in entries), dtype=torch.uint8, device=self.device)
        self.groups[name].broadcast(data, 0).wait()
        self.bucket = Bucket(entries, data)
        return _handle(self.bucket) if wanted else ""

    def release(self) -> None:
        self.bucket = None


@dataclass(frozen=True)
class Relays:
    """One on each of the engines' devices."""

    workers: list[Worker]
    slots: list[Slot]
    name: str
    addresses: list[str]
    """Of each pipeline stage's first rank."""
    timeout: timedelta

    @classmethod
    def start(cls, nodes: Nodes, placement: Placement, timeout: timedelta, stages: int) -> Self:
        slots, kind = [slot for engine in placement.engines for slot in engine], f"{__name__}:Relay"
        workers = [
            nodes.spawn(
                f"relay{index}", slot.node, kind, nodes.device, slot.device, nodes.nodes[slot.node].address
            )
            for index, slot in enumerate(slots)
        ]
        return cls(workers, slots, uuid.uuid4().hex, stage_addresses(nodes, placement, stages), timeout)

    def group(self, stage: int, backend: str) -> str:
        """Return the name of the group of all relays and a stage's first rank, which calls this. It is formed once."""
        if (name := f"{self.name}-{stage}") not in _groups:
            store, size = serve_store(address := self.addresses[stage], self.timeout), 1 + len(self.workers)
            joined = [
                worker.submit("join", name, (address, store.port), rank, size, self.timeout)
                for rank, worker in enumerate(self.workers, 1)
            ]
            _groups[name] = transfer.side_group(name, store, 0, size, backend, self.timeout)
            results(joined)
        return name


@dataclass(frozen=True)
class Relayed(StageSender):
    """To engines on further nodes."""

    engines: dict[Client, list[int]]
    """For each engine, the relay beside each of its ranks."""
    relays: Relays

    def begin(self, bucket: Bucket, stage: int, missed: Missed) -> Callable[[], Missed]:
        name = self.relays.group(stage, DEVICES[bucket.data.device.type].backend)
        alive = dict(item for place, item in enumerate(self.engines.items()) if place not in missed)
        wanted = {index for indices in alive.values() for index in indices}
        handles = [
            relay.submit("receive", name, bucket.entries, index in wanted)
            for index, relay in enumerate(self.relays.workers)
        ]
        broadcast = _groups[name].broadcast(bucket.data, 0)

        def wait() -> Missed:
            broadcast.wait()
            took_it = transfer.deliver(alive, results(handles), _post)
            return [place for place, engine in enumerate(self.engines) if engine not in took_it]

        return wait

    def end(self, missed: Missed) -> list[Client]:
        results(relay.submit("release") for relay in self.relays.workers)
        return [engine for place, engine in enumerate(self.engines) if place in missed]


def _handle(bucket: Bucket) -> str:
    """Return a handle to the bucket, of only torch's own types. `inside/milepost_weights.py` opens it."""
    entries = [(entry.name, entry.dtype, entry.shape) for entry in bucket.entries]
    return base64.b64encode(ForkingPickler.dumps((entries, reductions.reduce_tensor(bucket.data)))).decode()


def _post(engine: Client, handles: list[str]) -> None:
    """Post a list, of which vLLM gives each rank its item."""
    engine.post("/update_weights", update_info=[{"handle": handle} for handle in handles])
