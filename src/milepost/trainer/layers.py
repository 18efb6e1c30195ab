"""The layers used without Transformer Engine.

Megatron's own local layers refuse sequence parallelism, context parallelism and packed sequences.
A norm and an attention of our own lift that.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from milepost.trainer.microbatch import MicroBatch


@dataclass
class PackedRow(PackedSeqParams):
    """Megatron hands this to every attention layer, also when it recomputes one."""

    batch: MicroBatch | None = None

    def __post_init__(self) -> None:
        # Without this number, Mamba's state would run on from one sequence into the next.
        self.total_tokens = self.batch.boundaries[-1] if self.batch else None
        super().__post_init__()


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        # Each rank sees part of the sequence, so Megatron must add up the ranks' gradients.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self.zero_centered = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        if not self.zero_centered:
            return super().forward(x)
        return rms_norm(x.float(), self.weight.shape, 1 + self.weight.float(), self.eps).to(x.dtype)


class LoneRMSNorm(RMSNorm):
    """Stands where Transformer Engine has a norm of its own, and not one fused into a linear layer.

    That one wants an `_extra_state` in a checkpoint.
    """

    def get_extra_state(self) -> None: ...

    def set_extra_state(self, state: Any) -> None: ...


class PieceAttention(torch.nn.Module):
    """Causal attention in which each piece of the row sees itself and the pieces that it names."""

    def __init__(
        self, config: Any, layer_number: int, softmax_scale: float | None, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__()
        self.scale = softmax_scale
        self.dropout = config.attention_dropout
        self.cp_group = pg_collection.cp
        slides = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.reach: int | None = config.window_size[0] if slides else None
        """How many earlier tokens a token sees."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
        """Attend over [row, heads, size], with fewer heads for keys and values, and return that shape."""
        batch: MicroBatch = options["packed_seq_params"].batch
        if self.cp_group.size() > 1:
            both = gather_from_sequence_parallel_region(torch.stack((key, value), 1), group=self.cp_group)
            key, value = both.unbind(1)
        sizes = [piece.length for piece in batch.pieces]
        keys, values = (states.transpose(0, 1)[None].split(sizes, 2) for states in (key, value))
        queries = query.transpose(0, 1)[None].split([block.length for block in batch.blocks], 2)
        outputs = []
        for block, block_query in zip(batch.blocks, queries, strict=True):
            block_key, block_value = (
                torch.cat([states[i] for i in block.seen], 2) for states in (keys, values)
            )
            mask = block.mask if self.reach is None else batch.within_window(block, self.reach)
            options = {
                "dropout_p": self.dropout if self.training else 0.0,
                "scale": self.scale,
                "enable_gqa": True,
            }
            output = self.attend(block_query, block_key, block_value, mask, **options)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
    ) -> Tensor:
        """Attend within one block. Without a `mask`, the queries belong to the last keys."""
        return scaled_dot_product_attention(
            query, key, value, _causal(query, key) if mask is None else mask, **options
        )


def _causal(query: Tensor, key: Tensor) -> Tensor:
    """Return the mask for queries that belong to the last keys. Only a GPU's kernels need no real one."""
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cuda or queries == keys:
        return causal_lower_right(queries, keys)
    return torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)


def local_layers(config: Any, vp_stage: int | None = None) -> Any:
    """Return the spec of one stage's layers."""
    first = get_transformer_layer_offset(config, vp_stage)
    every = config.moe_layer_freq
    mixtures = every if isinstance(every, list) else [n % every == 0 for n in range(config.num_layers)]
    specs = [
        local_layer(
            config.num_moe_experts if mixture else None, config.qk_layernorm, config.multi_latent_attention
        )
        for mixture in mixtures[first : first + get_num_layers_to_build(config, vp_stage)]
    ]
    return TransformerBlockSubmodules(specs, layer_norm=LoneRMSNorm)


def local_layer(experts: int | None = None, qk_norm: bool = False, latent: bool = False) -> Any:
    """Return the spec of a transformer's layer. Its checkpoint keys are those of Transformer Engine's."""
    spec = get_gpt_layer_local_spec(
        num_experts=experts, qk_layernorm=qk_norm, multi_latent_attention=latent, normalization="RMSNorm"
    )
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention.core_attention = PieceAttention
    if qk_norm:
        attention.q_layernorm = LoneRMSNorm
        setattr(attention, "kv_layernorm" if latent else "k_layernorm", LoneRMSNorm)
    if experts:
        # Transformer Engine fuses this norm into a dense MLP, but not into a mixture.
        layer.pre_mlp_layernorm = LoneRMSNorm
        layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return spec
