"""The local engines of a run."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes, Worker, results
from milepost.concurrency import holding
from milepost.recipe import Posttraining
from milepost.rollout.buckets import Bucket, Bucketer
from milepost.rollout.engine import Session, SessionEngine
from milepost.rollout.fleet import WeightSource
from milepost.rollout.local.schedule import Schedule
from milepost.rollout.stages import Missed, StageSender

BATCH_SIZE = 64
"""Sequences that an engine decodes at once, unless `rollout.options` has a `batch_size`."""
_CPU_BUCKET = 32 << 20
"""Every copy of a larger bucket would be fresh memory, which costs more to touch than to fill."""


class LocalFleet(SessionEngine):
    def __init__(self, nodes: Nodes, placement: Placement, recipe: Posttraining, folder: Path) -> None:
        self.batch_size: int = recipe.rollout.options.get("batch_size", BATCH_SIZE)
        slots = [slot for engine in placement.engines for slot in engine]
        if nodes.device == "cpu":  # One engine uses all of a machine's cores, with one copy of the model.
            slots = list({nodes.nodes[slot.node].address: slot for slot in reversed(slots)}.values())
        self.updates, self.stages = 0, recipe.parallel.pp
        self.on_cpu = nodes.device == "cpu"
        self.engines, kind = list[Worker](), "milepost.rollout.local.engine:LocalEngine"
        for index, slot in enumerate(slots):
            device = "cpu" if self.on_cpu else f"{nodes.device}:{slot.device}"
            settings = (folder.absolute(), recipe.train.precision, device, len(nodes.nodes[slot.node].cores))
            self.engines.append(nodes.spawn(f"engine{index}", slot.node, kind, *settings))
        self.schedules = [Schedule(engine, self.batch_size) for engine in self.engines]

    def connect(self, source: WeightSource, shipment: Bucketer, *, stale: bool) -> None:
        if self.on_cpu:
            shipment = replace(shipment, bucket_bytes=min(shipment.bucket_bytes, _CPU_BUCKET))
        self.source, self.bucketer = source, shipment
        results(engine.submit("ready") for engine in self.engines)
        if stale:
            self.load_weights()

    def open(self, groups: Sequence[Hashable]) -> list[Session]:
        turns = {group: turn for turn, group in enumerate(dict.fromkeys(groups))}
        return [self.schedules[turns[group] % len(self.schedules)].open() for group in groups]

    def sleep(self) -> None:
        results(engine.submit("sleep") for engine in self.engines)

    def load_weights(self) -> None:
        with ExitStack() as stack:
            for schedule in self.schedules:
                stack.enter_context(holding(schedule.decoding))
            self.source.send_weights(_Send(self.engines, bucketer=self.bucketer, stages=self.stages))
            self.updates += 1

    def wake(self) -> None: ...


@dataclass(frozen=True)
class _Send(StageSender):
    engines: list[Worker]

    def begin(self, bucket: Bucket, stage: int, missed: Missed) -> Callable[[], Missed]:
        data = bucket.data.cpu().numpy()
        loading = [engine.submit("load", bucket.entries, data) for engine in self.engines]

        def wait() -> Missed:
            results(loading)
            return []

        return wait

    def end(self, missed: Missed) -> None:
        results(engine.submit("finish_loading") for engine in self.engines)
