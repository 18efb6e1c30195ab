"""A model's sizes: from its folder when that is here, or else from the copy in the recipe."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.models import CONFIG, Architecture, is_known, read_config
from milepost.models.config import text_model
from milepost.models.keys import check_keys
from milepost.models.positions import POSITIONS, sliding_window, usable_context, with_rope
from milepost.models.transformer import Transformer
from milepost.recipe import Training
from milepost.recipe.references import GENERATED_MODEL


def sizes_of(config: dict[str, Any]) -> dict[str, Any]:
    """Return what a recipe carries as `model.sizes`."""
    return Architecture.from_config(config).essentials(text_model(config))


def find_config(recipe: Training, folder: Path | None) -> dict[str, Any] | None:
    """Return the config that the recipe trains with, if it is known yet."""
    source, sizes, rope = Path(recipe.model.source), recipe.model.sizes, recipe.model.rope_scaling
    if folder is None and source.is_absolute():
        folder = source
    if folder is None and sizes is None and recipe.model.source == GENERATED_MODEL:
        raise UserError("A generated model needs model.sizes.")
    if (config := read_config(folder) if folder else sizes) is None:
        return None
    config = with_rope(text_model(config), rope)
    if not is_known(config):
        check_keys(config, str(folder / CONFIG) if folder else "model.sizes")
    if folder and sizes is not None:
        stated, real = _compared(sizes, "model.sizes"), _compared(config, str(folder / CONFIG))
        for key in ("context", *POSITIONS) if rope is not None else ():
            stated.pop(key, None)
        if wrong := [f"{k} is {v}, not {stated[k]}" for k, v in real.items() if stated.get(k, v) != v]:
            raise UserError(
                f"model.sizes does not describe {recipe.model.source}: {'; '.join(wrong)}. "
                f"Replace it with what `milepost sizes {folder}` prints, or remove it."
            )
    return config


def _compared(config: dict[str, Any], origin: str) -> dict[str, Any]:
    return dict(vars(Architecture.from_config(config, origin)))


def find_architecture(recipe: Training, config: dict[str, Any] | None) -> Architecture | None:
    """Return None if the sizes are not here yet."""
    if config is None:
        return None
    model = Architecture.from_config(config, f"{recipe.model.source}/{CONFIG}")
    return (
        replace(model, context=usable_context(config) or model.context)
        if isinstance(model, Transformer)
        else model
    )


def key_problems(recipe: Training, config: dict[str, Any]) -> Iterator[str]:
    try:
        check_keys(config, f"{recipe.model.source}'s config")
    except UserError as error:
        yield str(error)
        return
    if recipe.megatron.get("mtp_num_layers"):
        yield "Milepost neither loads nor trains multi-token prediction; remove megatron.mtp_num_layers."
    tp, cp, heads = recipe.parallel.tp, recipe.parallel.cp, config.get("num_key_value_heads", 0)
    if cp > 1 and recipe.cluster.device != "cpu" and sliding_window(config) and heads % (tp * cp):
        yield f"Under a sliding window TP × CP must divide the {heads} KV heads; set parallel.cp (1 works)."


def misspelt_sizes(recipe: Training, model: Architecture | None) -> Iterator[str]:
    """Point out a generated model's keys that look misspelt. It has no config.json to hold them against."""
    if model is None or recipe.model.source != GENERATED_MODEL or not (sizes := recipe.model.sizes):
        return
    known = text_model(model.completed(model.essentials(sizes)))
    for key in sizes:
        if key not in known and (close := get_close_matches(key, known, 1, cutoff=0.9)):
            yield f"model.sizes.{key} is no size that Milepost reads. Did you mean {close[0]}?"
