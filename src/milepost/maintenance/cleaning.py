"""`milepost clean`: the large files that Milepost wrote, can make again, and no run needs."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from milepost.chain.corpora import CorpusFolder
from milepost.chain.steps import RunSteps
from milepost.errors import UserError
from milepost.maintenance.status import live_jobs, run_folders
from milepost.recipe import list_recipes, load_cells
from milepost.recipe.blends import hash_corpus
from milepost.recipe.frozen import read_frozen
from milepost.recipe.references import Reference, references
from milepost.store import MANIFEST, Manifest, RunFolder, hash_json, is_locked, locked
from milepost.store.contents import DAMAGED
from milepost.store.damage import describe, find_damage
from milepost.store.run import step_of
from milepost.store.trained import metrics_fault
from milepost.weights.adapter import AdapterRecord
from milepost.weights.output import JOURNAL

_SHARED = re.compile(r".+-[0-9a-f]{12}")
_MAPS = re.compile(r"(train|validation|test)-[0-9a-f]{16}")
_BOOKKEEPING = (JOURNAL, ".lock", "logs", "settings.json", "expected.json")


@dataclass(frozen=True)
class Removable:
    path: Path
    reason: str
    owner: Path
    """The folder whose lock covers it."""
    relies_on: tuple[Path, ...] = ()
    """The manifests of the copies that make it spare."""

    @property
    def files(self) -> list[Path]:
        """Return what Milepost wrote there. Manifests come first, so that what is half removed does not look whole."""
        if _MAPS.fullmatch(self.path.name):
            return list(self.path.iterdir())
        manifests = [file for file in (self.path / MANIFEST, *self.path.glob(f"*/{MANIFEST}")) if _read(file)]
        listed = (file.parent / name for file in manifests for name in Manifest.read(file).outputs)
        folders = dict.fromkeys([*(file.parent for file in manifests), self.path])
        notes = (folder / name for folder in folders for name in _BOOKKEEPING)
        return [path for path in (*manifests, *listed, *notes) if path.exists(follow_symlinks=False)]

    @property
    def size(self) -> int:
        """A link frees nothing of what it points at."""
        return sum(file.lstat().st_size for file in self.files if not file.is_dir())


def find_spare(results: Path, only: Sequence[Path] = ()) -> tuple[list[Removable], list[str]]:
    """Return what can go, of the runs in `only` or else of all; and what stays, with why."""
    results, asked = results.resolve(), {path.resolve() for path in only}
    folders = run_folders(results)
    if strangers := asked - {folder.path.resolve() for folder in folders}:
        raise UserError(
            f"{min(strangers)} is not a run in {results}. Give the results' folder with --results."
        )
    if not folders and not (results / "models").is_dir():
        raise UserError(f"There is no run under {results / 'runs'}.")
    runs = [_open(folder, results) for folder in folders]
    jobs = " ".join(job.comment for job in live_jobs(strict=True))
    busy = {run.folder.path for run in runs if _is_busy(run.folder) or run.folder.path.name in jobs}
    finished = {run.folder.path for run in runs if _is_finished(run)} - busy
    needs = _Needs(runs, finished)
    spare: list[Removable] = []
    kept: list[str] = []
    for run in (run for run in runs if not asked or run.folder.path.resolve() in asked):
        if (path := run.folder.path) not in finished:
            kept.append(f"{path} {'is running' if path in busy else 'has not finished'}")
        else:
            for each in _of_run(run, needs):
                spare.append(each) if isinstance(each, Removable) else kept.append(each)
    for each in _shared(results, runs, finished, needs, jobs) if not asked else ():
        spare.append(each) if isinstance(each, Removable) else kept.append(each)
    return spare, kept


def remove(spare: Removable, checked: set[Path] | None = None) -> None:
    """Remove it, after reading all of the copies that it relies on. `checked` remembers those between calls."""
    checked = set() if checked is None else checked
    with ExitStack() as locks:
        for folder in (
            (spare.owner, spare.owner / ".controller") if RunFolder(spare.owner).recipe.exists() else ()
        ):
            locks.enter_context(locked(folder))
        for manifest in set(spare.relies_on) - checked:
            if damage := find_damage(manifest, thorough=True):
                raise UserError(
                    f"{spare.path} stays, as {describe(damage)}. Delete that file, and run the target again."
                )
            checked.add(manifest)
        for path in (files := spare.files):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
        emptied = {folder for file in files for folder in file.parents if folder.is_relative_to(spare.path)}
        for folder in sorted({spare.path, *emptied}, reverse=True):
            with suppress(OSError):  # It holds something of the user's.
                folder.rmdir()


class _Needs:
    """The folders that runs and recipes start from: by where they are, and by their hashes in case they have moved."""

    def __init__(self, runs: list[RunSteps], finished: set[Path]) -> None:
        self.by: dict[Path | str, str] = {}
        self.bases: list[tuple[dict[str, str], str]] = []
        """The shards under each adapter that is started from, and who does so."""
        for name in list_recipes():  # One that has not been started yet has no run.
            with suppress(UserError, OSError):
                for recipe in load_cells(name).values():
                    self._add(list(references(recipe)), f"the recipe {name}")
        for run in runs:
            base, who = run.models.base, str(run.folder.path)
            self._add(list(references(run.recipe)), who)
            self.by |= {pin.sha256: who for pin in run.recipe.pins.values()}
            if base.checkpoint and run.recipe.keep_optimizer and run.folder.path not in finished:
                self.by[base.checkpoint.resolve()] = who

    def who(self, folder: Path) -> str | None:
        made, folder = _read(folder / MANIFEST), folder.resolve()
        inside = (
            who for path, who in self.by.items() if isinstance(path, Path) and path.is_relative_to(folder)
        )
        model = _read(folder / "hf" / MANIFEST)
        adapted = (who for shards, who in self.bases if model and shards.items() <= model.outputs.items())
        return next(chain(inside, adapted), None) or (self.by.get(hash_json(made.outputs)) if made else None)

    def _add(self, named: list[Reference], who: str) -> None:
        self.by |= {Path(each.value).resolve(): who for each in named if each.is_local}
        records = (AdapterRecord.read(Path(each.value)) for each in named if each.is_checkpoint)
        self.bases += [(record.base, who) for record in records if record]


def _open(folder: RunFolder, results: Path) -> RunSteps:
    try:
        return RunSteps.of(read_frozen(folder), folder, results)
    except (UserError, OSError) as error:
        raise UserError(
            f"What {folder.path} needs cannot be told, so nothing is removed. Repair or remove that run. {error}"
        ) from None


def _read(manifest: Path) -> Manifest | None:
    try:
        return Manifest.read(manifest) if not manifest.parent.is_symlink() else None
    except (UserError, OSError):
        return None


def _is_busy(run: RunFolder) -> bool:
    steps = (*run.path.glob("eval/*/step*"), *run.path.glob("models/*"))
    return any(map(is_locked, (run.path, run.path / ".controller", *steps)))


def _ends(run: RunSteps) -> set[int]:
    """Return the steps that must be exported: the last, and the newest if `steps` was set back."""
    return {run.recipe.train.steps, max([run.recipe.train.steps, *run.folder.saved_steps()])}


def _is_finished(run: RunSteps) -> bool:
    """Say whether the run has reached and exported its end. One that was stopped early has not."""
    return all(
        run.folder.trained(step).exists() and step in run.folder.exported_steps() for step in _ends(run)
    )


def _of_run(run: RunSteps, needs: _Needs) -> Iterator[Removable | str]:
    folder = run.folder
    steps = _ends(run) | set(folder.saved_steps()).intersection(folder.exported_steps())
    exports = tuple(folder.export(step) / MANIFEST for step in sorted(steps))
    exports += tuple(folder.exported_adapter(step) / MANIFEST for step in sorted(steps) if run.recipe.lora)
    if damage := {path: fault for manifest in exports for path, fault in find_damage(manifest).items()}:
        yield f"{folder.path} has no whole model: {describe(damage)}"
        return
    has_copies = any(folder.checkpoints.glob(f"*/{folder.metrics.name}"))
    if has_copies and (fault := metrics_fault(folder, run.recipe.train.steps)):
        yield f"{folder.path} may need its checkpoints to restore its metrics: {fault}"
        return
    reason = "the run has finished, and its model is exported"
    for path in sorted(folder.checkpoints.glob("*")):
        step, made = step_of(Path(path.name.removeprefix(DAMAGED))), _read(path / MANIFEST)
        if (
            step is None
            or made is None
            or made.step != "checkpoint"
            or made.details.get("step", step) != step
        ):
            yield f"{path} is not a checkpoint as Milepost wrote it"
        elif who := needs.who(path):
            yield f"{path} is where {who} starts from"
        else:
            yield Removable(path, reason, folder.path, exports)
    maps = sorted(folder.index_maps.glob("*"))
    yield from (Removable(path, reason, folder.path) for path in maps if _MAPS.fullmatch(path.name))


def _shared(
    results: Path, runs: list[RunSteps], finished: set[Path], needs: _Needs, jobs: str
) -> Iterator[Removable | str]:
    users: dict[Path, list[RunSteps]] = {}
    for run in runs:
        for shared in run.shared:
            users.setdefault(shared, []).append(run)
    for folder in sorted((*results.glob("models/*"), *results.glob("corpora/*"))):
        if folder.is_symlink() or not _SHARED.fullmatch(folder.name):
            yield f"{folder} is not Milepost's"
        elif folder.name in jobs or any(map(is_locked, (folder, *folder.glob("*")))) or needs.who(folder):
            continue
        elif folder not in users:
            remade = _can_be_made_again(folder)
            yield Removable(folder, "no run uses it", folder) if remade else f"{folder} may not be made again"
        elif all(run.folder.path in finished for run in users[folder]):
            copies = [copy for copy in (folder / "fp8", folder / "torch_dist") if _read(copy / MANIFEST)]
            if copies and (damage := find_damage(hf := folder / "hf" / MANIFEST)):
                yield f"{folder} has the only whole copies of its model: {describe(damage)}"
            else:
                yield from (
                    Removable(copy, "all of this model's runs have finished", folder, (hf,))
                    for copy in copies
                )


def _can_be_made_again(folder: Path) -> bool:
    if folder.parent.name == "corpora":
        with suppress(UserError, OSError, ValueError):
            source = Path(CorpusFolder.read(folder).corpus.source)
            return hash_corpus(source) == Manifest.read(folder / MANIFEST).inputs["source"]
        return False
    if (made := _read(hf := folder / "hf" / MANIFEST)) is None or made.step not in ("generate", "download"):
        return False
    if made.step == "generate" or made.settings["revision"]:
        return True
    return not find_damage(hf) and all(file.is_symlink() for file in hf.parent.glob("*.safetensors"))
