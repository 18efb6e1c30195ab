"""Making a run's folder, with its own copies of what is small, and refusing to put another run into it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.recipe import Training, dump_recipe, run_id, run_record
from milepost.recipe.frozen import read_frozen
from milepost.recipe.functions import copy_function
from milepost.recipe.identity import pin_contents, require_pinned
from milepost.recipe.references import Reference, pinned_hash, references, with_pins
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, hash_json, write_atomically
from milepost.store.damage import find_damage, set_aside


def freeze[R: Training](recipe: R, run: RunFolder) -> R:
    """Return the recipe as the run's steps read it: pinned to its inputs' contents, and naming the copies.

    Its revisions must be pinned. Settings outside the run's ID, such as its layout, replace the earlier ones.
    """
    recipe, home = pin_contents(recipe), run.path.resolve()
    _claim(recipe, run)
    hashes = {each: digest for each in references(recipe) if (digest := pinned_hash(recipe, each))}
    copies = {each: _copy(recipe, each, digest, RunFolder(home)) for each, digest in hashes.items()}
    relative = {each: copy.removeprefix(f"{home}/") for each, copy in copies.items()}
    text = dump_recipe(with_pins(recipe, hashes, relative)).encode()
    if not run.recipe.exists() or run.recipe.read_bytes() != text:
        write_atomically(run.recipe, text)
    return with_pins(recipe, hashes, copies)


def check_unchanged(recipe: Training, run: RunFolder) -> None:
    """Refuse a frozen recipe that was edited, or whose installed functions were replaced."""
    if changes := list(_changes(Manifest.read(run.record), run_record(recipe))):
        raise UserError(f"Since {run.path} began, {'; '.join(changes)}. Put it back, or start a new run.")
    for reference in references(recipe):
        if reference.kind in ("function", "template"):
            require_pinned(recipe, reference)


def _claim(recipe: Training, run: RunFolder) -> None:
    record = run_record(recipe)
    if not find_damage(run.record):
        if changes := list(_changes(Manifest.read(run.record), record)):
            raise UserError(
                f"{run.path} holds another run: {'; '.join(changes)}. Give this one a folder of its own."
            )
        return
    has_work = any(path.exists() for path in (run.checkpoints, run.problems, run.path / "models"))
    if has_work and run_id(recipe) not in _known_ids(run):
        raise UserError(
            f"{run.record} is lost, and nothing else shows that {run.path} holds this recipe's run. "
            "Restore it, or give this run a folder of its own."
        )
    record.write(run.record)


def _known_ids(run: RunFolder) -> Iterator[str]:
    yield run.path.resolve().name
    with suppress(UserError, OSError):
        set_aside(run.record)
        yield run_id(read_frozen(run))


def _copy(recipe: Training, reference: Reference, digest: str, run: RunFolder) -> str:
    if reference.kind == "function":
        # The ID fixes the others, but a run may be evaluated with several rewards in turn.
        name = reference.setting + f"-{digest[:8]}" * (reference.keys[0] == "eval")
        return copy_function(reference.value, run.code / name, digest)
    if reference.is_checkpoint and not run.origin(reference.setting).exists():
        with suppress(UserError):  # The step that loads it says what is wrong.
            if hash_json((made := Manifest.read(Path(reference.value) / MANIFEST)).outputs) == digest:
                made.write(run.origin(reference.setting))
    if reference.kind != "template":
        return reference.value
    if not (run.template.is_file() and hash_file(run.template) == digest):
        content = Path(reference.value).read_bytes()
        require_pinned(recipe, reference)
        set_aside(run.template)
        write_atomically(run.template, content)
    return str(run.template)


def _changes(then: Manifest, now: Manifest) -> Iterator[str]:
    old, new = _flat(then), _flat(now)
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            yield f"{name} was {old.get(name, 'the default')} and is {new.get(name, 'the default')}"


def _flat(record: Manifest) -> dict[str, Any]:
    flat = {f"the content of {name}": value[:12] for name, value in record.inputs.items()}
    for name, value in record.settings.items():
        flat |= {f"{name}.{key}": v for key, v in value.items()} if isinstance(value, dict) else {name: value}
    return flat
