"""A small model of the same family, for a rehearsal."""

from itertools import cycle, islice
from math import ceil
from typing import Any

from milepost.models.architecture import Architecture
from milepost.models.bridged import is_bridged
from milepost.models.hyena import Hyena
from milepost.models.nemotron import NemotronH
from milepost.models.positions import read_rope, sliding_window

_SHALLOW = {"vocab_size": 512, "max_position_embeddings": 512}
_NARROW = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
_NARROW_ATTENTION = _NARROW | {"num_key_value_heads": 2, "head_dim": 32}
_NARROW_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32}
WINDOW = 24


def shrink_sizes(sizes: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
    """The result has every kind of layer of the model, in the least multiple of `layers` that holds them.

    Its widths divide under TP, EP and CP of 2. GPU kernels exist only for usual widths, so without `narrow`
    the widths stay.
    """
    model = None if is_bridged(sizes) else Architecture.from_config(sizes, "model.sizes")
    if isinstance(model, NemotronH):
        return _nemotron(model, model.essentials(sizes) | _SHALLOW, layers, narrow)
    if isinstance(model, Hyena):
        return _hyena(model, model.essentials(sizes) | _SHALLOW, layers, narrow)
    sizes = sizes | _positions(sizes, layers) | {"vocab_size": 512, "num_hidden_layers": layers}
    if narrow:
        sizes |= (
            _NARROW | {"num_key_value_heads": 4} | _NARROW_LATENT
            if "kv_lora_rank" in sizes
            else _NARROW_ATTENTION
        )
    for key in sizes.keys() & {"num_experts", "num_local_experts", "n_routed_experts"}:
        sizes |= {key: 8, "num_experts_per_tok": 2} | ({"moe_intermediate_size": 256} if narrow else {})
    most = {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
    return sizes | {key: min(sizes[key], value) for key, value in most.items() if sizes.get(key)}


def _positions(sizes: dict[str, Any], layers: int) -> dict[str, Any]:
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


def _nemotron(model: NemotronH, sizes: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
    sizes |= {"hybrid_override_pattern": _every_kind(model.pattern, layers)}
    if model.experts:
        sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 2}
    if narrow:
        sizes |= _NARROW_ATTENTION
        sizes |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
    if narrow and model.experts:
        sizes |= {"moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256}
    return sizes


def _hyena(model: Hyena, sizes: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
    sizes |= {"pattern": _every_kind(model.pattern, layers)}
    if narrow:
        return sizes | _NARROW | {"short_groups": 16, "medium_groups": 16}
    if model.heads % 2:  # The 1b has 15.
        heads = model.heads + 1
        sizes |= {"num_attention_heads": heads, "hidden_size": heads * model.head_dim}
        sizes |= {"short_groups": 2 * heads, "medium_groups": 2 * heads}
    return sizes


def _every_kind(pattern: str, layers: int) -> str:
    kinds = dict.fromkeys(pattern)
    return "".join(islice(cycle(kinds), ceil(len(kinds) / layers) * layers))
