"""StripedHyena 2 (Evo 2): in each layer a gated convolution or attention, and then a gated MLP.

A convolution's filter is short (S), medium with a decay (D) or long and implicit (H). The family has no
Hugging Face format, so a folder holds the tensors of Arc's vortex.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from math import log2
from typing import Any, ClassVar, Self

from milepost.errors import UserError
from milepost.models.architecture import Architecture
from milepost.models.config import layer_pattern, positive, size, switch
from milepost.models.shrinking import NARROW, SHALLOW, every_kind
from milepost.models.tensors import Parameter, Role, TensorSpec

PROJECTION_TAPS, SHORT_TAPS, MEDIUM_TAPS, MODES = 3, 7, 128, 16

_7B: dict[str, Any] = {
    "pattern": "SDH*" + 4 * "SDHSDH*",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "short_groups": 256,
    "medium_groups": 256,
    "vocab_size": 512,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "rope_factor": 1,
    "gelu_in_every_layer": False,
    "attention_output_bias": True,
}


def _widths(hidden: int, ffn: int, heads: int, groups: int) -> dict[str, int]:
    widths = {"hidden_size": hidden, "intermediate_size": ffn, "num_attention_heads": heads}
    return widths | {"short_groups": groups, "medium_groups": groups}


_40B = _7B | _widths(8192, 21888, 64, 512) | {"pattern": _7B["pattern"] + "SDH*" + 2 * "SDHSDH*"}
_NVIDIA = {"gelu_in_every_layer": True, "attention_output_bias": False}
_LONG = {"max_position_embeddings": 1 << 20, "rope_factor": 128}
SIZES: dict[str, dict[str, Any]] = {
    "tiny": _7B | _widths(128, 352, 4, 16) | {"pattern": "SDH*"},
    "test": _7B | {"pattern": "SDH*"},
    "1b": _7B | _widths(1920, 5120, 15, 128) | {"pattern": "SDH*" + 3 * "SDHSDH*"},
    "7b": _7B,
    "nv-7b": _7B | _NVIDIA,
    "7b_arc_longcontext": _7B | _LONG | {"intermediate_size": 11264},
    "40b": _40B | {"rope_theta": 1_000_000},
    "nv-40b": _40B | _NVIDIA,
    "40b_arc_longcontext": _40B | _LONG | {"rope_theta": 1_000_000, "intermediate_size": 22528},
}
_OTHER_KEYS = (
    "model_type", "size", "vortex", "dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Hyena(Architecture):
    recurrent = True
    served = quantizable = stretchable = False
    adaptable = ()
    exact = None
    head: ClassVar[str] = "unembed.weight"

    pattern: str
    short_groups: int
    medium_groups: int
    """The channels of a group share a filter. Each channel has a long filter of its own."""
    epsilon: float
    rotary_base: float
    rotary_factor: float
    """Positions are divided by it."""
    gelu_everywhere: bool
    """In Arc's models, the MLPs after the first have a gate with no activation."""
    output_bias: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = {"short_groups": self.short_groups, "medium_groups": self.medium_groups}
        for key, count in (parts | {"num_attention_heads": self.heads}).items():
            if self.hidden % count:
                raise UserError(f"hidden_size={self.hidden} does not split over {key}={count}.")
        if self.head_dim % 2:
            raise UserError(
                f"hidden_size / num_attention_heads is {self.head_dim}, and rotation needs pairs."
            )

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        return cls(**_read(config))

    @classmethod
    def check(cls, config: dict[str, Any]) -> None:
        """Leave it to `of`, which refuses any key that it does not honour."""

    @classmethod
    def known_keys(cls, config: dict[str, Any]) -> set[str]:
        return set(config)

    @property
    def attention_layers(self) -> int:
        return self.pattern.count("*")

    def groups(self, kind: str) -> int:
        return {"S": self.short_groups, "D": self.medium_groups, "H": self.hidden}[kind]

    def tensor_splits(self) -> dict[str, int]:
        return {"attention heads": self.heads, "MLP columns": self.ffn} | self.context_splits()

    def context_splits(self, ranks: int = 1) -> dict[str, int]:
        names = {"S": "short filters", "D": "medium filters", "H": "long filters"}
        return {name: self.groups(kind) for kind, name in names.items() if kind in self.pattern}

    def activations(self, layer: int) -> int:
        # A transform is in fp32, and for the long filter twice as long as the sequence.
        mixer = {"*": 4, "S": 9, "D": 13, "H": 19}[self.pattern[layer]]
        return (8 + mixer) * self.hidden + 4 * self.ffn

    def recurrence_flops(self, length: int) -> float:
        # The long filter is summed from its modes. Then three real transforms of n points take 2.5 n log n each.
        long = 2 * MODES + 3 * 2.5 * 2 * log2(2 * length)
        filters = {"S": 2 * SHORT_TAPS, "D": 2 * MEDIUM_TAPS, "H": long}
        return self.hidden * sum(2 * 3 * PROJECTION_TAPS + filters[k] for k in self.pattern if k != "*")

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        usual = SIZES[config["size"]]
        changed = {key: config[key] for key in usual if config.get(key) not in (None, usual[key])}
        return {"model_type": self.family, "size": config["size"]} | changed

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        return {"model_type": self.family} | resolved(config) | {"vortex": self.vortex_config()}

    def shrunken(self, config: dict[str, Any], layers: int, narrow: bool) -> dict[str, Any]:
        sizes = self.essentials(config) | SHALLOW | {"pattern": every_kind(self.pattern, layers)}
        if narrow:
            return sizes | NARROW | {"short_groups": 16, "medium_groups": 16}
        if self.heads % 2:  # The 1b has 15.
            heads = self.heads + 1
            sizes |= {"num_attention_heads": heads, "hidden_size": heads * self.head_dim}
            sizes |= {"short_groups": 2 * heads, "medium_groups": 2 * heads}
        return sizes

    def vortex_config(self) -> dict[str, Any]:
        """Return what vortex's `StripedHyena` is built from."""
        places = {"S": "hcs_layer_idxs", "D": "hcm_layer_idxs", "H": "hcl_layer_idxs", "*": "attn_layer_idxs"}
        return {
            **{key: [n for n, kind in enumerate(self.pattern) if kind == k] for k, key in places.items()},
            "num_layers": self.layers,
            "vocab_size": self.vocab,
            "max_seqlen": self.context,
            "hidden_size": self.hidden,
            "num_filters": self.hidden,
            "inner_mlp_size": self.ffn,
            "num_attention_heads": self.heads,
            "hcs_filter_groups": self.short_groups,
            "hcm_filter_groups": self.medium_groups,
            "hcl_filter_groups": self.hidden,
            "short_filter_length": PROJECTION_TAPS,
            "hcs_filter_length": SHORT_TAPS,
            "hcm_filter_length": MEDIUM_TAPS,
            "state_size": MODES,
            "eps": self.epsilon,
            "rotary_emb_base": self.rotary_base,
            "rotary_emb_scaling_factor": self.rotary_factor,
            "use_interpolated_rotary_pos_emb": self.rotary_factor != 1,
            "mlp_activation": "gelu",
            "evo2_style_activations": not self.gelu_everywhere,
            "mha_out_proj_bias": self.output_bias,
            "model_parallel_size": 1,
            **dict.fromkeys(("hyena_out_proj_bias", "tie_embeddings", "interleave", "column_split"), True),
            **dict.fromkeys(("qkv_proj_bias", "short_filter_bias", "column_split_hyena"), False),
            **dict.fromkeys(("use_flashfft", "use_flash_attn"), False),
        }

    def megatron_parameters(self) -> Iterator[Parameter]:
        table = {"embedding_layer.weight": TensorSpec((self.vocab, self.hidden), Role.EMBEDDING)}
        yield Parameter("embedding.word_embeddings.weight", table)
        for layer, kind in enumerate(self.pattern):
            for parameter in (*self._mixer(kind), *self._mlp()):
                yield parameter.in_layer(layer, f"blocks.{layer}.")
        yield Parameter(
            "decoder.final_layernorm.weight", {"norm.scale": TensorSpec((self.hidden,), Role.NORM)}
        )

    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for parameter in self.megatron_parameters():
            if ".linear_" in parameter.key and parameter.key.endswith(".weight"):
                yield parameter.key.removesuffix("weight") + "_extra_state", ()

    def _mixer(self, kind: str) -> Iterator[Parameter]:
        """Yield a mixer's tensors. In vortex's files the three projections take turns, by head or by channel."""

        def row(key: str, name: str, role: Role, *shape: int) -> Parameter:
            return Parameter(f"self_attention.{key}", {name: TensorSpec(shape, role)})

        hidden = self.hidden
        role, into, out = (
            (Role.ATTENTION, "inner_mha_cls.Wqkv", "inner_mha_cls.out_proj")
            if kind == "*"
            else (Role.MIXER, "projections", "out_filter_dense")
        )
        yield row("linear_qkv.layer_norm_weight", "pre_norm.scale", Role.NORM, hidden)
        yield row("linear_qkv.weight", f"{into}.weight", role, 3 * hidden, hidden)
        if kind != "*":
            yield row(
                "convolution", "filter.short_filter_weight", Role.FILTER, 3 * hidden, 1, PROJECTION_TAPS
            )
        if kind in "SD":
            taps = SHORT_TAPS if kind == "S" else MEDIUM_TAPS
            yield row("filter.taps", "filter.h", Role.FILTER, self.groups(kind), 1, taps)
        if kind == "H":
            yield row("filter.log_poles", "filter.log_poles", Role.FILTER, hidden, MODES, 1)
            yield row("filter.residues", "filter.residues", Role.FILTER, hidden, MODES)
        if kind in "DH":
            yield row("filter.skip", "filter.D", Role.FILTER, hidden)
        yield row("linear_proj.weight", f"{out}.weight", role, hidden, hidden)
        if kind != "*" or self.output_bias:
            yield row("linear_proj.bias", f"{out}.bias", Role.BIAS, hidden)

    def _mlp(self) -> Iterator[Parameter]:
        up, down = (
            TensorSpec((self.ffn, self.hidden), Role.MLP),
            TensorSpec((self.hidden, self.ffn), Role.MLP),
        )
        norm = {"post_norm.scale": TensorSpec((self.hidden,), Role.NORM)}
        yield Parameter("mlp.linear_fc1.layer_norm_weight", norm)
        yield Parameter("mlp.linear_fc1.weight", {"mlp.l1.weight": up, "mlp.l2.weight": up})
        yield Parameter("mlp.linear_fc2.weight", {"mlp.l3.weight": down})


