"""What pretraining and SFT share: an update on each batch, and the loss on held-out ones."""

import math
from typing import Protocol

from milepost.console import warn
from milepost.errors import GuardError
from milepost.loop.journal import Journal
from milepost.loop.loop import Job, Start
from milepost.loop.monitor import Monitor
from milepost.loop.saves import Saves
from milepost.pretrain.loss import CrossEntropy
from milepost.recipe import Pretraining, Sft
from milepost.store import RunFolder
from milepost.store.contents import Unchanged
from milepost.trainer.batch import Example
from milepost.trainer.group import TrainerGroup
from milepost.weights.provenance import require_as_made


class Splits(Protocol):
    counts: dict[str, int]
    """The batches of each split that has any."""
    reading: Unchanged

    def get(self, split: str, number: int) -> list[Example]: ...


class NextTokenJob(Job[list[Example]]):
    def __init__(self, recipe: Pretraining | Sft, trainer: TrainerGroup, batches: Splits) -> None:
        self.recipe, self.trainer, self.batches = recipe, trainer, batches

    def load(self, folder: RunFolder, start: Start, template: str | None = None) -> None:
        """Build the model, and resume if there is a checkpoint."""
        hf, converted = start.hf, start.converted
        reading = Unchanged(hf)
        for model in filter(None, (hf, converted)):
            require_as_made(model, own_template=bool(template))
        self.trainer.build(hf, converted)
        reading.check()
        self.saves = Saves(folder, self.trainer, self.recipe.train, hf, template)
        saved = self.saves.find_start(self.recipe.branch)
        if saved is None and start.optimizer:
            self.saves.inherit(start.optimizer)
        self.step, self.history = (saved.step, saved.history()) if saved else (0, [])
        self.monitor = Monitor(self.trainer, self.recipe, folder, hf)

    def batch(self, step: int, journal: Journal) -> list[Example]:
        journal.history[-1]["validation_batches"] = self.recipe.validation.batches
        if step == 1 and "validation" in self.batches.counts:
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
        """Return the loss over all of the split's batches."""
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
        return [split for split in due if due[split] and split in self.batches.counts]


def check_finite(metrics: dict[str, float]) -> None:
    """Stop at a loss or gradient that is not finite. In fp16 an overflow first lowers the loss scale to 1."""
    skipped = metrics.get("loss_scale", 1) > 1
    losses = [value for name, value in metrics.items() if name.endswith("loss")]
    if not (all(map(math.isfinite, losses)) and (skipped or math.isfinite(metrics["grad_norm"]))):
        raise GuardError(
            f"Step {metrics['step']} has loss {', '.join(map(str, losses))} and gradient norm "
            f"{metrics['grad_norm']}. Its weights were not saved. Lower train.lr, or raise train.warmup."
        )
