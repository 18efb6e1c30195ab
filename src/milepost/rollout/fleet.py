"""All engines of a run, as one."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor

from milepost.rollout.buckets import Bucketer
from milepost.rollout.engine import Engine


class WeightSource(Protocol):
    def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], Any]) -> Any:
        """Call `send` with the current weights on every rank, and return what rank 0 got."""
        ...

    def make_room(self) -> None:
        """Leave the devices that are shared with the engines, until the weights are next sent."""
        ...


class Fleet(Engine, Protocol):
    updates: int
    """How often the weights have been loaded. It is the version in a `Completion`."""

    def connect(self, source: WeightSource, shipment: Bucketer, *, stale: bool) -> None:
        """Wait until the engines are ready. `stale` says that the folder they loaded is not current."""
        ...

    def sleep(self) -> None:
        """Free the devices. The weights are lost."""
        ...

    def load_weights(self) -> None:
        """Take the source's current weights. If the recipe streams, responses that are under way go on with them."""
        ...

    def wake(self) -> None:
        """Take back the rest of the memory, after `load_weights`."""
        ...