def resolved(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with every field of its size that it does not state."""
    if str(config.get("size")) not in SIZES:
        raise UserError(f"size is {config.get('size')!r}, but should be one of {', '.join(SIZES)}.")
    for key in config:
        if key not in _7B and key not in _OTHER_KEYS:
            close = get_close_matches(str(key), _7B, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(_7B)}."
            raise UserError(f"A striped_hyena_2 has no {key}. {hint}")
    usual = SIZES[config["size"]]
    return config | {key: value for key, value in usual.items() if config.get(key) is None}


def _read(config: dict[str, Any]) -> dict[str, Any]:
    config = resolved(config)
    pattern = layer_pattern(config, "pattern", "SDH*")
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    return {
        "family": config["model_type"],
        "layers": len(pattern),
        "pattern": pattern,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": heads,
        "head_dim": hidden // heads,
        "ffn": size(config, "intermediate_size"),
        "vocab": size(config, "vocab_size"),
        "tied": True,
        "context": size(config, "max_position_embeddings"),
        "short_groups": size(config, "short_groups"),
        "medium_groups": size(config, "medium_groups"),
        "epsilon": positive(config, "rms_norm_eps"),
        "rotary_base": positive(config, "rope_theta"),
        "rotary_factor": positive(config, "rope_factor"),
        "gelu_everywhere": switch(config, "gelu_in_every_layer"),
        "output_bias": switch(config, "attention_output_bias"),
    }


FAMILIES = {"striped_hyena_2": Hyena}
