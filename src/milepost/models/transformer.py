"""Llama and the Qwen families: in each layer, attention and then a gated MLP or a mixture of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from milepost.errors import UserError
from milepost.models.architecture import Architecture, Reader
from milepost.models.config import size, switch
from milepost.models.positions import position_keys
from milepost.models.tensors import Parameter, Role, TensorSpec

_KEYS = (
    "model_type", "architectures", "num_hidden_layers", "hidden_size", "intermediate_size",
    "num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias",
    "num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob",
    "vocab_size", "tie_word_embeddings", "max_position_embeddings",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Transformer(Architecture):
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False

    def activations(self, layer: int) -> int:
        return super().activations(layer) + self.qk_norm * (self.heads + self.kv_heads) * self.head_dim

    def essentials(self, config: dict[str, Any]) -> dict[str, Any]:
        return {key: config[key] for key in _KEYS if config.get(key) is not None} | position_keys(config)

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        usual = {
            "architectures": [f"{self.family.title().replace('_', '')}ForCausalLM"],
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "tie_word_embeddings": self.tied,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "initializer_range": 0.02,
        }
        return config | {key: value for key, value in usual.items() if config.get(key) is None}

    def megatron_parameters(self) -> Iterator[Parameter]:
        table = (self.vocab, self.hidden)
        embedding = {"model.embed_tokens.weight": TensorSpec(table, Role.EMBEDDING)}
        yield Parameter("embedding.word_embeddings.weight", embedding)
        for layer in range(self.layers):
            yield from self._layer(layer)
        norm = {"model.norm.weight": TensorSpec((self.hidden,), Role.NORM)}
        yield Parameter("decoder.final_layernorm.weight", norm)
        if not self.tied:
            yield Parameter("output_layer.weight", {"lm_head.weight": TensorSpec(table, Role.HEAD)})

    def _layer(self, layer: int) -> Iterator[Parameter]:
        def row(
            key: str, role: Role, shapes: dict[str, tuple[int, ...]], groups: int = 1, expert: int = -1
        ) -> Parameter:
            kind = "bias" if role is Role.BIAS else "weight"
            parts = {
                f"model.layers.{layer}.{module}.{kind}": TensorSpec(shape, role)
                for module, shape in shapes.items()
            }
            axes = 1 if expert < 0 else 2
            index, stack = (layer, expert)[:axes], (self.layers, self.experts)[:axes]
            return Parameter(f"decoder.layers.{key}", parts, index, stack, groups, layer=layer)

        def linear(
            key: str, role: Role, shapes: dict[str, tuple[int, ...]], bias: bool, groups: int = 1
        ) -> Iterator[Parameter]:
            yield row(f"{key}.weight", role, shapes, groups)
            if bias:
                yield row(f"{key}.bias", Role.BIAS, {name: shapes[name][:1] for name in shapes}, groups)

        def gate_and_up(mlp: str, width: int) -> dict[str, tuple[int, ...]]:
            return {f"{mlp}.gate_proj": (width, hidden), f"{mlp}.up_proj": (width, hidden)}

        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv: dict[str, tuple[int, ...]] = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
        }
        yield row("self_attention.linear_qkv.layer_norm_weight", Role.NORM, {"input_layernorm": (hidden,)})
        yield from linear("self_attention.linear_qkv", Role.ATTENTION, qkv, self.qkv_bias, self.kv_heads)
        if self.qk_norm:
            yield row("self_attention.q_layernorm.weight", Role.NORM, {"self_attn.q_norm": (self.head_dim,)})
            yield row("self_attention.k_layernorm.weight", Role.NORM, {"self_attn.k_norm": (self.head_dim,)})
        yield from linear(
            "self_attention.linear_proj",
            Role.ATTENTION,
            {"self_attn.o_proj": (hidden, queries)},
            self.output_bias,
        )

        norm = "pre_mlp_layernorm.weight" if self.experts else "mlp.linear_fc1.layer_norm_weight"
        yield row(norm, Role.NORM, {"post_attention_layernorm": (hidden,)})
        if not self.experts:
            yield from linear("mlp.linear_fc1", Role.MLP, gate_and_up("mlp", self.ffn), self.mlp_bias)
            yield from linear(
                "mlp.linear_fc2", Role.MLP, {"mlp.down_proj": (hidden, self.ffn)}, self.mlp_bias
            )
            return
        yield row("mlp.router.weight", Role.ROUTER, {"mlp.gate": (self.experts, hidden)})
        for expert in range(self.experts):
            fc1 = gate_and_up(f"mlp.experts.{expert}", self.expert_ffn)
            fc2: dict[str, tuple[int, ...]] = {f"mlp.experts.{expert}.down_proj": (hidden, self.expert_ffn)}
            yield row("mlp.experts.experts.linear_fc1.weight", Role.EXPERT, fc1, expert=expert)
            yield row("mlp.experts.experts.linear_fc2.weight", Role.EXPERT, fc2, expert=expert)

    def megatron_extra_states(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        # Transformer Engine gives one to every module that has a weight. A norm fused into a linear is none.
        for key, stack in {each.key: each.stack for each in self.megatron_parameters()}.items():
            if key.startswith("decoder.") and key.endswith(".weight") and ".router." not in key:
                yield key.removesuffix("weight") + "_extra_state", stack


def _sizes(
    config: dict[str, Any], kv_heads: int | None = None, head_dim: int | None = None
) -> dict[str, Any]:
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


def _llama(config: dict[str, Any]) -> Transformer:
    bias = switch(config, "attention_bias")
    sizes = _sizes(config, kv_heads=size(config, "num_attention_heads"))
    return Transformer(**sizes, qkv_bias=bias, output_bias=bias, mlp_bias=switch(config, "mlp_bias"))


def _qwen2(config: dict[str, Any]) -> Transformer:
    return Transformer(**_sizes(config), qkv_bias=True)


def _qwen3(config: dict[str, Any]) -> Transformer:
    bias = switch(config, "attention_bias")
    return Transformer(**_sizes(config, head_dim=128), qk_norm=True, qkv_bias=bias, output_bias=bias)


def _qwen3_moe(config: dict[str, Any]) -> Transformer:
    if config.get("mlp_only_layers") or size(config, "decoder_sparse_step", 1) != 1:
        raise UserError(
            "mlp_only_layers or decoder_sparse_step makes some layers dense, "
            "and Milepost needs experts in every layer of a qwen3_moe."
        )
    bias = switch(config, "attention_bias")
    return Transformer(
        **_sizes(config),
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        # transformers 5 writes the first name, and 4 the second.
        experts=size(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
        expert_ffn=size(config, "moe_intermediate_size"),
        top_k=size(config, "num_experts_per_tok"),
    )


FAMILIES: dict[str, Reader] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
}
