"""The keys of `config.json`. Each is honoured, cannot change the model's function, or is refused by its name."""

from typing import Any

from milepost.errors import UserError
from milepost.models import nemotron
from milepost.models.architecture import FAMILIES
from milepost.models.bridged import BRIDGED, check_bridged
from milepost.models.config import CONFIG, positive
from milepost.models.positions import POSITIONS, read_rope, sliding_window

INERT = {
    "model_type", "architectures", "auto_map", "transformers_version", "dtype", "torch_dtype", "use_cache",
    "bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id", "sep_token_id", "initializer_range",
    "pretraining_tp", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict",
    "chunk_size_feed_forward", "id2label", "label2id", "problem_type", "tokenizer_class", "num_logits_to_keep",
    "cache_implementation", "quantization_config", "is_llama_config", "transformers.js_config",
    "attention_dropout", "hidden_dropout", "router_aux_loss_coef",
}  # fmt: skip
"""The last three act only in training, where the recipe's `megatron` section decides. `Source` checks quantisation."""
# Bridge or an engine acts on each of these, whatever the family, and transformers may not. Each has its harmless value.
_ONLY = {
    "is_causal": True, "is_encoder_decoder": False, "add_cross_attention": False, "dual_chunk_attention_config": None,
    "rope_is_neox_style": True, "rope_interleaved": False, "use_mrope": False, "attention_chunk_size": None,
    "final_logit_softcapping": None, "attn_logit_softcapping": None, "logit_scale": 1, "clip_qkv": None,
}  # fmt: skip
_OF_OTHER_FAMILIES = {
    "partial_rotary_factor": 1, "use_qk_norm": False, "bias": False, "qkv_bias": False, "mlp_bias": False,
    "num_experts": 0, "num_local_experts": 0, "n_routed_experts": 0, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 1, "scoring_func": "softmax", "shared_expert_intermediate_size": 0,
    "hidden_act": "silu", "hidden_activation": "silu", "num_nextn_predict_layers": 0, "kv_lora_rank": None,
}  # fmt: skip


_OF_A_LLAMA = {
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "attention_bias", "vocab_size", "tie_word_embeddings", "rms_norm_eps",
}  # fmt: skip
_QWEN_MIXTURE = (
    "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob",
    "decoder_sparse_step", "mlp_only_layers",
)  # fmt: skip
_TRANSFORMERS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = BRIDGED | {
    "llama": ((), {"sliding_window": None}),  # vLLM would apply it, and transformers does not.
    # A Qwen always has these biases or norms, and some configs say so.
    "qwen2": (("qkv_bias",), {}),
    "qwen3": (("use_qk_norm",), {}),
    "qwen3_moe": ((*_QWEN_MIXTURE, "use_qk_norm"), {}),
}


def check_keys(config: dict[str, Any], origin: str = CONFIG) -> None:
    """Refuse a model that would be trained as another function than transformers computes.

    Converting, exporting and evaluating such a model are sound, so only `plan` and the trainer ask.
    """
    family = str(config.get("model_type"))
    try:
        if family not in FAMILIES | BRIDGED:
            raise UserError(
                f"model_type is {config.get('model_type')!r}. Milepost trains {', '.join(FAMILIES)} and, with "
                f"`model.load: bridge`, {', '.join(BRIDGED)}."
            )
        _refuse_unless(config, _ONLY)
        if family in _TRANSFORMERS:
            _check_transformer(config, *_TRANSFORMERS[family])
        for old, new in nemotron.OLDER_NAMES.items() if family == "nemotron_h" else ():
            if old in config and config[old] != config.get(new):
                raise UserError(f"{old} is {config[old]!r}, and Milepost reads only {new}. Rename it.")
        if family in BRIDGED:
            check_bridged(config)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def function_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a config that may decide what the model computes."""
    return {
        k: v
        for k, v in config.items()
        if k in ("model_type", "architectures") or not (k in INERT or k[:1] == "_")
    }


def unknown_keys(config: dict[str, Any]) -> list[str]:
    """Return the keys that neither Milepost nor the family's class in transformers is known to read."""
    if (family := str(config.get("model_type"))) in _TRANSFORMERS:
        own, fixed = _TRANSFORMERS[family]
        read = {*_OF_A_LLAMA, *own, *fixed, *_OF_OTHER_FAMILIES}
    else:
        read = nemotron.KNOWN_KEYS if family == "nemotron_h" else set(config)  # Hyena refuses any other key.
    known = {*INERT, *POSITIONS, *_ONLY, *read}
    return [key for key in config if key not in known and not key.startswith(("_", "unsloth"))]


def _check_transformer(config: dict[str, Any], own: tuple[str, ...], fixed: dict[str, Any]) -> None:
    if config.get("attention_bias") and config["model_type"] not in ("qwen2", "glm4_moe"):
        raise UserError(
            f"attention_bias is set, and Megatron-Bridge leaves out the biases of a {config['model_type']}."
        )
    harmless = {key: value for key, value in _OF_OTHER_FAMILIES.items() if key not in own}
    _refuse_unless(config | read_rope(config), harmless | fixed)
    sliding_window(config)
    if odd := set(map(str, config.get("layer_types") or ())) - {"full_attention", "sliding_attention"}:
        raise UserError(f"layer_types has {min(odd)}, which a {config.get('model_type')} has not.")
    if config.get("num_experts_per_tok") == 1 and config.get(
        "norm_topk_prob", config["model_type"] in BRIDGED
    ):
        raise UserError("num_experts_per_tok is 1, and Megatron does not normalise a lone expert's weight.")
    if "rms_norm_eps" in config:
        positive(config, "rms_norm_eps")


def _refuse_unless(config: dict[str, Any], harmless: dict[str, Any]) -> None:
    for key, value in harmless.items():
        if config.get(key) not in (None, value):
            raise UserError(
                f"{key} is {config[key]!r}, and Milepost builds a {config.get('model_type')} only with {value!r}."
            )
