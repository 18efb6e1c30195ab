"""verl's engines, tools and asynchronous sampling."""

import ast
import math
import re
from pathlib import Path
from typing import Any

import yaml

from milepost.importing import pacing
from milepost.importing.ledger import Ledger
from milepost.importing.verl.keys import ACTOR, MEGATRON, ROLLOUT

# What verl passes on to vLLM under the same name, with verl's defaults.
_VLLM = {
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 256,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "max_model_len": None,
}


def read(ledger: Ledger) -> None:
    if (engine := ledger.text(f"{ROLLOUT}name", "vllm")) not in ("vllm", "sglang"):
        ledger.notes.append(f"vLLM samples in place of {engine}.")
        engine = "vllm"
    ledger.put("rollout.fp8", ledger.choose(f"{ROLLOUT}quantization", None, {"fp8": True, None: False}))
    ledger.require(f"{ROLLOUT}ignore_eos", False, False, "A response ends at its stop token.")
    ledger.require(f"{ROLLOUT}do_sample", True, True, "Training samples its responses.")
    tp, dp = (
        ledger.count(f"{ROLLOUT}tensor_model_parallel_size", 2),
        ledger.count(f"{ROLLOUT}data_parallel_size", 1),
    )
    ledger.put("rollout.engine", engine)
    ledger.put("rollout.engine_devices", tp * dp)
    ledger.put("rollout.attention_dp", dp)
    ledger.put(
        "rollout.graph_sizes",
        ledger.value(f"{ROLLOUT}cudagraph_capture_sizes"),
        f"{ROLLOUT}cudagraph_capture_sizes",
    )
    ledger.choose(f"{ROLLOUT}dtype", "bfloat16", {"bfloat16": "bf16"})
    ledger.require(f"{ROLLOUT}pipeline_model_parallel_size", 1, 1, "An engine has no pipeline.")
    replay = ledger.choose(
        ledger.either(f"{MEGATRON}router_replay.mode", f"{ACTOR}router_replay.mode"),
        "disabled",
        {"R3": True, "disabled": False},
    )
    ledger.put("rollout.routing_replay", replay)
    ledger.pass_over("router_replay.mode decides", f"{ROLLOUT}enable_rollout_routing_replay")
    options: dict[str, Any] = {}
    if engine == "vllm":
        options = {key: ledger.value(ROLLOUT + key, default) for key, default in _VLLM.items()}
    if ledger.switch(f"{ROLLOUT}enforce_eager"):
        options["enforce_eager" if engine == "vllm" else "disable_cuda_graph"] = True
    options |= ledger.mapping(f"{ROLLOUT}engine_kwargs.{engine}")
    ledger.put("rollout.options", {key: value for key, value in options.items() if value is not None})
    anyway = (
        "calculate_log_probs",
        "mode",
        "load_format",
        "disable_log_stats",
        "free_cache_engine",
        "multi_stage_wake_up",
        "checkpoint_engine.*",
        "update_weights_bucket_megabytes",
        "agent.num_workers",
        "engine_kwargs.*",
        "skip_tokenizer_init",
        "scheduling_policy",
        "prometheus.*",
        "trace.*",
        *_VLLM,
    )
    ledger.pass_over("Milepost runs the engines itself", *(ROLLOUT + key for key in anyway))


def read_tools(ledger: Ledger) -> None:
    turns = f"{ROLLOUT}multi_turn."
    loop = ledger.choose(
        f"{ROLLOUT}agent.default_agent_loop",
        "single_turn_agent",
        {"single_turn_agent": False, "tool_agent": True},
    )
    if not (ledger.switch(f"{turns}enable") or loop or ledger.names(f"{turns}*tool*_path")):
        ledger.pass_over("Episodes have one turn", f"{turns}*")
        return
    for key, find in ((f"{turns}function_tool_path", _functions), (f"{turns}tool_config_path", _classes)):
        if path := ledger.text(key):
            for name, tool in find(ledger, key, Path(path).expanduser()).items():
                ledger.put(f"tools.{name}", tool, key)
    replies, results = (ledger.count(f"{turns}max_{role}_turns") for role in ("assistant", "user"))
    longest = ledger.settings["rollout"]["max_tokens"]  # Without a limit, only the length ends an episode.
    ledger.put("rollout.max_turns", min(filter(None, (replies, results and results + 1, longest))))
    ledger.put("rollout.tool_characters", ledger.count(f"{turns}max_tool_response_length", 256))
    ledger.notes.append("Every tool call of a reply is answered, whatever max_parallel_calls is.")
    idle = ("format", "max_parallel_calls", "tokenization_sanity_check_mode", "tool_response_truncate_side")
    ledger.pass_over("The chat template decides how tools are called", *(turns + key for key in idle))


def read_staleness(ledger: Ledger, *, streams: bool) -> None:
    """Translate asynchronous sampling. A step here is what lies between two of verl's weight syncs."""
    devices = ledger.count("rollout.nnodes", 1) * ledger.count("rollout.n_gpus_per_node", 8)
    pacing.put_engine_nodes(ledger, devices, "rollout.n_gpus_per_node")
    ledger.put("train.offload", False)
    if not streams:
        ledger.put("rollout.ahead", True)
        return
    batches = {"trigger_parameter_sync_step": 4, "require_batches": 1}
    updates = math.prod(ledger.count(f"async_training.{key}", default) for key, default in batches.items())
    prompts = updates * ledger.count(f"{ACTOR}ppo_mini_batch_size", 256)
    ledger.put("rollout.prompts", prompts)
    ledger.put("train.updates", updates)
    ledger.settings["train"].pop("epochs", None)
    ledger.put("train.steps", ledger.count(key := "rollout.total_rollout_steps", 100) // prompts, key)
    threshold = ledger.number("async_training.staleness_threshold", 0.1)
    partial = ledger.switch("async_training.partial_rollout", True)
    ledger.put("rollout.ahead", ahead := max(math.ceil(threshold), 2 * bool(partial and threshold)))
    ledger.notes.append(
        f"verl limits the share of stale samples to {threshold:g}. rollout.ahead limits their age to {ahead} steps."
    )


def _functions(ledger: Ledger, key: str, file: Path) -> dict[str, str]:
    """Find the functions under `@function_tool`, without running the file."""
    try:
        functions = [
            n
            for n in ast.parse(file.read_bytes()).body
            if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)
        ]
    except (OSError, SyntaxError, ValueError):
        ledger.leave_out(key, "The file cannot be read here. List its functions under tools.")
        return {}
    tools = {}
    for function in functions:
        for decorator in map(ast.unparse, function.decorator_list):
            if found := re.match(r"(?:\w+\.)*function_tool\b(?:\((?:name=)?'([\w-]+)')?", decorator):
                tools[found[1] or function.name] = f"{file.absolute()}:{function.name}"
    ledger.notes.append(f"The tools of {file} need neither @function_tool nor verl here. Remove those.")
    return tools


def _classes(ledger: Ledger, key: str, file: Path) -> dict[str, str]:
    """Translate verl's tool classes. Only the one that runs Python has a counterpart."""
    try:
        names = [each["class_name"] for each in yaml.safe_load(file.read_bytes())["tools"]]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        names = []
    if not names or any("SandboxFusionTool" not in str(name) for name in names):
        ledger.leave_out(
            key, "verl's tool classes do not run here. Write each as a typed function, under tools."
        )
        return {}
    ledger.notes.append(
        "The tool python takes the place of Sandbox Fusion. It has only the standard library."
    )
    return {"python": "python"}
