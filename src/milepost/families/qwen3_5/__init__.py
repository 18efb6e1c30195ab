"""Qwen3.5's text model, dense or a mixture. Most layers have a gated delta rule (D), and the rest attention (*)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from milepost.errors import UserError
from milepost.models import parts
from milepost.models.architecture import MAX_LAYERS
from milepost.models.config import size
from milepost.models.shrinking import every_kind
from milepost.models.tensors import Parameter, Role, TensorSpec
from milepost.models.transformer import Transformer, read_experts, read_sizes

_KINDS = {"linear_attention": "D", "full_attention": "*"}
_OF_IMAGES = (
    "vision_config",
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
)
_OUTER = ("model_type", "architectures", "quantization_config", *_OF_IMAGES)
_NARROW = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


@dataclass(frozen=True, kw_only=True)
class Qwen35(Transformer):
    bridge = "qwen.qwen35_bridge"
    class_name = "Qwen3_5"
    recurrent = has_untrained = True
    stretchable = sglang_on_cpu = False
    engines = ("local", "sglang")
    layer_types = tuple(_KINDS)
    keys: ClassVar[tuple[str, ...]] = (
        *_NARROW, *_OF_IMAGES, "linear_conv_kernel_dim", "full_attention_interval", "partial_rotary_factor",
        "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype",
    )  # fmt: skip
    fixed: ClassVar[Mapping[str, Any]] = {
        "attn_output_gate": True, "mlp_only_layers": [], "sliding_window": None, "norm_topk_prob": True,
    }  # fmt: skip

    pattern: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads % self.key_heads:
            raise UserError(
                f"{self.value_heads} value heads do not split over linear_num_key_heads={self.key_heads}."
            )

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        return cls(**_read(config))

    @classmethod
    def loaded_as(cls, model_type: str) -> str:
        return model_type.removesuffix("_text") + "_text"

    @property
    def attention_layers(self) -> int:
        return self.pattern.count("*")

    @property
    def recurrent_state(self) -> int:
        state = self.value_heads * self.key_dim * self.value_dim
        return self.pattern.count("D") * (state + sum(self._convolved.values()) * (self.taps - 1))

    @property
    def _convolved(self) -> dict[str, int]:
        keys = self.key_heads * self.key_dim
        return {"query": keys, "key": keys, "value": self.value_heads * self.value_dim}

    def is_untrained(self, name: str) -> bool:
        return name.startswith(("model.visual.", "mtp."))

    def aliases(self) -> dict[str, str]:
        """Return the names that tensors have beside a vision tower, which transformers keeps even without one."""
        inner = (name for name in self._tensors if self.prefix == "model." and name != self.head)
        return {name.replace("model.", "model.language_model.", 1): name for name in inner}

    def tensor_splits(self) -> dict[str, int]:
        return super().tensor_splits() | self.context_splits()

    def context_splits(self, ranks: int = 1) -> dict[str, int]:
        return {"key heads of the delta rule": self.key_heads}

    def mixer_activations(self, layer: int) -> int:
        if self.pattern[layer] == "*":
            return super().mixer_activations(layer) + 3 * self.heads * self.head_dim
        return 3 * sum(self._convolved.values()) + self.value_heads * (2 * self.key_dim + 9 * self.value_dim)

    def recurrence_flops(self, length: int) -> float:
        # The state is read with the key, written, and read with the query.
        state = self.value_heads * self.key_dim * self.value_dim
        return self.pattern.count("D") * (6 * state + 2 * self.taps * sum(self._convolved.values()))

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        follows = self.pattern == _pattern(config | {"layer_types": None})
        left_out = (*_OF_IMAGES, "layer_types") if follows else _OF_IMAGES
        return {key: value for key, value in super().essentials(config).items() if key not in left_out}

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        if self.family.endswith("_text"):
            return super().completed(config)
        text = {key: value for key, value in super().completed(config).items() if key not in _OUTER}
        return {key: value for key, value in config.items() if key in _OUTER} | {
            "architectures": [f"{self.class_name}ForConditionalGeneration"],
            "tie_word_embeddings": self.tied,
            "text_config": text | {"model_type": self.loaded_as(self.family)},
        }

    def shrunken(self, config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
        """Return the config of a small model, which has no vision tower."""
        pattern, names = every_kind(self.pattern, layers), {symbol: name for name, symbol in _KINDS.items()}
        sizes = super().shrunken({k: v for k, v in config.items() if k not in _OUTER}, len(pattern), narrow)
        text = {"model_type": self.loaded_as(self.family), "layer_types": [names[kind] for kind in pattern]}
        return sizes | text | (_NARROW if narrow else {})

    def mixer(self, layer: int) -> Iterator[Parameter]:
        if self.pattern[layer] == "*":
            yield self.norm("self_attention.linear_qkv.layer_norm_weight", "input_layernorm")
            yield from parts.attention(self, qk_norm=True, gated=True)
            return

        def whole(key: str, name: str, role: Role, *shape: int, fp8: bool = False) -> Parameter:
            return Parameter(f"self_attention.{key}", {f"linear_attn.{name}": TensorSpec(shape, role, fp8)})

        rows, heads, hidden = self._convolved, self.value_heads, self.hidden
        projection = TensorSpec((sum(rows.values()), hidden), Role.MIXER, fp8=True)
        taps = TensorSpec((sum(rows.values()), 1, self.taps), Role.FILTER)
        yield self.norm("self_attention.in_proj.layer_norm_weight", "input_layernorm")
        yield from parts.sections(
            "self_attention.in_proj.weight", "linear_attn.in_proj_qkv.weight", rows, projection
        )
        yield whole("in_proj.weight.z", "in_proj_z.weight", Role.MIXER, rows["value"], hidden, fp8=True)
        yield whole("in_proj.weight.beta", "in_proj_b.weight", Role.MIXER, heads, hidden)
        yield whole("in_proj.weight.alpha", "in_proj_a.weight", Role.MIXER, heads, hidden)
        yield from parts.sections("self_attention.conv1d.weight", "linear_attn.conv1d.weight", rows, taps)
        yield whole("dt_bias", "dt_bias", Role.FILTER, heads)
        yield whole("A_log", "A_log", Role.FILTER, heads)
        yield whole("gated_norm.weight", "norm.weight", Role.NORM, self.value_dim)
        yield whole("out_proj.weight", "out_proj.weight", Role.MIXER, hidden, rows["value"], fp8=True)


class Qwen35Moe(Qwen35):
    class_name = "Qwen3_5Moe"
    stacks_experts = True
    keys = (
        *Qwen35.keys,
        "num_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    )

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        experts, shared = read_experts(config, "num_experts"), size(config, "shared_expert_intermediate_size")
        return cls(**_read(config | {"intermediate_size": shared}), **experts, shared_ffn=shared)

    def mixture(self) -> Iterator[Parameter]:
        yield from parts.mixture(self, shared="shared_expert")
        yield parts.tensor(
            "mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight", Role.ROUTER, 1, self.hidden
        )


def _read(config: dict[str, Any]) -> dict[str, Any]:
    return read_sizes(config, head_dim=256) | {
        "prefix": "model." if config["model_type"].endswith("_text") else "model.language_model.",
        "qk_norm": True,
        "pattern": _pattern(config),
        "key_heads": size(config, "linear_num_key_heads"),
        "value_heads": size(config, "linear_num_value_heads"),
        "key_dim": size(config, "linear_key_head_dim"),
        "value_dim": size(config, "linear_value_head_dim"),
        "taps": size(config, "linear_conv_kernel_dim", 4),
    }


def _pattern(config: dict[str, Any]) -> str:
    layers, listed = size(config, "num_hidden_layers"), config.get("layer_types")
    if listed is None:
        every = size(config, "full_attention_interval", 4)
        return "".join("D" if (layer + 1) % every else "*" for layer in range(min(layers, MAX_LAYERS)))
    if not isinstance(listed, list) or len(listed) != layers or not set(map(str, listed)) <= _KINDS.keys():
        raise UserError(f"layer_types should list {' or '.join(_KINDS)} for each of the {layers} layers.")
    return "".join(_KINDS[kind] for kind in listed)


FAMILIES = {
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
}
