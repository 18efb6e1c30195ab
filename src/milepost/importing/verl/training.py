"""verl's optimiser, batches, layout and LoRA."""

from typing import Any

from milepost.importing import adapters, megatron, pacing
from milepost.importing.ledger import Ledger
from milepost.importing.verl.keys import ACTOR, MEGATRON, MODEL, REF, ROLLOUT, TRANSFORMER


def read(ledger: Ledger, *, streams: bool) -> None:
    optim = f"{ACTOR}optim."
    if streams:
        ledger.pass_over("The weight syncs decide a step's size", "data.train_batch_size")
    else:
        ledger.put("rollout.prompts", prompts := ledger.count("data.train_batch_size", 1024))
        pacing.put_updates(ledger, prompts, f"{ACTOR}ppo_mini_batch_size", 256, "prompts")
    epochs = ledger.count("trainer.total_epochs", 30)
    if steps := ledger.count("trainer.total_training_steps"):
        ledger.put("train.steps", steps)
        ledger.notes.append(f"verl would also stop after {epochs} epochs, if that came before {steps} steps.")
    else:
        ledger.put("train.epochs", epochs)
    ledger.put("train.betas", ledger.value(f"{optim}betas", [0.9, 0.999]), f"{optim}betas")
    ledger.put("train.grad_clip", ledger.number(ledger.either(f"{optim}clip_grad", f"{ACTOR}grad_clip"), 1.0))
    ledger.choose(f"{optim}optimizer", "adam", {"adam": True, "AdamW": True})
    style = ledger.either(f"{optim}lr_decay_style", f"{optim}lr_scheduler_type", f"{optim}warmup_style")
    ledger.put(
        "train.schedule", ledger.choose(style, "constant", {s: s for s in ("constant", "linear", "cosine")})
    )
    if share := ledger.number(f"{optim}min_lr_ratio"):
        ledger.put("train.min_lr", share * ledger.settings["train"]["lr"])
    if ledger.settings["train"].get("schedule") == "constant":
        ledger.pass_over("The rate is constant", f"{optim}lr_decay_steps", f"{optim}total_training_steps")
    if ledger.switch(f"{ACTOR}shuffle"):
        ledger.notes.append(
            f"{ACTOR}shuffle is on. Here the updates take a rollout's shuffled prompts in order."
        )
    warmup, share = ledger.limit(f"{optim}lr_warmup_steps"), ledger.number(f"{optim}lr_warmup_steps_ratio", 0)
    if share and not (warmup or steps):
        ledger.leave_out(
            f"{optim}lr_warmup_steps_ratio", "The number of steps is not known yet. Set train.warmup."
        )
    ledger.put("train.warmup", warmup or int(share * (steps or 0)))
    pacing.put_saving(
        ledger, steps, ledger.limit("trainer.save_freq"), ledger.limit("trainer.max_actor_ckpt_to_keep")
    )
    ledger.put("train.async_save", ledger.switch(f"{ACTOR}checkpoint.async_save"))
    _batches(ledger)


def read_layout(ledger: Ledger, config: dict[str, Any], on_megatron: bool) -> None:
    _megatron(ledger, config) if on_megatron else _fsdp(ledger)
    for key in ledger.names(f"{MODEL}override_config.*"):
        if key.endswith(("dropout", "pdrop")):
            ledger.require(key, 0, 0, "The trainer has no dropout.")
        elif key.endswith("max_position_embeddings") and ledger.words(key):
            ledger.notes.append(
                f"{ledger.shown(key)}: the model keeps its context. `plan` says if that is too short."
            )
        elif not key.endswith("attn_implementation"):
            ledger.leave_out(key, "The model's config.json decides, but for model.rope_scaling.")
    other = (f"{ACTOR}fsdp_config.*", f"{REF}fsdp_config.*", f"{ACTOR}ulysses_*", f"{REF}ulysses_*")
    ledger.pass_over("They are FSDP's, and Megatron trains", *other * on_megatron)


def read_lora(ledger: Ledger, config: dict[str, Any]) -> None:
    """Translate LoRA, for which FSDP and Megatron each have their own keys."""
    for prefix, alpha, modules in (
        (f"{MODEL}lora_", 16, f"{MODEL}target_modules"),
        (f"{MODEL}lora.", 32, None),
    ):
        if rank := ledger.limit(f"{prefix}rank"):
            scale = ledger.number(f"{prefix}alpha", alpha)
            adapters.put_lora(ledger, rank, scale, modules or f"{prefix}target_modules", config)
            ledger.require(f"{prefix}dropout", 0, 0, "An adapter has no dropout.")
            ledger.require(
                f"{prefix}adapter_path", None, None, "Merge that adapter, and name it as model.source."
            )
            ledger.choose(f"{prefix}type", "lora", {"lora": True, "canonical_lora": True})
            adapters.note_initialization(ledger, f"{prefix}lora_A_init_method")
    if "lora" not in ledger.settings:
        ledger.pass_over("LoRA is off", f"{MODEL}lora*", f"{MODEL}target_modules")
    ledger.pass_over("The engines get merged weights", f"{MODEL}lora.merge", f"{ROLLOUT}layered_summon")


