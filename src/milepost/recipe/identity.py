"""What determines a result, and the IDs that follow from it."""

from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from milepost.errors import UserError, changed_since_named
from milepost.recipe.blends import hash_corpus
from milepost.recipe.functions import hash_function
from milepost.recipe.references import Reference, pinned_hash, references, setting, with_pins
from milepost.recipe.schema import Posttraining, Training
from milepost.recipe.section import Operational
from milepost.store import MANIFEST, Manifest, hash_json
from milepost.store.contents import hash_contents

ID_LENGTH = 12


def run_record(recipe: Training) -> Manifest:
    """Return the settings and input hashes that determine the result of a pinned recipe.

    Only settings that differ from their defaults count, so a release that adds one keeps every ID.
    """
    settings, inputs = _differences(recipe), {}
    train = settings.setdefault("train", {})
    train.pop("steps", None)
    # Megatron's order of a corpus depends on how much of it is drawn.
    if recipe.train.schedule == "constant" and isinstance(recipe, Posttraining):
        train.pop("epochs", None)
    elif not recipe.train.epochs:
        train["steps"] = recipe.train.steps
    for reference in references(recipe):
        if reference.keys[0] != "eval" and not (reference.on_hub or reference.result_of):
            # Contents count and paths do not, so a copy of the tree has the same runs.
            del reduce(getitem, reference.keys[:-1], settings)[reference.keys[-1]]
            inputs[reference.setting] = fingerprint(recipe, reference)
    return Manifest(
        step="run", settings={key: value for key, value in settings.items() if value}, inputs=inputs
    )


def result_settings(recipe: Training) -> dict[str, Any]:
    """Return the settings that can change what is learnt and are not the defaults. No file is read."""
    return {key: value for key, value in _differences(recipe).items() if value != {}}


def run_id(recipe: Training) -> str:
    record = run_record(recipe)
    return hash_json([record.settings, record.inputs])[:ID_LENGTH]


def eval_key(recipe: Posttraining, name: str) -> str:
    """Return the folder name of an evaluation set within a run. Another protocol or other problems change it."""
    protocol = _differences(recipe.eval[name])
    for reference in references(recipe):
        if reference.keys[:2] == ("eval", name):
            reduce(getitem, reference.keys[2:-1], protocol)[reference.keys[-1]] = fingerprint(
                recipe, reference
            )
    return f"{name}-{hash_json(protocol)[:8]}"


def fingerprint(recipe: Training, reference: Reference) -> str:
    """Return the hash of what a setting points at: when the recipe was pinned, or else now."""
    return pinned_hash(recipe, reference) or _hash_now(recipe, reference)


def pin_contents[R: Training](recipe: R) -> R:
    """Hash every local input once. All names and keys then follow from the recipe, whatever is edited."""
    return with_pins(
        recipe, {each: fingerprint(recipe, each) for each in references(recipe) if each.is_local}
    )


def require_pinned(recipe: Training, reference: Reference) -> None:
    """Refuse an input that no longer holds what it did when the recipe was pinned."""
    if (expected := pinned_hash(recipe, reference)) is None:
        return
    try:
        fault = None if _hash_now(recipe, reference) == expected else "has changed"
    except (UserError, FileNotFoundError):
        fault = "has gone or changed"
    if fault:
        raise UserError(f"{reference.setting}: {changed_since_named(reference.value, fault)}")


def _hash_now(recipe: Training, reference: Reference) -> str:
    if reference.kind == "function":
        return hash_function(reference.value)
    if reference.is_generated:
        return hash_json(setting(recipe, (reference.keys[0], "sizes")))
    if reference.kind == "corpus":
        return hash_corpus(Path(reference.value))
    if reference.kind == "tokenizer":
        return hash_tokenizer_files(Path(reference.value))
    if reference.is_checkpoint:
        return hash_json(Manifest.read(Path(reference.value) / MANIFEST).outputs)
    if reference.on_hub or reference.result_of:
        return hash_json([reference.value, setting(recipe, reference.revision_keys)])
    return hash_contents(Path(reference.value))


def hash_tokenizer_files(path: Path) -> str:
    """Hash a tokenizer, with the files beside it that name its end token and its chat template."""
    folder = path if path.is_dir() else path.parent
    own = sorted(folder.glob("tokenizer*")) if path.is_dir() else [path]
    beside = [folder / name for name in ("tokenizer_config.json", "chat_template.jinja")]
    used = [file for file in beside if file.is_file() and path.suffix != ".model"]
    return hash_json([*map(hash_contents, own), {file.name: hash_contents(file) for file in used}])


def _differences(section: BaseModel) -> dict[str, Any]:
    values, found = section.model_dump(mode="json"), {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if Operational in field.metadata or value == field.default:
            continue
        if isinstance(value, dict) and value and all(isinstance(each, BaseModel) for each in value.values()):
            found[name] = {key: _differences(each) for key, each in value.items()}
        else:
            found[name] = _differences(value) if isinstance(value, BaseModel) else values[name]
    return found
