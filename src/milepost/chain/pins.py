"""Pinning a recipe: hub revisions at first use, so that a `main` that moves restarts nothing, and local files."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from milepost.chain.folders import Models
from milepost.errors import UserError
from milepost.recipe import Recipe, Training, load_recipe, run_id
from milepost.recipe.document import Keys
from milepost.recipe.identity import pin_contents
from milepost.recipe.references import model_reference, references, setting, with_settings
from milepost.store import Manifest
from milepost.weights.provenance import TEMPLATE, added_files

_COMMIT = re.compile(r"[0-9a-f]{40}")


def pin[R: Training](recipe: R, results: Path, *, ask_hub: bool = True, folders: Sequence[Path] = ()) -> R:
    """Return the recipe with a commit for each revision, and a hash for each local input.

    Without `ask_hub`, a revision with no pin stays as it is. The revision of another recipe's result, which is
    looked for in `folders`, is its run and step.
    """
    commits: dict[Keys, str] = {}
    if (name := model_reference(recipe).result_of) and recipe.model.revision == "main":
        earlier = pin(load_recipe(name, (), folders), results, ask_hub=ask_hub, folders=folders)
        earlier = with_added_template(earlier, results)
        if earlier.train.epochs:
            raise UserError(
                f"model.source: {name} counts epochs, so its last step is not known. Give it steps."
            )
        commits["model", "revision"] = f"{run_id(earlier)}/step{earlier.train.last_step}"
    for reference in references(recipe):
        if not reference.on_hub or _COMMIT.fullmatch(revision := setting(recipe, reference.revision_keys)):
            continue
        file = results / "pins" / f"{reference.kind}s" / reference.value / f"{quote(revision, safe='')}.json"
        if ask_hub and not file.exists():
            from milepost.store.hub import resolve_revision

            commit = resolve_revision(
                reference.value, revision, "model" if reference.kind == "model" else "dataset"
            )
            settings = {"source": reference.value, "revision": revision}
            Manifest(step="pin", settings=settings, details={"commit": commit}).write(file)
        if file.exists():
            commits[reference.revision_keys] = Manifest.read(file).details["commit"]
    return pin_contents(with_settings(recipe, commits))


def with_added_template[R: Training](recipe: R, results: Path) -> R:
    """Make a chat template that the user put beside the downloaded model the recipe's own, so that it counts."""
    if not isinstance(recipe, Recipe) or recipe.prompt.template_file:
        return recipe
    hf = Models.of(recipe, results).base.hf
    if TEMPLATE not in added_files(hf):
        return recipe
    return pin_contents(with_settings(recipe, {("prompt", "template_file"): str((hf / TEMPLATE).absolute())}))
