"""The pretraining job: batches from a corpus, and the loss on its held-out splits."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.console import warn
from milepost.errors import GuardError
from milepost.loop.journal import Journal
from milepost.loop.loop import Job, run_job
from milepost.loop.saves import Saves
from milepost.loop.watch import Watch
from milepost.pretrain.batches import Batches
from milepost.pretrain.loss import CrossEntropy
from milepost.recipe import Pretraining
from milepost.store import RunFolder
from milepost.store.contents import Unchanged
from milepost.trainer.batch import Example
from milepost.trainer.group import TrainerGroup
from milepost.weights.provenance import require_as_made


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


class Run(Job[list[Example]]):
    def __init__(
        self, recipe: Pretraining, folder: RunFolder, start: Start, nodes: Nodes, stack: ExitStack
    ) -> None:
        self.recipe = recipe
        self.trainer = TrainerGroup(nodes, Placement.of_training(recipe), recipe)
        self.batches = Batches(recipe, folder, start.hf, start.tokenized)
        stack.callback(self.batches.close)
        reading = Unchanged(start.hf)
        for model in filter(None, (start.hf, start.converted)):
            require_as_made(model)
        self.trainer.build(start.hf, start.converted)
        reading.check()
        self.saves = Saves(folder, self.trainer, recipe.train, start.hf)
        saved = self.saves.find_start(recipe.branch)
        if saved is None and start.optimizer:
            self.saves.inherit(start.optimizer)
        self.step, self.history = (saved.step, saved.history()) if saved else (0, [])
        self.watch = Watch(self.trainer, recipe, folder, start.hf)

    def batch(self, step: int, journal: Journal) -> list[Example]:
        journal.history[-1]["validation_batches"] = self.recipe.validation.batches
        if step == 1 and self.recipe.validation.batches:
            with journal.phase("baseline"):
                journal.history[-1]["starting_validation_loss"] = self.measure("validation")
        with journal.phase("data"):
            return self.batches.get("train", step - 1)

    def check(self, step: int, journal: Journal) -> None:
        for split in self.splits_due(step):
            self.saves.commit(wait=True)
            with journal.phase(split):
                journal.history[-1][f"{split}_loss"] = self.measure(split)
        check_finite(journal.history[-1])
        self.batches.reading.check()

    def learn(self, batch: list[Example]) -> dict[str, float]:
        if not (loss := CrossEntropy.over(batch)).total:
            warn("No token of this batch counts as a base, so its loss is 0.")
        update = self.trainer.update(batch, loss)
        metrics = {"loss": update.sums["loss"], "grad_norm": update.grad_norm, "lr": update.lr}
        return metrics | ({"loss_scale": update.loss_scale} if update.loss_scale else {})

    def measure(self, split: str) -> float:
        """The loss over all of the split's batches."""
        losses, weights = 0.0, 0.0
        for number in range(self.batches.counts[split]):
            loss = CrossEntropy.over(batch := self.batches.get(split, number))
            losses += self.trainer.measure(batch, loss)["loss"] * loss.total
            weights += loss.total
        if not weights:
            raise GuardError(f"No token of the {split} batches counts as a base. Is corpus.source DNA?")
        return losses / weights

    def splits_due(self, step: int) -> list[str]:
        last = step == self.recipe.train.steps
        due = {"validation": last or step % self.recipe.validation.every == 0, "test": last}
        return [split for split in due if due[split] and split in self.batches.splits]


def check_finite(metrics: dict[str, float]) -> None:
    """In fp16 a gradient that overflows only lowers the loss scale, until that is 1."""
    skipped = metrics.get("loss_scale", 1) > 1
    losses = [value for name, value in metrics.items() if name.endswith("loss")]
    if not (all(map(math.isfinite, losses)) and (skipped or math.isfinite(metrics["grad_norm"]))):
        raise GuardError(
            f"Step {metrics['step']} has loss {', '.join(map(str, losses))} and gradient norm "
            f"{metrics['grad_norm']}. Its weights were not saved. Lower train.lr, or raise train.warmup."
        )


def train(
    recipe: Pretraining, folder: RunFolder, start: Start, nodes: Nodes, must_stop: Callable[[], bool] = bool
) -> int:
    return run_job(partial(Run, recipe, folder, start, nodes), recipe, folder, nodes, must_stop)
