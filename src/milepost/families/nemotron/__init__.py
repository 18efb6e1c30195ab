"""Nemotron-H: each layer is one of Mamba 2 (M), attention (*), an MLP (-) or a mixture of MLPs (E)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from milepost.errors import UserError
from milepost.models import parts
from milepost.models.architecture import Architecture
from milepost.models.config import layer_pattern, refuse_unless, size
from milepost.models.shrinking import NARROW_ATTENTION, SHALLOW, every_kind
from milepost.models.tensors import Parameter, Role, TensorSpec

CONVOLUTION = 4
_PATTERN = "hybrid_override_pattern"
_SYMBOLS = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
_KEYS = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "vocab_size", "max_position_embeddings",
)  # fmt: skip
_MIXTURE_KEYS = (
    "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size", "moe_shared_expert_intermediate_size",
    "routed_scaling_factor",
)  # fmt: skip
# Bridge builds these values whatever the config says, or builds another function than transformers does.
_FIXED: dict[str, Any] = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_bias": False,
    "mamba_proj_bias": False,
    "use_conv_bias": True,
    "conv_kernel": CONVOLUTION,
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "layer_norm_epsilon": 1e-5,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 0,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "moe_latent_size": None,
}
OLDER_NAMES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
"""transformers lets each of these override the newer name."""
# They choose a kernel or a precision, or say how training from scratch begins.
_INERT = (
    "chunk_size", "expand", "use_mamba_kernels", "time_step_min", "time_step_max", "time_step_floor", "time_step_rank",
    "rescale_prenorm_residual", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "mtp_layers_block_type",
    "mtp_hybrid_override_pattern", "partial_rotary_factor", "norm_eps", "rms_norm_eps", "residual_in_fp32",
)  # fmt: skip
KNOWN_KEYS = {
    _PATTERN,
    "layers_block_type",
    "num_hidden_layers",
    "time_step_limit",
    *_KEYS,
    *_MIXTURE_KEYS,
    *_FIXED,
    *_INERT,
    *OLDER_NAMES,
}


@dataclass(frozen=True, kw_only=True)
class NemotronH(Architecture):
    bridge = "nemotronh.nemotron_h_bridge"
    converted_by_bridge = recurrent = True
    stretchable = sglang_on_cpu = False
    unsplit: ClassVar[Mapping[str, str]] = {"vp": "Megatron-Bridge builds no virtual stages"}
    # Without kernels, transformers' Mamba clamps its step, and is exact only within one chunk.
    exact: ClassVar[Mapping[str, Any]] = {"chunk_size": 512, "time_step_min": 0.0}

    pattern: str
    mamba_heads: int
    mamba_head_dim: int
    mamba_groups: int
    """The heads of a group share their B and C, and their norm."""
    state: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mamba_heads % self.mamba_groups:
            raise UserError(f"{self.mamba_heads} Mamba heads do not split over n_groups={self.mamba_groups}.")
        if self.top_k == 1:
            raise UserError(
                "num_experts_per_tok is 1, and Megatron does not normalise a lone expert's weight."
            )

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        return cls(**_read(config))

    @classmethod
    def check(cls, config: dict[str, Any]) -> None:
        for old, new in OLDER_NAMES.items():
            if old in config and config[old] != config.get(new):
                raise UserError(f"{old} is {config[old]!r}, and Milepost reads only {new}. Rename it.")

    @classmethod
    def known_keys(cls, config: dict[str, Any]) -> set[str]:
        return KNOWN_KEYS

    @property
    def attention_layers(self) -> int:
        return self.pattern.count("*")

    @property
    def recurrent_state(self) -> int:
        convolved = self._inner + 2 * self.mamba_groups * self.state
        return self.pattern.count("M") * (self._inner * self.state + convolved * (CONVOLUTION - 1))

    @property
    def _inner(self) -> int:
        """The mixer's width. It is not `expand` × hidden, which the config also has."""
        return self.mamba_heads * self.mamba_head_dim

    def aliases(self) -> dict[str, str]:
        # What transformers 5 saves.
        return {"backbone.embedding.weight": "backbone.embeddings.weight"}

    def tensor_splits(self) -> dict[str, int]:
        widths = {
            "*": {"KV heads": self.kv_heads, "attention heads": self.heads},
            "M": {"Mamba heads": self.mamba_heads, "Mamba groups": self.mamba_groups},
            "-": {"MLP columns": self.ffn},
            "E": {"columns of the shared expert": self.shared_ffn},
        }
        # Megatron checks the attention heads even if no layer has any.
        return {name: n for kind in widths if kind in f"*{self.pattern}" for name, n in widths[kind].items()}

    def context_splits(self, ranks: int = 1) -> dict[str, int]:
        # A group may instead be copied to a whole number of ranks.
        groups = {"Mamba groups": self.mamba_groups} if ranks % self.mamba_groups else {}
        return {"Mamba heads": self.mamba_heads} | groups if "M" in self.pattern else {}

    def activations(self, layer: int) -> int:
        mixer = {
            "M": 4 * self._inner + 2 * self.mamba_groups * self.state,
            "*": 2 * (self.heads + self.kv_heads) * self.head_dim,
            "-": 3 * self.ffn,
            "E": self.top_k * 2 * (self.expert_ffn + self.hidden) + 2 * self.shared_ffn,
        }
        return 2 * self.hidden + mixer[self.pattern[layer]]

    def backward_scratch(self, layer: int) -> int:
        # Without Mamba's kernels the scan is computed again in fp32, with a matrix of decays for each chunk.
        return 42 * self._inner if self.pattern[layer] == "M" else self.activations(layer)

    def recurrence_flops(self, length: int) -> float:
        # Each value of the state is written and read, and each tap of the convolution applied.
        convolved = self._inner + 2 * self.mamba_groups * self.state
        return self.pattern.count("M") * (4 * self._inner * self.state + 2 * CONVOLUTION * convolved)

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        keys = (*_KEYS, *(_MIXTURE_KEYS if self.experts else ()))
        stated = {key: config[key] for key in keys if config.get(key) is not None}
        return {"model_type": self.family, _PATTERN: self.pattern} | stated

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        usual = {"architectures": ["NemotronHForCausalLM"], "num_hidden_layers": self.layers}
        return usual | {"head_dim": self.head_dim, "initializer_range": 0.02} | _FIXED | config

    def shrunken(self, config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
        sizes = self.essentials(config) | SHALLOW | {_PATTERN: every_kind(self.pattern, layers)}
        if self.experts:
            sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 2}
        if narrow:
            sizes |= NARROW_ATTENTION
            sizes |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
        if narrow and self.experts:
            sizes |= {"moe_intermediate_size": 256, "moe_shared_expert_intermediate_size": 256}
        return sizes

    def megatron_parameters(self) -> Iterator[Parameter]:
        table = (self.vocab, self.hidden)
        embedding = {"backbone.embeddings.weight": TensorSpec(table, Role.EMBEDDING)}
        yield Parameter("embedding.word_embeddings.weight", embedding)
        kinds = {"M": self._mamba, "*": self._attention, "-": self._mlp, "E": self._mixture}
        for layer, kind in enumerate(self.pattern):
            for parameter in kinds[kind]():
                yield parameter.in_layer(layer, f"backbone.layers.{layer}.")
        norm = {"backbone.norm_f.weight": TensorSpec((self.hidden,), Role.NORM)}
        yield Parameter("decoder.final_norm.weight", norm)
        yield Parameter("output_layer.weight", {"lm_head.weight": TensorSpec(table, Role.HEAD)})

    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        # The gated norm, the convolution and the router are not Transformer Engine's, and have none.
        for key, stack in {each.key: each.stack for each in self.megatron_parameters()}.items():
            module, _, name = key.removesuffix(".z").rpartition(".")
            plain = module.endswith((".mixer.norm", ".router"))
            if key.startswith("decoder.") and name == "weight" and not plain:
                yield f"{module}._extra_state", stack
        # Megatron's GPT model leaves this out, and its hybrid does not.
        yield "output_layer._extra_state", ()

    def _norm(self, key: str) -> Parameter:
        return Parameter(key, {"norm.weight": TensorSpec((self.hidden,), Role.NORM)})

    def _mamba(self) -> Iterator[Parameter]:
        def sections(
            name: str, rows: dict[str, int], rest: tuple[int, ...], role: Role
        ) -> Iterator[Parameter]:
            return parts.sections(name, name, rows, TensorSpec((sum(rows.values()), *rest), role))

        def same(name: str, shape: tuple[int, ...], role: Role) -> Parameter:
            return Parameter(name, {name: TensorSpec(shape, role)})

        inner, states = self._inner, self.mamba_groups * self.state
        convolved = {"x": inner, "B": states, "C": states}
        projected = {"z": inner, **convolved, "dt": self.mamba_heads}
        yield self._norm("mixer.in_proj.layer_norm_weight")
        yield from sections("mixer.in_proj.weight", projected, (self.hidden,), Role.MIXER)
        yield from sections("mixer.conv1d.weight", convolved, (1, CONVOLUTION), Role.FILTER)
        yield from sections("mixer.conv1d.bias", convolved, (), Role.FILTER)
        for name in ("dt_bias", "A_log", "D"):
            yield same(f"mixer.{name}", (self.mamba_heads,), Role.FILTER)
        yield same("mixer.norm.weight", (inner,), Role.NORM)
        yield same("mixer.out_proj.weight", (self.hidden, inner), Role.MIXER)

    def _attention(self) -> Iterator[Parameter]:
        yield self._norm("self_attention.linear_qkv.layer_norm_weight")
        yield from parts.attention(self, "mixer")

    def _mlp(self) -> Iterator[Parameter]:
        yield self._norm("mlp.linear_fc1.layer_norm_weight")
        yield from parts.mlp("mlp", "mixer", self.hidden, self.ffn, gated=False)

    def _mixture(self) -> Iterator[Parameter]:
        yield self._norm("pre_mlp_layernorm.weight")
        yield from parts.mixture(self, "mixer", router_bias=True, gated=False)


