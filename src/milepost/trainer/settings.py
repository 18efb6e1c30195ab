"""From a recipe to Megatron's three configs: the model's, the data-parallel wrapper's and the optimiser's."""

import dataclasses
import enum
import functools
import typing
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch.nn.functional import silu

from milepost.errors import UserError
from milepost.recipe import Training
from milepost.trainer.layers import local_layers

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Milepost's arithmetic rests on these, or a recipe key of its own sets them.
_OURS = {
    "tensor_model_parallel_size": "parallel.tp",
    "sequence_parallel": "parallel.sequence",
    "pipeline_model_parallel_size": "parallel.pp",
    "virtual_pipeline_model_parallel_size": "parallel.vp",
    "num_layers_in_first_pipeline_stage": "parallel.first_stage",
    "num_layers_in_last_pipeline_stage": "parallel.last_stage",
    "context_parallel_size": "parallel.cp",
    "expert_model_parallel_size": "parallel.ep",
    "expert_tensor_parallel_size": "parallel.etp",
    "lr": "train.lr",
    "min_lr": "train.min_lr",
    "weight_decay": "train.weight_decay",
    "clip_grad": "train.grad_clip",
    "adam_beta1": "train.betas",
    "adam_beta2": "train.betas",
    "adam_eps": "train.epsilon",
    "optimizer_cpu_offload": "train.offload_optimizer",
    "use_precision_aware_optimizer": "train.offload_optimizer",
    "moe_enable_routing_replay": "rollout.routing_replay",
    "ckpt_format": "train.checkpoint_format",
    **dict.fromkeys(("bf16", "fp16", "params_dtype", "pipeline_dtype"), "train.precision"),
    **dict.fromkeys(("num_layers", "hidden_size", "vocab_size", "rotary_base"), "the model's config.json"),
    **dict.fromkeys(
        ("calculate_per_token_loss", "use_distributed_optimizer", "variable_seq_lengths", "optimizer"), None
    ),
    "defer_embedding_wgrad_compute": None,
}


@dataclasses.dataclass(frozen=True)
class Configs:
    model: Any
    data_parallel: Any
    optimizer: Any


def configure(provider: Any, recipe: Training, *, transformer_engine: bool) -> Configs:
    """Return Megatron's configs. `provider` is Bridge's description of the model, and becomes the model's."""
    model = _model(recipe, provider) | (_fused(provider) if transformer_engine else _unfused())
    if recipe.parallel.pp == 2 and recipe.parallel.vp > 1:
        # Batched sends between the same two ranks, in both directions of the pipeline, change places.
        model |= {"batch_p2p_comm": False}
    data_parallel = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True}
    optimizer = _optimizer(recipe)
    owners = [
        (type(provider), model),
        (DistributedDataParallelConfig, data_parallel),
        (OptimizerConfig, optimizer),
    ]
    _pass_through(recipe.megatron, owners)
    for key, asked in {
        "train.fp8": recipe.train.fp8,
        "megatron.tp_comm_overlap": model.get("tp_comm_overlap"),
    }.items():
        if asked and not transformer_engine:
            raise UserError(f"{key} needs Transformer Engine on a GPU, and this has none. Set it to false.")
    # With this Megatron adds gradients over micro-batches and ranks. Without, `Passes` undoes its averaging.
    model["calculate_per_token_loss"] = not data_parallel.get("average_in_collective")
    for name, value in model.items():
        setattr(provider, name, value)
    try:
        provider.finalize()
        return Configs(provider, DistributedDataParallelConfig(**data_parallel), OptimizerConfig(**optimizer))
    except (AssertionError, ValueError) as error:
        raise UserError(f"Megatron refuses these settings: {error}") from None


