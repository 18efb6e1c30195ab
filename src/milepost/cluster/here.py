"""This process as the only node, with no Ray. It has room for one trainer rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from milepost.cluster.devices import CUDA, accelerator
from milepost.cluster.devices import choose_device as choose_device
from milepost.cluster.host import usable_cores
from milepost.cluster.network import LOOPBACK
from milepost.cluster.workers import Inline, Node, Worker


class Here:
    def __init__(self, device: str) -> None:
        self.device = device
        self.nodes = [Node(LOOPBACK, Inline("milepost.cluster.host:Host"), usable_cores())]
        self.workers: list[Inline] = []

    def spawn(self, name: str, node: int, kind: str, *arguments: Any) -> Worker:
        self.workers.append(Inline(kind, *arguments))
        return self.workers[-1]

    def share(self, value: Any) -> Any:
        return value


@contextmanager
def here(device: str, devices: int = 1) -> Iterator[Here]:
    nodes = Here(choose_device(device, accelerator(device).count(), devices))
    try:
        yield nodes
        # A process has one process group at a time, and may go on to train again.
        for rank in (worker for worker in nodes.workers if hasattr(type(worker.target), "leave")):
            rank.submit("leave").result()
    finally:
        nodes.nodes[0].host.submit("close").result()


def local_gpus() -> int:
    return CUDA.count()
