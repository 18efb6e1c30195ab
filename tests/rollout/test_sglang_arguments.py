"""The command lines of qwen3_235b's engines, before SGLang's own parser and checks."""

import json
import os
import subprocess
import sys

import pytest

from milepost.cluster.placement import Placement, Slot
from milepost.errors import UserError
from milepost.recipe import load_recipe
from milepost.rollout.sglang.arguments import Site, command_lines

CHECK = """
import json, sys
from milepost.rollout.sglang import cpu, server
cpu.install("qwen3_moe")
from sglang.srt.server_args import resolving_view
names = "node_rank nnodes tp_size dp_size ep_size moe_a2a_backend enable_dp_lm_head mem_fraction_static".split()
found = []
for line in json.load(sys.stdin):
    arguments = server.parse(line)
    arguments.resolve_once()
    arguments.check_server_args()
    found.append({name: getattr(resolving_view(arguments), name) for name in names})
print(json.dumps(found))
"""
# It follows CHECK in the same process, as importing SGLang takes 15 s.
ROUTERS = """
from sglang.srt import distributed, server_args
from sglang.srt.configs.nemotron_h import NemotronHConfig
from sglang.srt.models.nemotron_h import NemotronHMoE
from sglang.srt.runtime_context import get_parallel
from milepost.rollout.sglang import routes
server_args.set_global_server_args_for_scheduler(server.parse([sys.argv[1], "--device=cpu"]))
distributed.init_distributed_environment(1, 0, sys.argv[2], 0, "gloo")
distributed.initialize_model_parallel()
config = NemotronHConfig(
    hidden_size=32, moe_intermediate_size=32, n_routed_experts=4, moe_shared_expert_intermediate_size=32
)
with get_parallel().override(moe_ep_rank=0, moe_tp_rank=0, tp_rank=0):
    before = NemotronHMoE(config, 3).topk.layer_id
    routes.install()
    print(json.dumps([before, NemotronHMoE(config, 3).topk.layer_id]))
"""


def lines_of(recipe, folder):
    return [
        line
        for engine, slots in enumerate(Placement.of_training(recipe).engines)
        for line in command_lines(
            recipe,
            folder,
            Site(slots, [f"127.0.{engine}.{node + 1}" for node in range(4)], [30000] * 4, "cuda", False),
        )
    ]


def test_the_235b_takes_128_gpus_once_each():
    placement = Placement.of_training(load_recipe("qwen3_235b"))
    assert (placement.nodes, placement.devices, placement.colocated) == (16, 8, False)
    assert placement.trainer == [Slot(rank // 8, rank % 8) for rank in range(64)]
    assert placement.engines == [
        [Slot(first + rank // 8, rank % 8) for rank in range(32)] for first in (8, 12)
    ]


@pytest.mark.slow
def test_sglang_accepts_all_eight_nodes_and_needs_its_routers_numbered(shared, tmp_path):
    lines = lines_of(load_recipe("qwen3_235b"), shared / "models" / "Qwen3-235B-A22B-FP8")
    environment = os.environ | {"SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            CHECK + ROUTERS,
            f"--model-path={shared}/models/Qwen3-0.6B",
            f"file://{tmp_path}/store",
        ],
        input=json.dumps(lines),
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    shared_by_all = {"nnodes": 4, "tp_size": 32, "dp_size": 4, "ep_size": 32, "moe_a2a_backend": "deepep"}
    shared_by_all |= {"enable_dp_lm_head": True, "mem_fraction_static": 0.7}
    nodes, layers = (
        json.loads(line) for line in done.stdout.splitlines() if line.startswith(("[{", "[null"))
    )
    assert layers == [None, 3]
    assert nodes == [{"node_rank": rank % 4, **shared_by_all} for rank in range(8)]
    sizes = lines[0][lines[0].index("--cuda-graph-bs-decode") + 1 :]
    assert list(map(int, sizes)) == [1, 2, 4, 8, *range(16, 257, 8)]


def test_a_cpu_rank_s_table_of_requests_is_small_at_deepseek_s_context(tmp_path):
    """SGLang's table has four bytes for each position of each request that may run."""
    recipe = load_recipe("deepseek_v3")
    (tmp_path / "config.json").write_text(json.dumps(recipe.model.sizes))
    [line] = command_lines(recipe, tmp_path, Site([Slot(0, 0)], ["127.0.0.1"], [30000], "cpu", False))
    options = dict(word.split("=") for word in line if "=" in word)
    assert 4 * int(options["--max-running-requests"]) * int(options["--context-length"]) < 100e6


def test_options_pass_through_but_cannot_undo_the_placement(tmp_path):
    recipe = load_recipe(
        "qwen3_235b", ["rollout.options={chunked-prefill-size: 512, disable_radix_cache: true}"]
    )
    assert {"--chunked-prefill-size=512", "--disable-radix-cache"} < set(lines_of(recipe, tmp_path)[0])
    with pytest.raises(UserError, match=r"rollout\.options\.tp_size cannot be set"):
        lines_of(load_recipe("qwen3_235b", ["rollout.options.tp_size=8"]), tmp_path)


@pytest.mark.parametrize(
    ("name", "config", "runner"),
    [
        ("qwen3_235b", {"quantization_config": {}}, None),
        ("qwen3_235b", {}, "deep_gemm"),
        ("qwen3_30b", {}, "triton"),
    ],
)
def test_the_experts_runner_follows_the_folder_that_is_served(name, config, runner, tmp_path):
    """An evaluation of an FP8 recipe serves bf16, for which SGLang's own choice under DeepEP is an assertion."""
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = dict(word.partition("=")[::2] for word in lines_of(load_recipe(name), tmp_path)[0])
    assert flags.get("--moe-runner-backend") == runner


def test_an_engine_on_gpus_is_told_what_deepep_and_colocation_need(monkeypatch):
    from milepost.rollout.sglang.engine import gpu_environment

    apart = gpu_environment(load_recipe("qwen3_235b"), "ib0", colocated=False)
    assert apart["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] == "0" and apart["NVSHMEM_DISABLE_NCCL"] == "1"
    assert (
        apart["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] == "=ib0" and "SGLANG_MEMORY_SAVER_CUDA_GRAPH" not in apart
    )
    monkeypatch.setenv("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "1")
    together = gpu_environment(load_recipe("qwen3_30b"), "ib0", colocated=True)
    assert together["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] == together["SGLANG_JIT_DEEPGEMM_PRECOMPILE"] == "1"
    assert together["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] == "0"
