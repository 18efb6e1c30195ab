"""A run's frozen recipe, read with none of the files that it names."""

from contextlib import suppress

from pydantic import ValidationError

from milepost.errors import UserError
from milepost.recipe.document import Document
from milepost.recipe.identity import eval_key, fingerprint
from milepost.recipe.pretraining import AnyRecipe, kind_of
from milepost.recipe.references import Reference, anchored, pinned_hash, references, with_pins
from milepost.recipe.schema import Posttraining
from milepost.store import MANIFEST, Manifest, RunFolder, manifest_path


def read_frozen(run: RunFolder) -> AnyRecipe:
    """Return the recipe with a hash for every local input, and with its copies' paths where the run is now."""
    if not run.recipe.is_file():
        raise UserError(f"{run.path} is not a run's folder: it has no recipe.yaml. Unpack a bundle first.")
    try:
        settings = Document.read(run.recipe).settings
        recipe = kind_of(settings).model_validate(settings)
    except ValidationError:
        raise UserError(f"{run.recipe} is not a run's frozen recipe, or is of a later Milepost.") from None
    pinned = {each: digest for each in references(recipe) if (digest := pinned_hash(recipe, each))}
    recipe = with_pins(recipe, pinned, {each: anchored(each, run.path.resolve()) for each in pinned})
    return _with_recorded_hashes(recipe, run)


def _with_recorded_hashes(recipe: AnyRecipe, run: RunFolder) -> AnyRecipe:
    """Give a recipe that was frozen without pins those in the run's manifests."""
    unpinned = [each for each in references(recipe) if each.is_local and not pinned_hash(recipe, each)]
    recorded = Manifest.read(run.record).inputs if unpinned and run.record.exists() else {}
    recipe = with_pins(
        recipe, {each: recorded[each.setting] for each in unpinned if each.setting in recorded}
    )
    for name in recipe.eval if isinstance(recipe, Posttraining) else ():
        if of_set := [each for each in unpinned if each.keys[:2] == ("eval", name)]:
            assert isinstance(recipe, Posttraining)
            recipe = _with_evaluated(recipe, run, name, of_set)
    return recipe


def _with_evaluated[R: Posttraining](recipe: R, run: RunFolder, name: str, unpinned: list[Reference]) -> R:
    """Pin an evaluation set to the files that it was last prepared from. Its folder's name proves a guess."""
    now: dict[Reference, str] = {}
    for reference in unpinned:
        with suppress(UserError, OSError):
            now[reference] = fingerprint(recipe, reference)
    current = with_pins(recipe, now)
    if len(now) == len(unpinned) and run.eval_problems(eval_key(current, name)).exists():
        return current
    for folder in sorted(run.path.glob(f"eval/{name}-*"), key=lambda folder: -folder.stat().st_mtime_ns):
        files = {
            "source": [manifest_path(run.eval_problems(folder.name))],
            "reward": folder.glob(f"*/{MANIFEST}"),
        }
        then = {
            each: Manifest.read(file).inputs[each.keys[-1]]
            for each in unpinned
            for file in files[each.keys[-1]]
            if file.exists()
        }
        for guess in (now | then, then | now):
            if (
                len(guess) == len(unpinned)
                and eval_key(pinned := with_pins(recipe, guess), name) == folder.name
            ):
                return pinned
    return current
