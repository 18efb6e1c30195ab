"""Whether a model's folder still holds what the step that made it recorded."""

from pathlib import Path

from milepost.errors import UserError
from milepost.store import MANIFEST, Manifest
from milepost.store.damage import describe, find_damage
from milepost.weights.description import description_files

TEMPLATE = "chat_template.jinja"


def added_files(folder: Path) -> list[str]:
    """Return the config and tokenizer files that somebody put into a finished folder."""
    try:
        listed = Manifest.read(folder / MANIFEST).outputs
    except UserError:
        return []
    return [name for name in description_files(folder) if name not in listed and (folder / name).exists()]


def require_as_made(folder: Path, *, own_template: bool = False) -> None:
    """Refuse a folder of a run's that has changed. With `own_template` the run reads no template from it."""
    if damage := find_damage(folder / MANIFEST):
        raise UserError(
            f"{describe(damage)} since {folder} was made. If it is a link to a model of yours, put that back. "
            "Then run the same command again."
        )
    for name in added_files(folder):
        if name != TEMPLATE:
            raise UserError(f"{folder / name} is no part of the model that the run names. Move it away.")
        if not own_template:
            raise UserError(
                f"{folder / name} was put there after this run was named. Move it away to go on with this run, "
                "or name it as prompt.template_file for a new one."
            )
