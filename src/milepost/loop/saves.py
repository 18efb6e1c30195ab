"""A run's checkpoints: writing them, keeping the newest, and resuming from the newest that is whole."""

import json
import shutil
from codecs import BOM_UTF8
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.console import say, warn
from milepost.errors import GuardError, MilepostError, UserError, changed_since_named
from milepost.plan.lora import branch_fault
from milepost.recipe.lora import Lora
from milepost.recipe.schema import Train
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, hash_json, write_atomically
from milepost.store.run import step_of
from milepost.trainer.group import TrainerGroup
from milepost.weights.adapter import RECORD, AdapterRecord, places_of, shard_hashes
from milepost.weights.copying import save_untrained
from milepost.weights.description import read_description, with_config
from milepost.weights.provenance import TEMPLATE


@dataclass(frozen=True)
class Saved:
    folder: Path
    step: int
    state: dict[str, Any]
    """What the loop needs besides the trainer's state, such as its place in the data."""

    def history(self) -> list[dict[str, Any]]:
        """Return the metrics of every step up to this one."""
        return RunFolder(self.folder).read_metrics()


class Saves:
    """A checkpoint exists once its manifest does. Weights, optimiser and the loop's state commit together."""

    def __init__(
        self, run: RunFolder, trainer: TrainerGroup, train: Train, hf: Path, template: str | None = None
    ) -> None:
        """Describe the model for its checkpoints. `template` is a chat template in place of its own."""
        self.run, self.trainer, self.train, self.hf = run, trainer, train, hf
        self.description = with_config(read_description(hf))
        if template:
            self.description[TEMPLATE] = Path(template).read_bytes().removeprefix(BOM_UTF8)
        self.inputs = {"run": hash_file(run.record)}
        lora = Manifest.read(run.record).settings.get("lora")
        self.lora = Lora.model_validate(lora) if lora else None
        self.adapter = AdapterRecord(**self.lora.model_dump(), base=shard_hashes(hf)) if self.lora else None
        self.unfinished: list[tuple[Saved, dict[str, Any]]] = []

    def find_start(self, branch: str | None) -> Saved | None:
        """Load this run's newest checkpoint or, without one, the one that it branches from."""
        saved = self.resume() or (self.branch(Path(branch)) if branch else None)
        if saved:
            say(f"Resuming after step {saved.step}, from {saved.folder}.")
        return saved

    def resume(self) -> Saved | None:
        """Load the newest whole checkpoint. A damaged one is moved aside, and a torn one removed."""
        for folder in (*self.run.checkpoints.glob("step*"), *self.run.path.glob("snapshots/step*")):
            if step_of(folder) is not None and not (folder / MANIFEST).exists():
                shutil.rmtree(folder)
        for step in reversed(self.run.saved_steps()):
            folder = self.run.checkpoint(step)
            if not (damage := self._damage(folder)):
                return self.load(folder)
            aside = self.run.checkpoints / f"damaged-step{step}"
            warn(f"{folder} is damaged: {damage}. It is now {aside.name}.")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
        if any(self.run.checkpoints.glob("damaged-*")):
            raise UserError(
                f"No checkpoint in {self.run.checkpoints} is whole. Repair one and give it its name back, or "
                "remove that folder to train from the start."
            )
        return None

    def branch(self, folder: Path) -> Saved:
        """Load another run's checkpoint, if it is the one that this run was named with."""
        found = hash_json(Manifest.read(folder / MANIFEST).outputs)
        if Manifest.read(self.run.record).inputs.get("branch", found) != found:
            raise UserError(changed_since_named(folder))
        self._require_whole(folder)
        return self.load(folder)

    def inherit(self, folder: Path) -> None:
        """Load another run's weights and Adam state, to begin a schedule of our own with them."""
        if not (folder / MANIFEST).exists():
            raise UserError(f"keep_optimizer needs {folder}, which is gone. Set it to false.")
        self._require_whole(folder)
        if self.adapter or AdapterRecord.read(folder):
            raise UserError(
                f"keep_optimizer cannot carry Adam's state from {folder} into or out of a LoRA run. Set it to false."
            )
        details = Manifest.read(folder / MANIFEST).details
        inherited = details["updates"] + details.get("counters", {}).get("inherited", 0)
        self.trainer.call("load", folder, 0, {"inherited": inherited})

    def load(self, folder: Path) -> Saved:
        details = Manifest.read(folder / MANIFEST).details
        if (theirs := AdapterRecord.read(folder)) != self.adapter:
            fault = (
                branch_fault(self.lora, theirs)
                or f"holds an adapter for other weights than those in {self.hf}"
            )
            raise UserError(f"{folder} {fault}.")
        self.trainer.call("load", folder, details["updates"], details.get("counters"))
        return Saved(folder, details["step"], details["state"])

    def is_due(self, step: int) -> bool:
        return step % self.train.save_every == 0 or step == self.train.last_step

    def begin(self, step: int, state: dict[str, Any], files: dict[str, bytes]) -> None:
        """Save a checkpoint. With `train.async_save` this returns once the state is copied, and `commit` ends it."""
        self.commit(wait=True)
        self.snapshot(step)  # First, as a run that resumes after this step would never make it.
        self._begin(Saved(self.run.checkpoint(step), step, state), optimizer=True)
        for name, content in files.items():
            write_atomically(self.run.checkpoint(step) / name, content)
        if not self.train.async_save:
            self.commit(wait=True)

    def snapshot(self, step: int) -> None:
        if self.train.snapshot_every and step % self.train.snapshot_every == 0:
            self._begin(Saved(self.run.snapshot(step), step, {}), optimizer=False)
            if not self.train.async_save:
                self.commit(wait=True)

    def keep_written(self, kind: type[BaseException] | None, *_: object) -> None:
        """Finish a save in the background on the way out. Only after these faults are the ranks idle."""
        if kind in (GuardError, UserError):
            with suppress(MilepostError):
                self.commit(wait=True)

    def commit(self, *, wait: bool) -> None:
        """Finish the saves whose files are written or, with `wait`, all of them."""
        while self.unfinished and (wait or all(self.trainer.call("save_written"))):
            saved, counters = self.unfinished.pop(0)
            ranks = self.trainer.call("finish_save")
            hashes = {name: value for files, _ in ranks for name, value in files.items()}
            lines = [
                line
                for line in self.run.metrics.read_text().splitlines(True)
                if json.loads(line)["step"] <= saved.step
            ]
            write_atomically(RunFolder(saved.folder).metrics, "".join(lines))
            for path in saved.folder.rglob("*"):
                if path.is_file() and (name := str(path.relative_to(saved.folder))) not in hashes:
                    hashes[name] = hash_file(path)
            details = {"step": saved.step, "updates": ranks[0][1], "counters": counters, "state": saved.state}
            if self.adapter:
                details["base"] = places_of(self.hf, saved.folder)
            outputs = dict(sorted(hashes.items()))
            Manifest(step="checkpoint", inputs=self.inputs, outputs=outputs, details=details).write(
                saved.folder / MANIFEST
            )
            for step in self.run.saved_steps()[: -self.train.keep]:
                _remove(self.run.checkpoint(step))

    def _begin(self, saved: Saved, *, optimizer: bool) -> None:
        _remove(saved.folder)
        saved.folder.mkdir(parents=True)
        self.trainer.call("begin_save", saved.folder, optimizer, self.train.async_save)
        for name, content in self.description.items():
            write_atomically(saved.folder / "hf" / name, content)
        if self.adapter:
            write_atomically(saved.folder / RECORD, self.adapter.to_bytes())
        else:
            save_untrained(self.hf, saved.folder / "hf")
        self.unfinished.append((saved, self.trainer.call("counters")[0]))

    def _require_whole(self, folder: Path) -> None:
        if damage := self._damage(folder):
            raise UserError(f"{folder} is damaged: {damage}.")

    def _damage(self, folder: Path) -> str | None:
        """Say what is wrong with a checkpoint, if anything.

        Not by `Manifest.read`: a later format is no damage, and `load` refuses it with nothing moved.
        """
        try:
            expected = Manifest.model_validate_json((folder / MANIFEST).read_bytes()).outputs
        except ValueError:
            return f"{MANIFEST} cannot be read"
        found = {
            n: v for part in self.trainer.call("hash_files", folder, list(expected)) for n, v in part.items()
        }
        for name in expected:
            if found.get(name) != expected[name]:
                return f"{name} has changed" if name in found else f"{name} is missing"
        return None


def _remove(folder: Path) -> None:
    """Remove a checkpoint, its manifest first, so that a half-removed one does not look whole."""
    if folder.exists():
        (folder / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder)
