"""The families that Milepost has no table of, and trains as Megatron-Bridge builds them.

Bridge builds more. A family is listed once the tests have held it to transformers.
"""

import re
from typing import Any

from milepost.errors import UserError
from milepost.models.positions import read_rope

_MIXTURE = (
    "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size", "first_k_dense_replace",
    "n_group", "topk_group", "routed_scaling_factor", "num_nextn_predict_layers", "ep_size", "seq_aux",
    "aux_loss_alpha",
)  # fmt: skip
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim")
_FIXED = {
    "norm_topk_prob": True, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1,
    "sliding_window": None, "tie_word_embeddings": False,
}  # fmt: skip

BRIDGED: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "mistral": ((), {}),
    "glm4_moe": ((*_MIXTURE, "use_qk_norm", "partial_rotary_factor"), _FIXED | {"n_shared_experts": 1}),
    # transformers gives the norms inside latent attention this epsilon, whatever the config says.
    "deepseek_v3": (
        (*_MIXTURE, *_LATENT),
        _FIXED | {"rope_interleave": True, "rms_norm_eps": 1e-6},
    ),
}
"""By `model_type`: the keys that it honours besides a Llama's, and those for which Bridge builds only one value."""


def is_bridged(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in BRIDGED


def check_bridged(config: dict[str, Any]) -> None:
    """Refuse the values that Bridge and transformers take differently."""
    if config["model_type"] == "deepseek_v3" and config.get("q_lora_rank", 1) is None:
        raise UserError(
            "q_lora_rank is null, and Milepost builds a deepseek_v3 only with compressed queries."
        )
    rope = read_rope(config)
    if rope["rope_type"] != "yarn":
        return
    if config["model_type"] == "glm4_moe" and rope.get("partial_rotary_factor", 0.5) != 1:
        raise UserError("rope_scaling is YaRN, which Milepost has only where partial_rotary_factor is 1.")
    cancels = "mscale" in rope and rope["mscale"] == rope.get("mscale_all_dim")
    if config["model_type"] == "deepseek_v3" and ("attention_factor" in rope or not cancels):
        raise UserError("rope_scaling must have mscale equal to mscale_all_dim, and no attention_factor.")


def is_untrained(name: str, config: dict[str, Any]) -> bool:
    """Whether a tensor belongs to multi-token prediction, which is stored as layers after the last."""
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    return bool(layer and is_bridged(config) and int(layer[1]) >= config["num_hidden_layers"])
