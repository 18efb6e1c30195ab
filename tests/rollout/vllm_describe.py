"""Writes to a file what vLLM makes of command lines for GPUs and NPUs, after all the checks of its config.

The arguments are the engine's program, the command lines as JSON, and the file.
"""

import json
import runpy
import sys
from pathlib import Path

from vllm import AsyncEngineArgs
from vllm.platforms.cpu import CpuPlatform

PARALLEL = "tensor_parallel_size data_parallel_size data_parallel_size_local data_parallel_rank enable_expert_parallel"
PARSED = "headless gpu_memory_utilization max_num_batched_tokens enable_prefix_caching enable_sleep_mode logprobs_mode"


def describe(parsed):
    config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(headless=parsed.headless)
    graphs = parsed.compilation_config
    return {
        **{name: getattr(config.parallel_config, name) for name in PARALLEL.split()},
        **{name: getattr(parsed, name) for name in PARSED.split()},
        "nodes_a_replica": config.parallel_config.nnodes_within_dp,
        "graphs": [getattr(graphs.cudagraph_mode, "name", None), graphs.cudagraph_capture_sizes],
    }


if __name__ == "__main__":
    program, lines, output = sys.argv[1:]
    # These lines are not for a CPU, which has no sleep and no graphs.
    CpuPlatform.is_sleep_mode_available = lambda _: True
    CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
    sys.path.insert(0, str(Path(program).parent))
    parse = runpy.run_path(program)["parse"]
    Path(output).write_text(json.dumps([describe(parse(line)) for line in json.loads(lines)]))
