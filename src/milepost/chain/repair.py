"""Finding a run's damaged files before any step starts, so that the steps that made them run again.

A step is finished while its manifest exists. So most repairs remove a manifest and put the damaged files aside.
"""

from pathlib import Path

from milepost.chain.folders import ModelFolder
from milepost.chain.steps import RunSteps
from milepost.console import warn
from milepost.errors import UserError
from milepost.store import MANIFEST, RunFolder, link, manifest_path, write_atomically
from milepost.store.damage import describe, find_damage, set_aside
from milepost.store.run import PROBLEMS, RESPONSES, STARTED, step_of
from milepost.store.trained import mark_trained, metrics_copy, metrics_fault


def repair(run: RunSteps) -> None:
    """Undo each step whose files are damaged, or raise if its result is lost. The caller must be the only writer."""
    folder, last = run.folder, run.recipe.train.last_step
    for model in filter(None, (run.models.base, run.models.published_fp8)):
        _repair_model(model)
    prepared = [manifest_path(folder.problems), *map(run.eval_problems, run.eval_names), folder.corpus]
    for manifest in (*prepared, *([run.corpus.path / MANIFEST] if run.corpus else [])):
        _redo_if_damaged(manifest)
    for key in run.eval_names:
        for evaluation in sorted(folder.eval_problems(key).parent.glob("*/")):
            _repair_evaluation(evaluation)
    for step in folder.exported_steps():
        if step != last and (damage := _damage(folder.export(step) / MANIFEST)):
            if _has_whole_weights(folder, step):
                _redo_if_damaged(folder.export(step) / MANIFEST)
            else:
                warn(
                    f"The model of step {step} is lost: {describe(damage)}, and no checkpoint has that step."
                )
    _repair_last_model(folder, last)
    for step in folder.exported_steps() if run.recipe.lora else ():
        _repair_adapter(folder, step)
        if step == last:  # When `train.steps` is set back, `model` follows it with no new export.
            link(folder.adapter, folder.exported_adapter(step))
    _repair_metrics(folder, last, run.models.base.hf)
    if _damage(folder.reported):
        _redo_if_damaged(folder.reported)
        folder.report.unlink(missing_ok=True)
    earlier_sets = (
        each for each in folder.path.glob(f"eval/*/*/{MANIFEST}") if each.parts[-3] not in run.eval_names
    )
    saves = [*map(folder.checkpoint, folder.saved_steps()), *map(folder.snapshot, folder.snapshot_steps())]
    for manifest in (*earlier_sets, *(each / MANIFEST for each in saves)):
        if damage := find_damage(manifest, read=False):
            warn(f"{manifest.parent} is lost: {describe(damage)}.")
    if folder.trained(last).exists() and not folder.attempts.exists():
        warn(f"{folder.attempts} is lost, so the report cannot say on what the run was trained.")


def _damage(manifest: Path) -> dict[Path, str]:
    return find_damage(manifest) if manifest.exists() else {}


def _redo_if_damaged(manifest: Path) -> bool:
    if damage := _damage(manifest):
        warn(f"{describe(damage)}, and is made again.")
        for path in damage.keys() - {manifest}:
            path.unlink() if path.is_symlink() else set_aside(path)
        manifest.unlink()
    return bool(damage)


def _repair_model(model: ModelFolder) -> None:
    for path, fault in _damage(model.hf / MANIFEST).items():
        if (
            model.on_hub and path.is_symlink() and path.exists()
        ):  # A download would take the edit for the hub's.
            raise UserError(f"{path} {fault} in the hub's cache. Delete {path.resolve()}, and run again.")
    # An earlier stage that was trained again may give other weights.
    stale = _redo_if_damaged(model.hf / MANIFEST) and model.chained
    for manifest in (model.fp8 / MANIFEST, model.converted / MANIFEST):
        manifest.unlink(missing_ok=True) if stale else _redo_if_damaged(manifest)


def _repair_evaluation(folder: Path) -> None:
    damage = _damage(folder / MANIFEST)
    if damage and folder.name.startswith("live"):
        warn(
            f"{describe(damage)}. Those responses are lost with the weights that gave them, but not their score."
        )
        set_aside(folder)
    elif step_of(folder) is not None and (damage or not (folder / MANIFEST).exists()):
        # Responses cost the most, and can stay while it is known what they were sampled from.
        _redo_if_damaged(folder / MANIFEST)
        if find_damage(folder / STARTED):
            for name in (STARTED, PROBLEMS, RESPONSES):
                set_aside(folder / name)


def _has_whole_weights(run: RunFolder, step: int) -> bool:
    return any(not find_damage(each / MANIFEST) for each in (run.snapshot(step), run.checkpoint(step)))


def _repair_last_model(run: RunFolder, step: int) -> None:
    export, scored = run.export(step) / MANIFEST, list(run.path.glob(f"eval/*/step{step}"))
    if not (damage := find_damage(export)):
        return
    if _has_whole_weights(run, step):
        _redo_if_damaged(export)
    elif export.exists() or run.trained(step).exists() or scored:
        saved = run.saved_steps()[::-1]
        if all(find_damage(run.checkpoint(each) / MANIFEST) for each in saved) or saved[0] > step:
            raise UserError(
                f"The weights of step {step} are lost: {describe(damage)}, and no checkpoint leads to them. "
                f"The scores stay. Restore the files, or move {run.path} away to train again."
            )
        warn(
            f"Neither the checkpoint nor the model of step {step} is whole, so training goes back to an earlier step."
        )
        roll_back(run, step)


def _repair_adapter(run: RunFolder, step: int) -> None:
    """Have the step exported again. The merged model's shards stay, and only its manifest is written anew."""
    if not (damage := find_damage(manifest := run.exported_adapter(step) / MANIFEST)):
        return
    if _has_whole_weights(run, step):
        _redo_if_damaged(manifest)
        (run.export(step) / MANIFEST).unlink()
    else:
        warn(f"The adapter of step {step} is lost: {describe(damage)}, and no checkpoint has that step.")


def roll_back(run: RunFolder, step: int) -> None:
    """Undo what rests on a step that will be trained again, which on GPUs gives other weights."""
    run.trained(step).unlink(missing_ok=True)
    for folder in (run.export(step), run.exported_adapter(step), *run.path.glob(f"eval/*/step{step}")):
        set_aside(folder)


def _repair_metrics(run: RunFolder, step: int, hf: Path) -> None:
    """Restore a finished training's metrics. An unfinished one takes them from its checkpoint."""
    if not (run.trained(step).exists() or (run.export(step) / MANIFEST).exists()):
        return
    damage = find_damage(run.trained(step))
    if fault := metrics_fault(run, step):
        newest = [RunFolder(run.checkpoint(saved)) for saved in run.saved_steps()[-1:] if saved >= step]
        whole = [each.metrics for each in newest if each.metrics not in find_damage(each.path / MANIFEST)]
        own = metrics_copy(run, step)
        if own.exists() and not {own, run.trained(step)} & damage.keys():
            whole.insert(len(whole) if max(run.saved_steps(), default=0) > step else 0, own)
        if not whole:
            raise UserError(f"The metrics are lost: {fault}, and no copy is whole. Restore that file.")
        warn(f"{fault}, and is restored from {whole[0]}.")
        set_aside(run.metrics)
        write_atomically(run.metrics, whole[0].read_bytes())
    if {metrics_copy(run, step), run.trained(step)} & damage.keys():
        mark_trained(run, step, hf)
    elif damage:
        warn(
            f"{describe(damage)}. Training's samples cannot be drawn again, and the scores do not need them."
        )