def _batches(ledger: Ledger) -> None:
    if ledger.switch(f"{ACTOR}use_dynamic_bsz"):
        ledger.put("train.tokens_per_device", ledger.count(f"{ACTOR}ppo_max_token_len_per_gpu", 16384))
    else:
        ledger.put("train.micro_batch", ledger.count(f"{ACTOR}ppo_micro_batch_size_per_gpu"))
        sizes = [ledger.count(f"{part}log_prob_micro_batch_size_per_gpu") for part in (ROLLOUT, REF)]
        ledger.put("train.logprob_micro_batch", min(filter(None, sizes), default=None))
    sizing = (
        f"{ACTOR}ppo_micro_batch_size*",
        f"{ACTOR}ppo_max_token_len_per_gpu",
        f"{ROLLOUT}log_prob_*",
        f"{REF}log_prob_*",
    )
    ledger.pass_over("One setting sizes the micro-batches of every pass", *sizing)


def _megatron(ledger: Ledger, config: dict[str, Any]) -> None:
    megatron.put_layout(ledger, MEGATRON.__add__, experts=megatron.has_experts(config), sequence=True)
    megatron.put_model_settings(ledger, TRANSFORMER.__add__, dropout=0.0)
    megatron.put_optimizer_offload(ledger, f"{ACTOR}optim.override_optimizer_config.".__add__)
    converted = ledger.switch(f"{MEGATRON}use_dist_checkpointing")
    ledger.put("model.load", "torch_dist" if converted else "bridge")
    if converted:
        ledger.notes.append(
            f"Milepost converts {MODEL}path itself. If dist_checkpointing_path has other weights, name them."
        )
    ledger.choose(f"{MEGATRON}dtype", "bfloat16", {"bfloat16": "bf16"})
    _offload(ledger, MEGATRON)
    reference, start = (f"{part}megatron.dist_checkpointing_path" for part in (REF, ACTOR))
    if ledger.given.get(reference) not in (None, ledger.given.get(start)):
        ledger.leave_out(reference, "The reference is always the model that training starts from.")
    loading = ("dist_checkpointing_path", "use_mbridge", "vanilla_mbridge")
    ledger.pass_over("Milepost loads the model itself", *(MEGATRON + key for key in loading))
    ledger.pass_over(
        "The reference shares the trainer's layout, and waits on the host",
        f"{REF}megatron.*",
        f"{REF}strategy",
    )
    ledger.pass_over(
        "Under Megatron, override_transformer_config decides", f"{MODEL}enable_gradient_checkpointing"
    )


def _fsdp(ledger: Ledger) -> None:
    ledger.notes.append(
        "verl would shard the weights with FSDP. Here Megatron trains: `plan` says if it needs `parallel`."
    )
    ledger.put("model.load", "bridge")
    ledger.put("train.recompute", ledger.switch(f"{MODEL}enable_gradient_checkpointing", True))
    ledger.put("parallel.cp", ledger.count(f"{ACTOR}ulysses_sequence_parallel_size"))
    ledger.choose(f"{ACTOR}fsdp_config.dtype", "bfloat16", {"bfloat16": "bf16"})
    if ledger.text(key := f"{ACTOR}fsdp_config.model_dtype", "fp32") not in ("fp32", "float32"):
        ledger.notes.append(
            f"{ledger.shown(key)}: here the optimiser keeps fp32 weights, and the passes are bf16."
        )
    _offload(ledger, f"{ACTOR}fsdp_config.")
    reference = (
        f"{REF}fsdp_config.*",
        f"{REF}ulysses_sequence_parallel_size",
        f"{REF}strategy",
    )
    ledger.pass_over("The reference shares the trainer's layout, and waits on the host", *reference)


def _offload(ledger: Ledger, prefix: str) -> None:
    parts = {part: ledger.switch(f"{prefix}{part}_offload") for part in ("param", "grad", "optimizer")}
    ledger.put("train.offload", any(parts.values()))
    if any(parts.values()) and not (parts["param"] and parts["optimizer"]):
        ledger.notes.append("train.offload moves weights, gradients and optimiser together.")
