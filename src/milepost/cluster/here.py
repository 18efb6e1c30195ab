"""This process as the only node, with no Ray. It has room for one trainer rank."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from milepost.cluster.host import usable_cores
from milepost.cluster.workers import Inline, Node, Worker
from milepost.devices.kinds import CUDA, accelerator
from milepost.devices.kinds import choose_device as choose_device
from milepost.errors import MilepostError
from milepost.network.addresses import LOOPBACK


class _Guarded(Inline):
    """Runs one call at a time, as an actor does, and none after `close`."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        super().__init__(kind, *arguments)
        self.busy, self.closed = threading.RLock(), False

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        with self.busy:
            if self.closed:
                raise MilepostError("The job has ended.")
            return super().submit(method, *arguments)

    def close(self) -> None:
        """Wait for the call under way. A thread that is inside torch when Python ends aborts the process."""
        self.closed = True
        with self.busy:
            pass


class Here:
    def __init__(self, device: str) -> None:
        self.device = device
        self.nodes = [Node(LOOPBACK, Inline("milepost.cluster.host:Host"), usable_cores())]
        self.workers: list[_Guarded] = []

    def spawn(self, name: str, node: int, kind: str, *arguments: Any) -> Worker:
        self.workers.append(_Guarded(kind, *arguments))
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
        for worker in nodes.workers:
            worker.close()


def local_gpus() -> int:
    return CUDA.count()
