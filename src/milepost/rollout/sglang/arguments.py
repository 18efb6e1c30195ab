"""From a recipe to the command line of each node of an engine."""

from pathlib import Path
from typing import Any

from milepost.cluster.placement import by_node
from milepost.models import CONFIG, read_config
from milepost.recipe import Posttraining
from milepost.rollout.fidelity import served_context
from milepost.rollout.flags import DTYPES, further_options, words
from milepost.rollout.processes import PORTS as PORTS
from milepost.rollout.processes import Site as Site
from milepost.rollout.sglang.requirements import RESERVED

_KEPT_BACK = 8
"""SGLang refuses a prompt or cuts a response a few tokens short of its context."""


def command_lines(recipe: Posttraining, folder: Path, site: Site) -> list[list[str]]:
    """Return SGLang's arguments for each node of the engine."""
    nodes = by_node(site.slots)
    options = _options(recipe, folder, site) | further_options(recipe.rollout.options, RESERVED)
    lines = []
    for rank, slots in enumerate(nodes):
        place: dict[str, Any] = {"model_path": folder, "host": site.addresses[rank], "port": site.ports[rank]}
        place |= {
            "nccl_port": site.ports[0] + 1,
            "dist_init_addr": f"{site.addresses[0]}:{site.ports[0] + 2}",
        }
        place |= {"nnodes": len(nodes), "node_rank": rank}
        if site.device != "cpu":
            place["base_gpu_id"] = slots[0].device
        lines.append(words(place | options))
    return lines


def _options(recipe: Posttraining, folder: Path, site: Site) -> dict[str, Any]:
    """Return what all nodes share. With a `random_seed`, every engine and restart would draw the same numbers."""
    rollout, on_cpu = recipe.rollout, site.device == "cpu"
    options: dict[str, Any] = {
        "device": site.device,
        "dtype": DTYPES[recipe.train.precision],
        "tp_size": len(site.slots),
        "skip_tokenizer_init": True,
        "skip_server_warmup": True,
        "log_level": "warning",
        "enable_deterministic_inference": on_cpu if rollout.deterministic is None else rollout.deterministic,
        "enable_return_routed_experts": rollout.routing_replay,
    }
    if context := served_context(folder):
        options["context_length"] = context + _KEPT_BACK
    if on_cpu:
        options["sleep_on_idle"] = True  # An idle scheduler would spin on a core that the trainer needs.
        # Without a number SGLang gives the cache most of the machine's memory.
        longest = max([rollout.max_tokens, *(protocol.max_tokens or 0 for protocol in recipe.eval.values())])
        options |= {"attention_backend": "torch_native", "max_total_tokens": max(8192, 4 * longest)}
        # Each rank keeps a table with a whole context for each request. The default's 2,048 take 1.3 GB for DeepSeek.
        options["max_running_requests"] = 128
    else:
        options |= {"mem_fraction_static": rollout.memory_fraction, "enable_memory_saver": site.takes_turns}
        # A node compiles some kernels inside its first forward passes, which SGLang would give 5 minutes.
        options["watchdog_timeout"] = 60 * recipe.cluster.timeout_minutes
        if site.takes_turns:  # The graphs' memory is freed with the cache, and a prefill graph's cannot be.
            options["cuda_graph_backend_prefill"] = "disabled"
        # By the folder, and not by `rollout.fp8`: an evaluation serves the exported weights.
        if not ((folder / CONFIG).is_file() and "quantization_config" in read_config(folder)):
            # Left to itself, SGLang has no kernel for such experts under DeepEP. On Blackwell it would pick one that
            # rearranges them, and no update would fit.
            options["moe_runner_backend"] = "deep_gemm" if rollout.deepep else "triton"
    if rollout.attention_dp > 1:
        options |= {"dp_size": rollout.attention_dp, "enable_dp_attention": True, "enable_dp_lm_head": True}
    if rollout.ep > 1:
        options["ep_size"] = rollout.ep
    if rollout.deepep:
        options |= {"moe_a2a_backend": "deepep", "deepep_mode": rollout.deepep}
    if rollout.graph_sizes:
        options["cuda_graph_bs_decode"] = rollout.graph_sizes
    return options
