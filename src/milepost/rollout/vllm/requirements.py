"""What vLLM needs of a recipe and a machine. It imports no torch, so that it can be asked before the queue."""

import sys
from pathlib import Path

from milepost.errors import UserError
from milepost.recipe import Posttraining

RESERVED = (
    "model", "config", "host", "port", "uds", "grpc", "grpc_port", "api_key", "hf_token", "middleware", "dtype",
    "headless", "nnodes", "node_rank", "master_addr", "master_port", "device_ids", "api_server_count",
    "tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size", "enable_expert_parallel",
    "data_parallel_size", "data_parallel_size_local", "data_parallel_rank", "data_parallel_start_rank",
    "data_parallel_address", "data_parallel_rpc_port", "data_parallel_backend", "distributed_executor_backend",
    "logprobs_mode", "generation_config", "override_generation_config", "logits_processors", "tokens_only",
    "skip_tokenizer_init", "enable_sleep_mode", "weight_transfer_config", "worker_extension_cls",
)  # fmt: skip
"""The flags that `rollout.options` may not set."""


def find_python(recipe: Posttraining, device: str) -> Path:
    """Return vLLM's Python, unresolved: a virtual environment's is a link, and knows its packages by its place."""
    stated = recipe.rollout.python
    if stated is None and device == "cpu":
        raise UserError("vLLM's official build cannot serve on a CPU. Set rollout.engine to local or sglang.")
    python = (
        Path(stated).expanduser().absolute() if stated else Path(sys.prefix).parent / ".venv-vllm/bin/python"
    )
    if not python.is_file():
        raise UserError(
            f"vLLM runs in its own environment, and there is no {python}. "
            "Run `make env-vllm`, or set rollout.python to a Python that has vLLM."
        )
    return python
