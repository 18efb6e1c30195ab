"""A small model of the same family, for a rehearsal."""

from itertools import cycle, islice
from math import ceil
from typing import Any

from milepost.models.architecture import Architecture
from milepost.models.positions import read_rope, sliding_window

SHALLOW = {"vocab_size": 512, "max_position_embeddings": 512}
NARROW = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
NARROW_ATTENTION = NARROW | {"num_key_value_heads": 2, "head_dim": 32}
WINDOW = 24


def shrink_sizes(sizes: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
    """Return a small model's config, with every kind of layer in the least multiple of `layers` that holds them.

    Its widths divide under TP, EP and CP of 2. GPU kernels exist only for usual widths, so without `narrow`
    the widths stay.
    """
    return Architecture.from_config(sizes, "model.sizes").shrunken(sizes, layers, narrow)


def short_positions(sizes: dict[str, Any], layers: int) -> dict[str, Any]:
    """Keep a model's rope scaling, and shorten its window so that a rehearsal's sequences outgrow it."""
    changes: dict[str, Any] = (
        {"max_position_embeddings": 512} if read_rope(sizes)["rope_type"] == "default" else {}
    )
    if window := sliding_window(sizes):
        kinds = ["sliding_attention" if slides else "full_attention" for slides in dict.fromkeys(window[1])]
        changes |= {"sliding_window": WINDOW, "layer_types": list(islice(cycle(kinds), layers))}
        if len(kinds) == 1:
            changes |= {"layer_types": None} | (
                {"max_window_layers": 0} if "max_window_layers" in sizes else {}
            )
    elif sizes.get("layer_types"):
        changes["layer_types"] = ["full_attention"] * layers
    return changes


def every_kind(pattern: str, layers: int) -> str:
    """Return the shortest pattern with all the kinds of layer in `pattern` whose length is a multiple of `layers`."""
    kinds = dict.fromkeys(pattern)
    return "".join(islice(cycle(kinds), ceil(len(kinds) / layers) * layers))
