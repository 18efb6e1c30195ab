"""Handles on objects that live here or in another process, and on the nodes that hold them."""

from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Protocol


class Worker(Protocol):
    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the object. Calls from one process run one at a time, in order."""
        ...


@dataclass(frozen=True)
class Node:
    address: str
    host: Worker
    """A `Host` on that node."""
    cores: tuple[int, ...]


class Nodes(Protocol):
    nodes: list[Node]
    device: str
    """`cpu`, `cuda` or `npu`."""

    def spawn(self, name: str, node: int, kind: str, *arguments: Any) -> Worker:
        """Make an object of `kind`, given as `module:class`, on a node. Its log is called `name`."""
        ...

    def share(self, value: Any) -> Any:
        """Prepare an argument that many workers will get, so that it is sent to each node once."""
        ...


class Inline:
    """An object in this process."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self.target = resolve_name(kind)(*arguments)

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(getattr(self.target, method)(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def results(futures: Iterable[Future[Any]]) -> list[Any]:
    """Return all results, or the first error at once: the other ranks may be waiting for the one that failed."""
    futures = list(futures)
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future in done:
            future.result()
    return [future.result() for future in futures]
