"""StripedHyena 2 as Megatron's GPT model with layers that differ, which brings its pipelines along."""

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.jit import jit_fuser
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from milepost.families.hyena import Hyena
from milepost.families.hyena.mixer import HyenaMixer
from milepost.trainer import building
from milepost.trainer.bridge import GPTModelProvider
from milepost.trainer.layers import PieceAttention, RMSNorm, local_layer


class Builder(building.Builder):
    model: Hyena

    def provider(self) -> Any:
        return HyenaProvider.of(self.model)


@dataclass
class HyenaProvider(GPTModelProvider):
    hyena: Any = None

    @classmethod
    def of(cls, model: Hyena) -> Self:
        settings = {
            "hyena": model,
            "num_layers": model.layers,
            "hidden_size": model.hidden,
            "ffn_hidden_size": model.ffn,
            "num_attention_heads": model.heads,
            "vocab_size": model.vocab,
            "seq_length": model.context,
            "share_embeddings_and_output_weights": True,
            "position_embedding_type": "rope",
            "rotary_base": model.rotary_base,
            "seq_len_interpolation_factor": model.rotary_factor if model.rotary_factor != 1 else None,
            "normalization": "RMSNorm",
            "layernorm_epsilon": model.epsilon,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.gelu,
            "add_bias_linear": False,
            "hetereogenous_dist_checkpoint": True,  # Megatron's spelling.
        }
        return cls(**settings)

    def finalize(self) -> None:
        if self.bias_activation_fusion or self.use_te_activation_func:
            raise ValueError("the fused activations approximate GELU, and StripedHyena 2 needs it exact.")
        super().finalize()

    def provide(self, *args: Any, **options: Any) -> Any:
        self.transformer_layer_spec = _layers
        return super().provide(*args, **options)


class VortexNorm(RMSNorm):
    """Adds ε after the root, as vortex does. On the 7B's first embeddings, ε under the root is 0.5% off."""

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(x, self.weight, self.eps)


@jit_fuser  # type: ignore[untyped-decorator]
def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) * x.shape[-1] ** -0.5
    return (x / (rms + epsilon) * weight).to(x.dtype)


class _GatedMLP(MLP):
    config: Any

    def set_layer_number(self, number: int) -> None:
        """Take the layer's number from Megatron, which counts from 1."""
        if number > 1 and not self.config.hyena.gelu_everywhere:
            self.config = copy(self.config)
            self.config.activation_func = torch.nn.Identity()


def _layers(config: Any, vp_stage: int | None = None) -> Any:
    first = get_transformer_layer_offset(config, vp_stage)
    kinds = config.hyena.pattern[first : first + get_num_layers_to_build(config, vp_stage)]
    return TransformerBlockSubmodules([_layer(config, kind) for kind in kinds], layer_norm=VortexNorm)


def _layer(config: Any, kind: str) -> Any:
    """Return a layer's spec. The norms are always ours, so none is fused into a linear layer."""
    column, row, attention = ColumnParallelLinear, RowParallelLinear, PieceAttention
    if config.transformer_impl != "local":
        column, row = transformer_engine.TEColumnParallelLinear, transformer_engine.TERowParallelLinear
        attention = transformer_engine.TEDotProductAttention
    spec = local_layer()
    layer = spec.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = VortexNorm
    layer.mlp = partial(
        _GatedMLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=column, linear_fc2=row)
    )
    if kind == "*":
        parts = layer.self_attention.submodules
        parts.linear_qkv, parts.core_attention = column, attention
        # Megatron has one switch for the biases of all linear layers.
        parts.linear_proj = lambda *sizes, **options: row(
            *sizes, **options | {"bias": config.hyena.output_bias}
        )
    else:
        layer.self_attention = ModuleSpec(HyenaMixer, params={"kind": kind, "column": column, "row": row})
    return spec
