"""A network whose every layer has attention, and then a gated MLP or a mixture of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar

from milepost.errors import UserError
from milepost.models import parts
from milepost.models.architecture import Architecture
from milepost.models.config import positive, refuse_unless, size, switch
from milepost.models.keys import function_keys
from milepost.models.positions import position_keys, read_rope, sliding_window
from milepost.models.shrinking import NARROW_ATTENTION, short_positions
from milepost.models.tensors import Parameter, Role

_OF_A_LLAMA = (
    "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "attention_bias", "vocab_size", "tie_word_embeddings", "rms_norm_eps",
)  # fmt: skip
_ESSENTIAL = (
    "model_type", "architectures", "num_hidden_layers", "hidden_size", "intermediate_size",
    "num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias",
    "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob",
    "vocab_size", "tie_word_embeddings", "max_position_embeddings",
)  # fmt: skip
# Bridge or an engine may act on these in any family. Each has its harmless value.
_OF_OTHER_FAMILIES = {
    "partial_rotary_factor": 1, "use_qk_norm": False, "bias": False, "qkv_bias": False, "mlp_bias": False,
    "num_experts": 0, "num_local_experts": 0, "n_routed_experts": 0, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 1, "scoring_func": "softmax", "shared_expert_intermediate_size": 0,
    "hidden_act": "silu", "hidden_activation": "silu", "num_nextn_predict_layers": 0, "kv_lora_rank": None,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Transformer(Architecture):
    class_name: ClassVar[str | None] = None
    """What precedes `ForCausalLM` in transformers, if `model_type` does not spell it."""
    keys: ClassVar[tuple[str, ...]] = ()
    """The config's keys that it honours besides a Llama's."""
    fixed: ClassVar[Mapping[str, Any]] = {}
    """Those of which the trainer builds only one value."""
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    stacked: ClassVar[bool] = False
    """Whether a checkpoint holds all layers under one key."""

    prefix: str = "model."
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def check(cls, config: dict[str, Any]) -> None:
        family, rope = config["model_type"], read_rope(config)
        if config.get("attention_bias") and "attention_bias" not in cls.keys:
            raise UserError(
                f"attention_bias is set, and Megatron-Bridge leaves out the biases of a {family}."
            )
        harmless = {key: value for key, value in _OF_OTHER_FAMILIES.items() if key not in cls.keys}
        refuse_unless(config | rope, {**harmless, **cls.fixed})
        sliding_window(config)
        if odd := set(map(str, config.get("layer_types") or ())) - set(cls.layer_types):
            raise UserError(f"layer_types has {min(odd)}, which a {family} has not.")
        if config.get("num_experts_per_tok") == 1 and config.get(
            "norm_topk_prob", cls.fixed.get("norm_topk_prob")
        ):
            raise UserError(
                "num_experts_per_tok is 1, and Megatron does not normalise a lone expert's weight."
            )
        if (
            rope["rope_type"] == "yarn"
            and "partial_rotary_factor" in cls.keys
            and rope.get("partial_rotary_factor") != 1
        ):
            raise UserError("rope_scaling is YaRN, which Milepost has only where partial_rotary_factor is 1.")
        if "rms_norm_eps" in config:
            positive(config, "rms_norm_eps")

    @classmethod
    def known_keys(cls, config: dict[str, Any]) -> set[str]:
        return {*_OF_A_LLAMA, *_OF_OTHER_FAMILIES, *cls.keys, *cls.fixed}

    @cached_property
    def parameters(self) -> int:
        """The number that transformers counts, to which a router's bias is a buffer."""
        return sum(prod(spec.shape) for spec in self._tensors.values() if spec.role is not Role.ROUTER_BIAS)

    def is_mixture(self, layer: int) -> bool:
        return bool(self.experts) and layer >= self.dense_layers

    def tensor_splits(self) -> dict[str, int]:
        widths = super().tensor_splits() | ({"MLP columns": self.ffn} if self.dense_layers else {})
        return widths | ({"columns of the shared expert": self.shared_ffn} if self.shared_ffn else {})

    def activations(self, layer: int) -> int:
        routed = self.top_k * (3 * self.expert_ffn + 2 * self.hidden) + 3 * self.shared_ffn
        return (
            4 * self.hidden
            + self.mixer_activations(layer)
            + (routed if self.is_mixture(layer) else 3 * self.ffn)
        )

    def mixer_activations(self, layer: int) -> int:
        return (2 + self.qk_norm) * (self.heads + self.kv_heads) * self.head_dim

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        if not self.converted_by_bridge:
            return function_keys(config)
        return {key: config[key] for key in _ESSENTIAL if config.get(key) is not None} | position_keys(config)

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        usual = {
            "architectures": [f"{self.class_name or self.family.title().replace('_', '')}ForCausalLM"],
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "tie_word_embeddings": self.tied,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "initializer_range": 0.02,
        }
        return config | {key: value for key, value in usual.items() if config.get(key) is None}

    def shrunken(self, config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
        sizes = config | short_positions(config, layers) | {"vocab_size": 512, "num_hidden_layers": layers}
        for key in (
            sizes.keys() & {"num_experts", "num_local_experts", "n_routed_experts"} if self.experts else ()
        ):
            sizes |= {key: 8, "num_experts_per_tok": 2}
        widths = sizes.keys() & {"moe_intermediate_size", "shared_expert_intermediate_size"}
        return sizes | (
            NARROW_ATTENTION | {key: 256 for key in sorted(widths) if sizes[key]} if narrow else {}
        )

    def megatron_parameters(self) -> Iterator[Parameter]:
        table, prefix = (self.vocab, self.hidden), self.prefix
        yield parts.tensor(
            "embedding.word_embeddings.weight", f"{prefix}embed_tokens.weight", Role.EMBEDDING, *table
        )
        for layer in range(self.layers):
            name = f"{prefix}layers.{layer}."
            for each in (*self.mixer(layer), *self.feed_forward(layer)):
                yield each.in_stack(layer, self.layers, name) if self.stacked else each.in_layer(layer, name)
        yield self.norm("decoder.final_layernorm.weight", f"{prefix}norm")
        if not self.tied:
            yield parts.tensor("output_layer.weight", self.head, Role.HEAD, *table)

    def mixer(self, layer: int) -> Iterator[Parameter]:
        """Yield the first half of a layer."""
        yield self.norm("self_attention.linear_qkv.layer_norm_weight", "input_layernorm")
        yield from parts.attention(
            self, qk_norm=self.qk_norm, qkv_bias=self.qkv_bias, output_bias=self.output_bias
        )

    def feed_forward(self, layer: int) -> Iterator[Parameter]:
        if self.is_mixture(layer):
            yield self.norm("pre_mlp_layernorm.weight", "post_attention_layernorm")
            yield from self.mixture()
        else:
            yield self.norm("mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm")
            yield from parts.mlp("mlp", "mlp", self.hidden, self.ffn, bias=self.mlp_bias)

    def mixture(self) -> Iterator[Parameter]:
        return parts.mixture(self)

    def norm(self, key: str, module: str) -> Parameter:
        return parts.tensor(key, f"{module}.weight", Role.NORM, self.hidden)

    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        # Transformer Engine gives one to every module that has a weight. A norm fused into a linear is none.
        for key, stack in {each.key: each.stack for each in self.megatron_parameters()}.items():
            if key.startswith("decoder.") and key.endswith(".weight") and ".router." not in key:
                yield key.removesuffix("weight") + "_extra_state", stack


def read_sizes(
    config: dict[str, Any], kv_heads: int | None = None, head_dim: int | None = None
) -> dict[str, Any]:
    """Return the sizes that every transformer has. The arguments are the family's defaults."""
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    return {
        "family": config["model_type"],
        "layers": size(config, "num_hidden_layers"),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": size(config, "num_key_value_heads", kv_heads),
        "head_dim": size(config, "head_dim", head_dim or hidden // heads),
        "ffn": size(config, "intermediate_size"),
        "vocab": size(config, "vocab_size"),
        "context": size(config, "max_position_embeddings"),
        "tied": switch(config, "tie_word_embeddings"),
    }


def read_experts(config: dict[str, Any], key: str, width: str = "moe_intermediate_size") -> dict[str, Any]:
    """Return the sizes of a mixture, whose number of experts is under `key`."""
    return {
        "experts": size(config, key),
        "expert_ffn": size(config, width),
        "top_k": size(config, "num_experts_per_tok"),
    }