def _pattern(config: dict[str, Any]) -> str:
    """NVIDIA writes a string, and transformers 5 a list, which it prefers."""
    if (listed := config.get("layers_block_type")) is None:
        return layer_pattern(config, _PATTERN, "M*-E")
    if not isinstance(listed, list) or not listed or not all(str(kind) in _SYMBOLS for kind in listed):
        raise UserError(f"layers_block_type should be a list of {', '.join(_SYMBOLS)}.")
    return "".join(_SYMBOLS[kind] for kind in listed)


def _read(config: dict[str, Any]) -> dict[str, Any]:
    refuse_unless(config, _FIXED)
    match config.get("time_step_limit"):
        case None | [0, {"__float__": "Infinity"}]:
            pass
        case limit if limit != [0, float("inf")]:
            raise UserError(f"time_step_limit is {limit!r}, and Megatron's Mamba does not limit its step.")
    pattern = _pattern(config)
    if (layers := size(config, "num_hidden_layers", len(pattern))) != len(pattern):
        raise UserError(f"num_hidden_layers is {layers}, but the pattern {pattern} has {len(pattern)}.")
    mixture = {
        "experts": "n_routed_experts",
        "expert_ffn": "moe_intermediate_size",
        "top_k": "num_experts_per_tok",
        "shared_ffn": "moe_shared_expert_intermediate_size",
    }
    return {
        "family": config["model_type"],
        "layers": layers,
        "pattern": pattern,
        "hidden": size(config, "hidden_size"),
        "heads": size(config, "num_attention_heads"),
        "kv_heads": size(config, "num_key_value_heads"),
        "head_dim": size(config, "head_dim", 128),
        "ffn": size(config, "intermediate_size"),
        "vocab": size(config, "vocab_size"),
        "tied": False,
        "context": size(config, "max_position_embeddings"),
        "mamba_heads": size(config, "mamba_num_heads"),
        "mamba_head_dim": size(config, "mamba_head_dim"),
        "mamba_groups": size(config, "n_groups"),
        "state": size(config, "ssm_state_size"),
        **{field: size(config, key) for field, key in mixture.items() if "E" in pattern},
    }


FAMILIES = {"nemotron_h": NemotronH}
