"""From a recipe to the command line and environment of each node of an engine."""

from pathlib import Path
from typing import Any

from milepost.cluster.placement import by_node
from milepost.devices.kinds import DEVICES
from milepost.recipe import Posttraining
from milepost.rollout.fidelity import served_context
from milepost.rollout.flags import DTYPES, further_options, words
from milepost.rollout.processes import Site
from milepost.rollout.vllm.requirements import RESERVED

DEEPEP = {"normal": "deepep_high_throughput", "low_latency": "deepep_low_latency"}

_MIDDLEWARE = ("milepost_guard.RequireKey", "milepost_logprobs.Packed")


def raw_logprobs(recipe: Posttraining) -> bool:
    """Say whether vLLM's log-probabilities are from before the temperature, and not from after top-p and top-k.

    The first are ours at temperature 1, and the second when nothing is truncated.
    """
    return recipe.rollout.temperature == 1


def command_lines(recipe: Posttraining, folder: Path, site: Site) -> list[list[str]]:
    """Return vLLM's arguments for each node of the engine. Only the first node serves HTTP."""
    options, further = _options(recipe, site), further_options(recipe.rollout.options, RESERVED)
    options["max_model_len"] = served_context(folder)
    for name, value in further.items():
        if value is False and "." not in name:  # Many of vLLM's switches are on unless turned off.
            options.pop(name, None)
            options[f"no_{name}"] = True
        elif name.startswith("compilation_config."):  # vLLM would let it replace the whole mapping.
            options["compilation_config"] |= {name.partition(".")[2]: value}
        else:
            options[name] = (
                options[name] | value if name == "compilation_config" and isinstance(value, dict) else value
            )
    nodes, address, port = len(by_node(site.slots)), site.addresses[0], site.ports[0]
    rendezvous = {"nnodes": nodes, "master_addr": address, "master_port": port + 1}
    rendezvous |= {"data_parallel_address": address, "data_parallel_rpc_port": port + 2}
    front = {"host": address, "port": port, "api_server_count": 1}
    return [
        words(
            {
                "model": folder,
                "node_rank": rank,
                **rendezvous,
                **({"headless": True} if rank else front),
                **options,
            }
        )
        + [f"--middleware={name}" for name in _MIDDLEWARE if not rank]
        for rank in range(nodes)
    ]


def environment(recipe: Posttraining, address: str) -> dict[str, str]:
    return {
        "VLLM_SERVER_DEV_MODE": "1",  # The routes for weights, pausing and sleep.
        "VLLM_BATCH_INVARIANT": "1" if recipe.rollout.deterministic else "0",
        "VLLM_USE_RUST_FRONTEND": "0",  # It would not run our middleware.
        "VLLM_HOST_IP": address,  # Otherwise it is found by way of a public DNS server's.
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # Under YaRN, a config may state the context before its stretch.
        "VLLM_NO_USAGE_STATS": "1",
        # vLLM would ask whether NVIDIA's kernel repository answers, and FlashInfer would download from it.
        "FLASHINFER_CUBINS_REPOSITORY": "",
        "FLASHINFER_NO_DOWNLOAD": "1",
    }


def _options(recipe: Posttraining, site: Site) -> dict[str, Any]:
    rollout, device = recipe.rollout, DEVICES[site.device]
    graphs: dict[str, Any] = {"cudagraph_mode": "FULL_DECODE_ONLY"} if device.graph_sizes else {}
    if sizes := rollout.graph_sizes or device.graph_sizes:
        graphs["cudagraph_capture_sizes"] = list(sizes)
    return {
        "dtype": DTYPES[recipe.train.precision],
        "tensor_parallel_size": len(site.slots) // rollout.attention_dp,
        "data_parallel_size": rollout.attention_dp,
        "enable_expert_parallel": rollout.ep > 1,
        "all2all_backend": DEEPEP.get(rollout.deepep or ""),
        "distributed_executor_backend": "mp",
        "gpu_memory_utilization": rollout.memory_fraction,
        "enable_sleep_mode": site.takes_turns and site.device != "cpu",
        "compilation_config": graphs,
        "tokens_only": True,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # Not the sampling defaults that come with the model.
        "logprobs_mode": "raw_logprobs" if raw_logprobs(recipe) else "processed_logprobs",
        "enable_return_routed_experts": rollout.routing_replay,
        "worker_extension_cls": "milepost_weights.Extension",
        "weight_transfer_config": {"backend": "milepost"},
        "disable_uvicorn_access_log": True,
    }
