"""The `export` step of a run."""

from pathlib import Path
from typing import Any

from milepost.chain.repair import roll_back
from milepost.errors import MilepostError, UserError, changed_since_named
from milepost.recipe.frozen import read_frozen
from milepost.store import MANIFEST, Manifest, RunFolder, hash_json, link
from milepost.store.damage import describe, find_damage, set_aside
from milepost.weights.adapter import AdapterRecord
from milepost.weights.export import export
from milepost.weights.merging import export_adapter


def export_step(run: RunFolder, step: int) -> None:
    """Export a step's snapshot or checkpoint. The export of the recipe's last step is also `model`.

    A LoRA run also exports its adapter, and does so first: a finished model means that both are there.
    """
    recipe = read_frozen(run)
    if not (run.export(step) / MANIFEST).exists():
        places = [each for each in (run.snapshot(step), run.checkpoint(step)) if (each / MANIFEST).exists()]
        source = next(
            (each for each in places if not find_damage(each / MANIFEST)), (*places, run.checkpoint(step))[0]
        )
        try:
            export_checked(source, run.export(step), adapter=run.exported_adapter(step))
        except MilepostError:
            # Every chunk has a checksum, so all files are read again only to explain a failure.
            if not places or not (damage := find_damage(source / MANIFEST, thorough=True)):
                raise
            set_aside(source)
            roll_back(run, step)
            raise UserError(
                f"{describe(damage)}. The same command goes on from the checkpoint before it."
            ) from None
    if step == recipe.train.last_step:
        if recipe.lora:
            link(run.adapter, run.exported_adapter(step))
        link(run.model, run.export(step))


def export_checked(
    checkpoint: Path,
    folder: Path,
    expect: str | None = None,
    rope: dict[str, Any] | None = None,
    adapter: Path | None = None,
) -> None:
    """Export one of training's checkpoints, if it is as it was written. `expect` is its hash in a recipe.

    `adapter` is the folder for its adapter, if it has one.
    """
    if damage := find_damage(checkpoint / MANIFEST):
        raise UserError(f"{checkpoint} is not a whole checkpoint: {describe(damage)}.")
    if expect and hash_json(Manifest.read(checkpoint / MANIFEST).outputs) != expect:
        raise UserError(changed_since_named(checkpoint))
    if adapter and (record := AdapterRecord.read(checkpoint)):
        export_adapter(checkpoint, record, adapter)
    export(checkpoint, folder, rope=rope)
