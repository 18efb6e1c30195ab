"""The record that training reached a step. It keeps a copy of the metrics, which outlives the checkpoints."""

from pathlib import Path

from milepost.errors import UserError
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, write_atomically
from milepost.store.damage import find_damage


def metrics_copy(run: RunFolder, step: int) -> Path:
    return run.trained(step).with_suffix(".metrics.jsonl")


def mark_trained(run: RunFolder, step: int, hf: Path) -> None:
    """Record that a step was reached, with the hashes of the starting model `hf`, which may be cleaned."""
    places = (run.checkpoint(step), run.snapshot(step), run.export(step))
    kept = next(folder / MANIFEST for folder in places if (folder / MANIFEST).exists())
    write_atomically(
        copy := metrics_copy(run, step), b"".join(run.metrics.read_bytes().splitlines(True)[:step])
    )
    rollouts = filter(Path.exists, map(run.rollout, range(1, step + 1)))
    Manifest(
        step="train",
        settings={"steps": step},
        inputs={"run": hash_file(run.record), "checkpoint": hash_file(kept)},
        outputs={copy.name: hash_file(copy)}
        | {f"../rollouts/{file.name}": hash_file(file) for file in rollouts},
        details={"model": Manifest.read(hf / MANIFEST).outputs} if (hf / MANIFEST).exists() else {},
    ).write(run.trained(step))


def metrics_fault(run: RunFolder, step: int) -> str | None:
    """Return what is wrong with the metrics of a run that has reached `step`."""
    try:
        steps = [row["step"] for row in run.read_metrics()]
    except UserError:
        return f"{run.metrics} cannot be read"
    if steps[:step] != list(range(1, step + 1)):
        return f"{run.metrics} lacks some steps"
    copy = metrics_copy(run, step)
    # A run that went on may have evaluated this step since.
    comparable = (
        len(steps) == step
        and copy.exists()
        and not {copy, run.trained(step)} & find_damage(run.trained(step)).keys()
    )
    return (
        f"{run.metrics} has changed" if comparable and run.metrics.read_bytes() != copy.read_bytes() else None
    )
