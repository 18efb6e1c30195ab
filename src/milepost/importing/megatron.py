"""Megatron's own settings, which miles takes as flags and verl as overrides of its configs."""

from collections.abc import Callable
from typing import Any

from milepost.importing.ledger import Ledger

type Spelling = Callable[[str], str]
"""From a field of Megatron's configs to the source's name for it."""

_LAYOUT = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "context_parallel_size": "cp",
    "expert_model_parallel_size": "ep",
}
_KERNELS = (
    "moe_grouped_gemm", "moe_permute_fusion", "moe_token_dispatcher_type", "moe_enable_deepep",
    "moe_shared_expert_overlap", "apply_rope_fusion", "gradient_accumulation_fusion", "masked_softmax_fusion",
    "bias_activation_fusion", "bias_dropout_fusion", "persist_layer_norm", "deallocate_pipeline_outputs",
    "transformer_impl", "use_flash_attn", "no_rope_fusion", "no_masked_softmax_fusion", "no_persist_layer_norm",
    "no_gradient_accumulation_fusion", "bias_swiglu_fusion", "moe_router_fusion", "cross_entropy_loss_fusion",
    "cross_entropy_fusion_impl", "moe_flex_dispatcher_backend", "overlap_grad_reduce", "overlap_param_gather",
    "tp_comm_overlap", "batch_p2p_comm", "use_fused_*",
)  # fmt: skip


def put_layout(ledger: Ledger, name: Spelling, *, experts: bool, sequence: bool) -> None:
    """Set the parallel layout. `sequence` is the source's default. Megatron's expert TP is TP unless it is stated."""
    sizes = {key: ledger.count(name(field), 1) for field, key in _LAYOUT.items()}
    sizes["etp"] = ledger.count(name("expert_tensor_parallel_size"), sizes["tp"])
    if not experts and sizes["ep"] == 1:
        sizes["etp"] = 1
    for key, size in sizes.items():
        ledger.put(f"parallel.{key}", size)
    ledger.put("parallel.sequence", ledger.switch(name("sequence_parallel"), sequence) or sizes["tp"] == 1)


def put_model_settings(ledger: Ledger, name: Spelling, *, dropout: float) -> None:
    """Translate the settings of Megatron's model. `dropout` is the source's default."""
    if ledger.choose(name("recompute_granularity"), None, {"full": True, "selective": False, None: False}):
        ledger.put("train.recompute", True)
        for field, ours in (("recompute_method", "uniform"), ("recompute_num_layers", 1)):
            if (value := ledger.value(name(field), ours)) != ours:
                ledger.put(f"megatron.{field}", value)
    ledger.pass_over(
        "They act only with full recomputation",
        *map(name, ("recompute_method", "recompute_num_layers", "recompute_modules")),
    )
    for field in ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"):
        if ledger.switch(name(field)):
            ledger.notes.append(
                "If the layers do not split evenly, `plan` offers a parallel.first_stage or last_stage."
            )
    if ledger.words(layout := name("pipeline_model_parallel_layout")):
        ledger.notes.append(
            f"{layout} is not read. Set parallel.first_stage and last_stage, as `plan` offers them."
        )
    for field in ("attention_dropout", "hidden_dropout"):
        if rate := ledger.number(name(field), dropout):
            ledger.put(f"megatron.{field}", rate)
            ledger.notes.append(
                f"{name(field)} is {rate:g}. With dropout the trainer's policy is not the engine's."
            )
    # Transformer Engine cannot use the pinned flash-attn under CP, so it stays free to take cuDNN's attention.
    if (backend := ledger.text(name("attention_backend"), "auto")) == "flash":
        ledger.notes.append(
            f"{name('attention_backend')} is flash. Transformer Engine will choose the kernel."
        )
    elif backend != "auto":
        ledger.put("megatron.attention_backend", backend)
    ledger.require(name("attention_softmax_in_fp32"), True, True, "The softmax is taken in fp32.")
    ledger.require(name("moe_router_dtype"), "fp32", "fp32", "The router is fp32.")
    ledger.require(name("moe_aux_loss_coeff"), 0, 0, "In RL a mixture has no balance loss.")
    ledger.require(name("moe_router_bias_update_rate"), 0, 0, "In RL the router's bias is frozen.")
    if ledger.text(name("moe_router_load_balancing_type")) == "sinkhorn":
        ledger.leave_out(name("moe_router_load_balancing_type"), "Routing is by top-k.")
    ledger.pass_over("Milepost chooses the kernels", *map(name, _KERNELS))


def put_optimizer_offload(ledger: Ledger, name: Spelling) -> None:
    ledger.put("train.offload_optimizer", ledger.switch(name("optimizer_cpu_offload")))
    companions = (
        "overlap_cpu_optimizer_d2h_h2d",
        "use_precision_aware_optimizer",
        "optimizer_offload_fraction",
    )
    ledger.pass_over("They come with train.offload_optimizer", *map(name, companions))


def has_experts(config: dict[str, Any]) -> bool:
    return any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
