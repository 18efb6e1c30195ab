"""`milepost verify`: whether a run's files are what its manifests say, and were made from what its record says."""

from collections.abc import Iterator
from pathlib import Path

from milepost.chain.steps import RunSteps
from milepost.data.rows import SUFFIXES, file_kind
from milepost.errors import UserError
from milepost.recipe import run_record
from milepost.recipe.frozen import read_frozen
from milepost.recipe.identity import require_pinned
from milepost.recipe.references import references
from milepost.report.runs import BUNDLE
from milepost.store import MANIFEST, Manifest, RunFolder, manifest_path
from milepost.store.contents import DAMAGED
from milepost.store.damage import find_damage
from milepost.store.trained import metrics_fault


def verify(run: RunFolder) -> tuple[int, list[str]]:
    """Return how many files were checked, and what is wrong. The user's original files are not read."""
    Manifest.read(run.record)
    if (run.path / BUNDLE).exists():
        return _hash_again([run.path / BUNDLE], [])
    manifests = [
        *run.path.rglob(MANIFEST),
        *run.path.rglob(f"*.{MANIFEST}"),
        *run.path.glob("trained/step*.json"),
    ]
    manifests = [path for path in manifests if _is_ours(path.relative_to(run.path))]
    try:
        recipe = read_frozen(run)
        parents = run.path.resolve().parents
        opened = RunSteps.of(recipe, run, parents[2] if len(parents) > 2 else run.path)
        manifests += opened.models.base.path.glob(f"*/{MANIFEST}")
        manifests += opened.corpus.path.glob(MANIFEST) if opened.corpus else ()
        faults = list(_broken_chain(opened))
    except UserError as error:
        faults = [str(error)]
    return _hash_again(manifests, faults)


def _hash_again(manifests: list[Path], faults: list[str]) -> tuple[int, list[str]]:
    count = 0
    for manifest in manifests:
        damage = find_damage(manifest, thorough=True)
        made = None if manifest in damage else Manifest.read(manifest)
        if made and made.step == "download":  # Its links lead to the user's own model, or to the hub's cache.
            damage = {path: fault for path, fault in damage.items() if not path.is_symlink()}
        count += len(made.outputs) if made else 0
        faults += [f"{path} {fault}" for path, fault in damage.items()]
    return count, faults


def _is_ours(manifest: Path) -> bool:
    in_users_code = manifest.parts[0] == "code" and len(manifest.parts) > 3
    return not (in_users_code or any(part.startswith(DAMAGED) for part in manifest.parts))


def _broken_chain(run: RunSteps) -> Iterator[str]:
    """Yield each place where a step's inputs are not the ones that the run's record names."""
    folder, last = run.folder, run.recipe.train.last_step
    record, now = Manifest.read(folder.record), run_record(run.recipe)
    if (now.settings, now.inputs) != (record.settings, record.inputs):
        yield f"{folder.recipe} no longer has the settings in {folder.record}"
    prepared = dict.fromkeys(
        (
            "data.source",
            *(key for key in run.recipe.pins if key.startswith("mix.") and key.endswith(".source")),
        ),
        manifest_path(folder.problems),
    )
    prepared |= {f"eval.{name}.source": run.eval_problems(key) for key, name in run.eval_names.items()}
    for setting, manifest in prepared.items():
        # A folder's hash in the record also covers files that `prepare` does not read.
        pin = run.recipe.pins.get(setting)
        is_file = pin and file_kind(Path(pin.path)) in SUFFIXES
        key = setting if setting.startswith("mix.") else "source"
        if pin and is_file and manifest.exists() and Manifest.read(manifest).inputs[key] != pin.sha256:
            yield f"{manifest} was prepared from other contents of {setting} than the run was named with"
    for reference in references(run.recipe):
        path = Path(reference.value.rpartition(":")[0] if reference.kind == "function" else reference.value)
        if path.is_relative_to(folder.path.resolve()) and reference.kind in ("function", "template"):
            try:
                require_pinned(run.recipe, reference)
            except UserError:
                yield f"{path} is not the {reference.setting} that the run was named with"
    if folder.trained(last).exists() and (fault := metrics_fault(folder, last)):
        yield fault
    for step in folder.exported_steps() if run.recipe.lora else ():
        if not (manifest := folder.exported_adapter(step) / MANIFEST).exists():
            yield f"{manifest} is missing"
    if folder.scores.exists() and (folder.path / "scores" / f"step{last}.json").exists():
        needed = (run.last_model / MANIFEST, *run.evaluations([0, last]))
        yield from (f"{manifest} is missing" for manifest in needed if not manifest.exists())