def _model(recipe: Training, provider: Any) -> dict[str, Any]:
    parallel, dtype = recipe.parallel, DTYPES[recipe.train.precision]
    settings = {
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": parallel.sequence and parallel.tp > 1,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vp if parallel.vp > 1 else None,
        "num_layers_in_first_pipeline_stage": parallel.first_stage,
        "num_layers_in_last_pipeline_stage": parallel.last_stage,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": parallel.ep,
        "expert_tensor_parallel_size": parallel.etp,
        "should_pad_vocab": provider.vocab_size % parallel.tp != 0,
        # Telling each other shapes first, virtual stages deadlock. So their micro-batches are padded alike.
        "variable_seq_lengths": parallel.vp == 1,
        "make_vocab_size_divisible_by": 1,
        "moe_token_dispatcher_type": "alltoall",
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "autocast_dtype": dtype,
        "attention_softmax_in_fp32": True,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "perform_initialization": False,
        "deallocate_pipeline_outputs": parallel.pp > 1,
        # Bridge's defaults for a mixture are for pretraining. In RL they would change the objective.
        "moe_router_load_balancing_type": "none",
        "moe_aux_loss_coeff": 0.0,
        "moe_router_bias_update_rate": 0.0,
        "moe_router_dtype": "fp32",
        "moe_router_fusion": False,  # The fused router never asks for replayed experts.
        "mtp_num_layers": None,  # Its language-model loss would join the policy's, unseen by any guard.
    }
    if recipe.megatron.get("moe_aux_loss_coeff"):  # Under "none" the coefficient would do nothing.
        settings["moe_router_load_balancing_type"] = "aux_loss"
    if recipe.train.fp8:
        settings |= {"fp8": "hybrid", "fp8_amax_history_len": 16, "fp8_amax_compute_algo": "max"}
    if recipe.train.recompute:
        settings |= {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        }
    return settings


def _fused(provider: Any) -> dict[str, Any]:
    # Bridge turns this on with Transformer Engine, but Megatron's output layer can do it only with APEX.
    have_apex = find_spec("fused_weight_gradient_mlp_cuda") is not None
    return {
        "moe_grouped_gemm": bool(provider.num_moe_experts),
        "gradient_accumulation_fusion": have_apex,
        # Bridge leaves these two off for most families. Unfused, RoPE loops over a row's sequences in Python.
        "apply_rope_fusion": provider.position_embedding_type == "rope"
        and not provider.multi_latent_attention,
        "bias_activation_fusion": provider.gated_linear_unit and provider.activation_func is silu,
    }


def _unfused() -> dict[str, Any]:
    fusions = (
        "apply_rope_fusion",
        "bias_activation_fusion",
        "bias_dropout_fusion",
        "gradient_accumulation_fusion",
        "masked_softmax_fusion",
        "moe_grouped_gemm",
        "moe_permute_fusion",
        "moe_shared_expert_overlap",
        "persist_layer_norm",
    )
    return dict.fromkeys(fusions, False) | {
        "transformer_impl": "local",
        "transformer_layer_spec": local_layers,
    }


def _optimizer(recipe: Training) -> dict[str, Any]:
    train = recipe.train
    settings = {
        "lr": train.lr,
        "min_lr": train.min_lr,
        "weight_decay": train.weight_decay,
        "adam_beta1": train.betas[0],
        "adam_beta2": train.betas[1],
        "adam_eps": train.epsilon,
        "clip_grad": train.grad_clip,
        "bf16": train.precision == "bf16",
        "fp16": train.precision == "fp16",
        "initial_loss_scale": 2.0**16,  # From Megatron's 2^32, the first sixteen steps would only overflow.
        "params_dtype": DTYPES[train.precision],
        "use_distributed_optimizer": True,
    }
    if train.offload_optimizer:
        settings |= {
            "optimizer_cpu_offload": True,
            "optimizer_offload_fraction": 1.0,
            "overlap_cpu_optimizer_d2h_h2d": True,
            "use_precision_aware_optimizer": True,
        }
    return settings


def _pass_through(further: dict[str, Any], owners: list[tuple[type, dict[str, Any]]]) -> None:
    """Put each of the recipe's `megatron` settings into every config that has such a field."""
    for name, value in further.items():
        if name in _OURS:
            advice = f"It follows from {_OURS[name]}." if _OURS[name] else "Milepost's trainer depends on it."
            raise UserError(f"megatron.{name} cannot be set. {advice}")
        if not any(name in _fields(config) for config, _ in owners):
            close = get_close_matches(name, [field for config, _ in owners for field in _fields(config)], n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise UserError(f"megatron.{name} is in none of Megatron's configs.{hint}")
        for config, settings in owners:
            if name in _fields(config):
                settings[name] = _convert(name, value, _fields(config)[name])


@functools.cache
def _fields(config: type) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(config)}


def _convert(name: str, value: Any, kind: Any) -> Any:
    """YAML has neither dtypes nor enums, so these are given by name."""
    for option in (kind, *typing.get_args(kind)):
        if option is torch.dtype and isinstance(value, str):
            value = DTYPES.get(value) or getattr(torch, value, value)
        elif isinstance(option, enum.EnumType) and isinstance(value, str):
            value = option.__members__.get(value, value)
    try:
        return TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value)
    except ValidationError as error:
        raise UserError(f"megatron.{name} is {value!r}. {error.errors()[0]['msg']}.") from None
