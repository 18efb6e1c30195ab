"""Which devices of which node the trainer's ranks, the engines and the teacher take."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from milepost.recipe import Posttraining, Recipe, Training


@dataclass(frozen=True)
class Slot:
    node: int
    device: int


@dataclass(frozen=True)
class Placement:
    nodes: int
    devices: int
    """On each node."""
    trainer: list[Slot]
    """By rank. Neighbouring ranks, which Megatron makes tensor-parallel, share a node."""
    engines: list[list[Slot]]
    """Each engine's ranks."""
    teacher: list[Slot] = field(default_factory=list)

    @classmethod
    def of_training(cls, recipe: Training) -> Self:
        cluster = recipe.cluster
        trainer = _slots(range(cluster.nodes), cluster.devices)
        if not isinstance(recipe, Recipe):
            return cls(cluster.nodes, cluster.devices, trainer, [])
        served, nodes = cluster.nodes + recipe.rollout.nodes, count_nodes(recipe)
        serving = _slots(range(cluster.nodes, served), cluster.devices) or trainer
        teacher = (_slots(range(served, nodes), cluster.devices) or trainer) if recipe.teacher else []
        return cls(nodes, cluster.devices, trainer, _engines(serving, recipe), teacher)

    @classmethod
    def of_evaluation(cls, recipe: Posttraining) -> Self:
        """Place the same engines as in training, with no trainer."""
        nodes, devices = recipe.rollout.nodes or recipe.cluster.nodes, recipe.cluster.devices
        return cls(nodes, devices, [], _engines(_slots(range(nodes), devices), recipe))

    @property
    def colocated(self) -> bool:
        return bool(self.engines) and self.engines[0][0] in self.trainer


def count_nodes(recipe: Training) -> int:
    """Return the nodes of a training job: the trainer's, the engines' and the teacher's."""
    if not isinstance(recipe, Recipe):
        return recipe.cluster.nodes
    return recipe.cluster.nodes + recipe.rollout.nodes + (recipe.teacher.nodes if recipe.teacher else 0)


def by_node(slots: list[Slot]) -> list[list[Slot]]:
    return [list(part) for _, part in groupby(slots, lambda slot: slot.node)]


def _slots(nodes: range, devices: int) -> list[Slot]:
    return [Slot(node, device) for node in nodes for device in range(devices)]


def _engines(slots: list[Slot], recipe: Posttraining) -> list[list[Slot]]:
    size = recipe.rollout.engine_devices
    return [slots[start : start + size] for start in range(0, len(slots), size)]
