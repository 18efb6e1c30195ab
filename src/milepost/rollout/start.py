"""Starting the engines that a recipe asks for."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from milepost.cluster.here import here
from milepost.cluster.placement import Placement
from milepost.cluster.session import NODES, open_nodes
from milepost.cluster.workers import Nodes
from milepost.devices.kinds import accelerator
from milepost.recipe import Posttraining
from milepost.rollout.engine import Engine
from milepost.rollout.fleet import Fleet
from milepost.rollout.local.fleet import LocalFleet
from milepost.rollout.sglang.fleet import SGLangFleet
from milepost.rollout.vllm.fleet import VllmFleet


def start_fleet(nodes: Nodes, placement: Placement, recipe: Posttraining, folder: Path, logs: Path) -> Fleet:
    """Start the recipe's engines, which load `folder` in the background."""
    if recipe.rollout.engine == "sglang":
        return SGLangFleet(nodes, placement, recipe, folder, logs)
    if recipe.rollout.engine == "vllm":
        return VllmFleet(nodes, placement, recipe, folder, logs)
    return LocalFleet(nodes, placement, recipe, folder)


@contextmanager
def start_engine(recipe: Posttraining, folder: Path, logs: Path | None = None) -> Iterator[Engine]:
    """Start engines that serve `folder` as it is, with no trainer. Ray is used only where one process is too few."""
    placement, device = Placement.of_evaluation(recipe), recipe.cluster.device
    logs = logs or Path(tempfile.gettempdir()) / f"milepost-engines-{uuid.uuid4().hex[:8]}"
    several_gpus = device != "cpu" and placement.devices > 1 and accelerator(device).count() > 0
    alone = placement.nodes == 1 and not (recipe.rollout.engine == "local" and several_gpus)
    alone = alone and (NODES in os.environ or "RAY_ADDRESS" not in os.environ)
    with here(device, placement.devices) if alone else open_nodes(placement, device, logs) as nodes:
        yield start_fleet(nodes, placement, recipe, folder, logs)
