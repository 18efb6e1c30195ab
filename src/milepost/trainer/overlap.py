"""The buffers through which Transformer Engine overlaps tensor parallelism's collectives with its products."""

from pathlib import Path
from typing import Any

import yaml

from milepost.errors import UserError
from milepost.recipe import Pretraining, Training


def row_tokens(recipe: Training) -> int:
    """Return the length of every micro-batch, as the buffers have one size."""
    if not isinstance(recipe, Pretraining) or not recipe.train.micro_batch:
        raise UserError(
            "megatron.tp_comm_overlap needs micro-batches of one size, which only a corpus with "
            "train.micro_batch has. Set it to false."
        )
    if recipe.train.logprob_micro_batch not in (None, recipe.train.micro_batch):
        raise UserError(
            "megatron.tp_comm_overlap needs micro-batches of one size. Remove train.logprob_micro_batch."
        )
    return recipe.corpus.length * recipe.train.micro_batch // recipe.parallel.cp


def allocate_buffers(config: Any, tokens: int) -> None:
    from transformer_engine.pytorch import UserBufferQuantizationMode, initialize_ub

    modes = [UserBufferQuantizationMode.FP8] if config.fp8 else []
    if not config.fp8 or config.first_last_layers_bf16:
        modes.append(UserBufferQuantizationMode.NONE)
    tuning = getattr(config, "tp_comm_overlap_cfg", None) or {}
    initialize_ub(
        shape=[tokens, config.hidden_size],
        tp_size=config.tensor_model_parallel_size,
        quantization_modes=modes,
        dtype=config.params_dtype,
        ub_cfgs=yaml.safe_load(Path(tuning).read_text()) if isinstance(tuning, str) else tuning,
        bootstrap_backend=config.tp_comm_bootstrap_backend,
    )
