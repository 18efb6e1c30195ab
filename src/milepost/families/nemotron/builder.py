"""Bridge's description of a Nemotron-H, made to build a model that the trainer can drive like any other."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from types import MethodType
from typing import Any, Self

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import MoETransformerLayer
from torch import Tensor

from milepost.families.nemotron import patches
from milepost.trainer import building
from milepost.trainer.bridge import HybridModelProvider
from milepost.trainer.layers import RMSNorm, local_layer


class Builder(building.Builder):
    def provider(self) -> Any:
        return NemotronProvider.of(self.bridge.to_megatron_provider(load_weights=False))


@dataclass
class NemotronProvider(HybridModelProvider):
    @classmethod
    def of(cls, provider: Any) -> Self:
        own = cls(**{field.name: getattr(provider, field.name) for field in fields(provider) if field.init})
        if "E" not in own.hybrid_layer_pattern:
            # transformers gives a dense model's config 8 experts, and Megatron would look for their routers.
            own.num_moe_experts = own.moe_ffn_hidden_size = own.moe_shared_expert_intermediate_size = None
            own.moe_router_enable_expert_bias = own.moe_shared_expert_overlap = False
        # The experts are one group, of which all may be chosen.
        own.moe_router_num_groups = own.moe_router_group_topk = None
        # As for every other family. Bridge insists on FlashAttention.
        own.attention_backend = AttnBackend.auto
        return own

    def provide(self, *args: Any, **options: Any) -> Any:
        if self.transformer_impl == "local":
            patches.without_transformer_engine()
            self.hybrid_stack_spec = _local_stack(self.num_moe_experts)
        if not (patches.HAVE_KERNELS and torch.cuda.is_available()):
            patches.without_kernels()
        model = super().provide(*args, **options)
        model.forward = MethodType(_forward, model)
        return model


def _forward(
    model: Any, input_ids: Tensor, position_ids: Tensor, output_processor: Callable[..., Any], **row: Any
) -> Any:
    """Hand the hidden states to `output_processor`. Megatron's hybrid model would make all the logits."""
    hidden = model.embedding(input_ids, position_ids) if model.pre_process else None
    hidden = model.decoder(hidden_states=hidden, **row)
    if not model.post_process:
        return hidden
    return output_processor(hidden_states=hidden, output_layer=model.output_layer, output_weight=None)


def _local_stack(experts: int | None) -> Any:
    """Return the local layers' spec, whose checkpoint keys are those of Transformer Engine's layers."""
    mixer = MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear)
    mamba = MambaLayerSubmodules(
        norm=RMSNorm,
        mixer=ModuleSpec(MambaMixer, submodules=mixer),
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    # The other kinds are each half of a transformer's layer.
    dense, mixture = local_layer(), local_layer(experts)
    no_mlp = {"pre_mlp_layernorm": IdentityOp, "mlp": IdentityOp, "mlp_bda": IdentityFuncOp}
    no_attention = {
        "input_layernorm": IdentityOp,
        "self_attention": IdentityOp,
        "self_attn_bda": IdentityFuncOp,
    }
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        attention_layer=replace(dense, submodules=replace(dense.submodules, **no_mlp)),
        mlp_layer=ModuleSpec(MLPLayer, submodules=replace(dense.submodules, **no_attention)),
        moe_layer=ModuleSpec(MoETransformerLayer, submodules=replace(mixture.submodules, **no_attention)),
    )
    return ModuleSpec(HybridStack, submodules=layers)
