"""A rehearsal of a recipe together with the recipes whose results it needs."""

from collections.abc import Sequence
from math import lcm
from pathlib import Path

from milepost.recipe import AnyRecipe, Posttraining, Pretraining, load_recipe
from milepost.recipe.references import RESULT_OF, TEMPLATES, model_reference, with_settings
from milepost.rehearsal.shrinking import Rehearsal, layers_for, shrink

REHEARSAL = ".rehearsal"
"""After a recipe's name."""
_LENGTHS = ("max_position_embeddings", "sliding_window")


def stages_of(name: str, recipe: AnyRecipe, folders: Sequence[Path]) -> dict[str, AnyRecipe]:
    """Return the recipe after those that it starts from, by their names."""
    if (earlier := model_reference(recipe).result_of) is None:
        return {name: recipe}
    return stages_of(earlier, load_recipe(earlier, (), folders), folders) | {name: recipe}


def shrink_stages(stages: dict[str, AnyRecipe], on_gpu: bool) -> dict[str, Rehearsal]:
    """Shrink each stage around one small model, which suits the layouts and lengths of them all."""
    first, depth = next(iter(stages.values())), lcm(*map(layers_for, stages.values()))
    shrunk = {}
    for name, recipe in stages.items():
        model = first.model.model_copy(update={"load": recipe.model.load})
        shrunk[name + REHEARSAL] = shrink(
            recipe.model_copy(update={"model": model}), on_gpu=on_gpu, depth=depth
        )
    every = [each.recipe.model.sizes or {} for each in shrunk.values()]
    sizes = every[0] | {key: max(each[key] for each in every) for key in _LENGTHS if every[0].get(key)}
    earlier = None
    for recipe, (name, rehearsal) in zip(stages.values(), shrunk.items(), strict=True):
        rehearsal.recipe = with_settings(rehearsal.recipe, {("model", "sizes"): sizes})
        if earlier:
            _continue(rehearsal, recipe, earlier, from_scratch=isinstance(first, Pretraining))
        earlier = name
    return shrunk


def _continue(rehearsal: Rehearsal, recipe: AnyRecipe, earlier: str, *, from_scratch: bool) -> None:
    changes: dict[tuple[str, ...], object] = {
        ("model", "source"): RESULT_OF + earlier,
        ("keep_optimizer",): recipe.keep_optimizer,
    }
    if isinstance(recipe, Pretraining) and not from_scratch:
        changes |= {("corpus", "tokenizer"): None, ("corpus", "dna"): False}
    if isinstance(recipe, Posttraining) and from_scratch:
        changes |= {("prompt", "template_file"): str(TEMPLATES / "plain.jinja"), ("tools",): {}}
        changes |= {("environment",): None}
        rehearsal.replaced.append("A tokenizer of bytes has no turn markers, so there are no tools.")
    if recipe.model.rope_scaling:
        rehearsal.replaced.append("model.rope_scaling stays that of the first stage.")
    rehearsal.recipe = with_settings(rehearsal.recipe, changes)
