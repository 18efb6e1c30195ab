"""The settings of `prepare` and `evaluate`: a recipe's, if any, with the command's options on top."""

from typing import Any

from pydantic import ValidationError

from milepost.data.sources import resolve_source
from milepost.errors import UserError
from milepost.grading.grader import resolve_reward
from milepost.recipe import EvalSet, Posttraining, Prompt, Recipe, Sft, load_recipe
from milepost.recipe.references import training_data
from milepost.recipe.sft import Chats


def apply_options(
    options: dict[str, Any], source: str | None, *, evaluation: bool
) -> tuple[Posttraining, EvalSet]:
    """Return the recipe and the protocol.

    An option counts under the name of its setting. `source` is the problems', if not the recipe's.
    """
    given = {key: value for key, value in options.items() if value is not None and key != "source"}
    if "reward" in given:
        given["reward"] = resolve_reward(given["reward"])
    settings, section = _base(given, evaluation)
    if source and (source := resolve_source(source)) != section.get("source"):
        section = {key: value for key, value in section.items() if key != "revision"} | {"source": source}
    section |= {key: given[key] for key in EvalSet.model_fields if key in given}
    settings["prompt"] |= {key: given[key] for key in Prompt.model_fields if key in given}
    settings["rollout"] |= {"engine": given["engine"]} if "engine" in given else {}
    settings |= {"seed": given["seed"]} if "seed" in given else {}
    if "chats" in settings and not evaluation:
        own = {key: section.get(key, "main") for key in Chats.model_fields.keys() & {*section, "revision"}}
        settings["chats"] |= own | (
            {"completion_column": given["label_column"]} if "label_column" in given else {}
        )
    try:
        return (Sft if "chats" in settings else Recipe).model_validate(settings), EvalSet.model_validate(
            section
        )
    except ValidationError as error:
        finding = error.errors()[0]
        option = str(finding["loc"][-1]).replace("_", "-")
        raise UserError(f"--{option} {finding['input']}: {finding['msg']}.") from None


def _base(given: dict[str, Any], evaluation: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a recipe's settings, and those of its training data or of the evaluation set that is named."""
    name = given.get("name")
    if "recipe" not in given:
        if name or given.get("overrides"):
            raise UserError("--eval and --set refer to a recipe. Give one with --recipe.")
        bare = Recipe.model_validate({"model": {"source": str(given.get("model"))}, "data": {"source": ""}})
        return bare.model_dump(), {} if evaluation else {"too_long": bare.data.too_long}
    recipe = load_recipe(given["recipe"], given.get("overrides", ()))
    if not isinstance(recipe, Posttraining):
        raise UserError(f"{given['recipe']} has a corpus, and no problems to prepare or to evaluate on.")
    if name is None:
        return recipe.model_dump(), {} if evaluation else training_data(recipe).model_dump()
    if name not in recipe.eval:
        raise UserError(
            f"The recipe has no evaluation set {name}. It has: {', '.join(recipe.eval) or 'none'}."
        )
    return recipe.model_dump(), recipe.eval[name].model_dump()
