"""Weight sync, and the offload that lets the trainer and the engines share devices."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from milepost.rollout.buckets import Bucketer
from milepost.rollout.fleet import Fleet
from milepost.trainer.group import TrainerGroup


class WeightSync:
    """Keeps the engines' weights those of the trainer.

    On shared devices only one side's large buffers are there at a time. Both sides' weights meet on the device during
    a sync, so the optimiser is offloaded before it and the engines' caches return after it.
    """

    def __init__(self, trainer: TrainerGroup, *, colocated: bool, offload: bool) -> None:
        self.trainer, self.colocated, self.offload = trainer, colocated, offload

    def connect(self, engines: Fleet, bucketer: Bucketer, *, stale: bool) -> None:
        """Wait for the engines. `stale` says that the folder which they loaded has other weights than the trainer."""
        self.engines = engines
        engines.connect(self, bucketer, stale=stale)

    def pause(self) -> None:
        """Hand the devices to the trainer."""
        if self.colocated:
            self.engines.sleep()
        self.trainer.restore("weights", "optimizer")

    def sync(self) -> None:
        """Send the trainer's weights, and let the engines resume."""
        if self.offload:
            self.trainer.park("optimizer")
        self.engines.load_weights()
        self.engines.wake()

    def make_room(self) -> None:
        """Offload the trainer."""
        if self.offload:
            self.trainer.park("weights", "optimizer")

    def send_weights(self, send: Callable[[Iterator[tuple[str, Tensor]]], Any]) -> Any:
        """Run an engine's own transfer on every rank. A fleet also asks for this after it has restarted an engine."""
        self.trainer.restore("weights")
        answer = self.trainer.send_weights(send)
        self.make_room()
        return answer
