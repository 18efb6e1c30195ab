"""The pretraining job: batches from a corpus, and the loss on its held-out splits."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.loop.loop import run_job
from milepost.pretrain.batches import Batches
from milepost.pretrain.next_token import NextTokenJob
from milepost.pretrain.next_token import check_finite as check_finite
from milepost.recipe import Pretraining
from milepost.store import RunFolder
from milepost.trainer.group import TrainerGroup


@dataclass(frozen=True)
class Start:
    """The folders that a run starts from."""

    hf: Path
    converted: Path | None
    """None to load `hf` through Bridge."""
    tokenized: Path | None
    """None for mock data."""
    optimizer: Path | None
    """The checkpoint whose Adam state fine-tuning keeps."""


class PretrainingJob(NextTokenJob):
    def __init__(
        self, recipe: Pretraining, folder: RunFolder, start: Start, nodes: Nodes, stack: ExitStack
    ) -> None:
        trainer = TrainerGroup(nodes, Placement.of_training(recipe), recipe)
        stack.callback((batches := Batches(recipe, folder, start.hf, start.tokenized)).close)
        super().__init__(recipe, trainer, batches)
        self.load(folder, start.hf, start.converted, start.optimizer)


def train(
    recipe: Pretraining, folder: RunFolder, start: Start, nodes: Nodes, must_stop: Callable[[], bool] = bool
) -> int:
    return run_job(partial(PretrainingJob, recipe, folder, start, nodes), recipe, folder, nodes, must_stop)
