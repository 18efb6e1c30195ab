"""Real vLLM engines on the CPU, fed by a Megatron trainer. See vllm_server.py."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from milepost.cluster.placement import Placement, by_node
from milepost.errors import GuardError, MilepostError, UserError
from milepost.recipe import load_recipe
from milepost.rollout.buckets import Bucket, Bucketer
from milepost.rollout.engine import Request, Sampling
from milepost.rollout.processes import Site
from milepost.rollout.start import start_engine
from milepost.rollout.vllm import client
from milepost.rollout.vllm.arguments import command_lines
from milepost.rollout.vllm.engine import PROGRAM
from milepost.rollout.vllm.fleet import VllmFleet
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.rl.test_stream import a_response_across_the_first_update
from tests.rollout.test_sglang import YARN, assert_long_prompts_fill_the_context
from tests.runs import column, layout, sampled, tiny_recipe, train

SIDE = Path(sys.prefix) / "vllm"
CALLER = """#!{python}
import os, sys
from multiprocessing.connection import Client
server = Client({socket!r})
server.send((sys.argv[1:], dict(os.environ), os.readlink("/proc/self/fd/2")))
server.poll(None)
"""
SMALL = [
    "rollout.engine=vllm",
    "rollout.prompts=2",
    "rollout.max_tokens=4",
    "rollout.bucket_mib=0.2",
    "rollout.options={enforce_eager: true, kv_cache_memory_bytes: 20000000, max_model_len: 256, max_num_seqs: 8}",
    "train.updates=1",
    "train.lr=1e-2",
    "guards.logprob_gap=1e-4",
]
SIZES = {"moe_intermediate_size": 64}
"""vLLM's CPU kernel wants a multiple of 32 on each rank."""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A program that does what vLLM's own Python would, by calling vllm_server.py."""
    if not (SIDE / "installed").exists() and "CI" not in os.environ:
        pytest.skip("`make test` builds the vLLM that this needs")
    folder = tmp_path_factory.mktemp("vllm")
    (folder / "python").write_text(CALLER.format(python=sys.executable, socket=str(folder / "socket")))
    (folder / "python").chmod(0o700)
    environment = os.environ | {
        "PYTHONPATH": str(SIDE),
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_CACHE_ROOT": str(folder),
    }
    command = [sys.executable, "-m", "tests.rollout.vllm_server", folder / "socket"]
    with subprocess.Popen(
        command, env=environment, cwd=Path(__file__).parents[2], start_new_session=True
    ) as server:
        while not (folder / "socket").exists():
            assert server.poll() is None
            time.sleep(0.1)
        yield folder / "python"
        os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def vllm(python):
    return [*SMALL, f"rollout.python={python}"]


def lines_of(name, folder, *overrides, device="cuda"):
    recipe = load_recipe(name, overrides)
    slots = Placement.of_training(recipe).engines[-1]
    addresses = [f"127.0.0.{node + 1}" for node in range(len(by_node(slots)))]
    return command_lines(recipe, folder, Site(slots, addresses, [30000] * len(addresses), device, True))


@pytest.mark.slow
def test_vllm_reads_the_235bs_command_lines_as_we_mean_them(python, shared, tmp_path):
    model = shared / "models" / "Qwen3-235B-A22B"
    options = "rollout.options={enable_prefix_caching: false, compilation_config.cudagraph_mode: NONE}"
    wide = ["rollout.attention_dp=4", "rollout.temperature=0.7", "rollout.graph_sizes=[4]", options]
    lines = lines_of("qwen3_235b_vllm", model) + lines_of("qwen3_235b_vllm_npu", model, device="npu")
    lines += lines_of("qwen3_235b_vllm", model, *wide, "rollout.deepep=low_latency")[3:4]
    command = [
        python,
        Path(__file__).with_name("vllm_describe.py"),
        PROGRAM,
        json.dumps(lines),
        tmp_path / "found",
    ]
    with (tmp_path / "log").open("w") as log:
        subprocess.run(command, stderr=log, check=True)
    assert (tmp_path / "found").exists(), (tmp_path / "log").read_text()
    found = json.loads((tmp_path / "found").read_text())

    def node(rank, **differences):
        usual = {"tensor_parallel_size": 8, "data_parallel_size": 8, "data_parallel_size_local": 1}
        usual |= {"enable_expert_parallel": True, "nodes_a_replica": 1, "graphs": [None, None]}
        usual |= {
            "gpu_memory_utilization": 0.75,
            "max_num_batched_tokens": 1024,
            "enable_prefix_caching": True,
        }
        usual |= {"enable_sleep_mode": True, "logprobs_mode": "raw_logprobs"}
        return usual | {"data_parallel_rank": rank, "headless": rank > 0} | differences

    assert found[:8] == [node(rank) for rank in range(8)]
    graphs = ["FULL_DECODE_ONLY", [8, 16, 32, 64, 128]]
    assert found[8:12] == [node(rank, data_parallel_size_local=2, graphs=graphs) for rank in (0, 2, 4, 6)]
    assert found[12] == node(
        1, tensor_parallel_size=16, data_parallel_size=4, nodes_a_replica=2, graphs=["NONE", [4]],
        enable_prefix_caching=False, logprobs_mode="processed_logprobs",
    )  # fmt: skip


@pytest.mark.parametrize(
    "name", ["logprobs-mode", "no_enable_expert_parallel", "weight_transfer_config.backend"]
)
def test_options_cannot_undo_what_training_rests_on(name, tmp_path):
    with pytest.raises(UserError, match="cannot be set"):
        lines_of("qwen3_235b_vllm", tmp_path, f"rollout.options={{{name}: x}}")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    generate_model(tiny_config("qwen3_moe", **SIZES), folder)
    return folder


@pytest.fixture(scope="class")
def sample(vllm, mixture, tmp_path_factory):
    """Samples from one engine, which has no trainer and gives raw log-probabilities."""
    folder = tmp_path_factory.mktemp("alone")
    recipe = tiny_recipe(folder, *vllm, "rollout.routing_replay=true", **SIZES)

    def in_order(requests, sampling):
        found = dict(engine.generate(requests, sampling))
        return [found[index] for index in range(len(requests))]

    with start_engine(recipe, mixture, folder) as engine:
        yield in_order


@pytest.fixture(scope="module")
def reference(mixture):
    """Gives transformers' log-probabilities [response, vocabulary] and experts [positions, layers, top-k]."""
    model = AutoModelForCausalLM.from_pretrained(mixture, dtype=torch.float32).requires_grad_(False)

    def one_pass(request, completion):
        output = model(torch.tensor([[*request.prompt, *completion.tokens[:-1]]]), output_router_logits=True)
        routes = torch.stack(output.router_logits, 1).topk(model.config.num_experts_per_tok).indices
        return output.logits[0, len(request.prompt) - 1 :].log_softmax(-1), routes

    return one_pass


# Seeds as wide as a run's.
REQUESTS = [Request(prompt, 2**62 + seed) for prompt in [(1, 2, 3, 4, 5, 6, 7), (1, 2, 9)] for seed in (0, 1)]


@pytest.mark.slow
class TestTheSampler:
    @pytest.mark.parametrize("limit", [{}, {"top_k": 3}, {"top_p": 0.1}])
    def test_raw_log_probabilities_are_from_before_top_p_and_top_k(self, sample, reference, limit):
        for request, completion in zip(REQUESTS, sample(REQUESTS, Sampling(4, (), **limit)), strict=True):
            logprobs, _ = reference(request, completion)
            chosen = logprobs[range(4), completion.tokens]
            np.testing.assert_allclose(completion.logprobs, chosen, atol=1e-5)
            likelier = logprobs > chosen[:, None]
            assert likelier.sum(1).max() < limit.get("top_k", 320)
            assert (logprobs.exp() * likelier).sum(1).max() < limit.get("top_p", 1)

    def test_a_sample_and_its_routes_depend_on_the_seed_and_not_on_the_batch(self, sample, reference):
        sampling = Sampling(4, (), routes=True)
        together = sample(REQUESTS, sampling)
        assert len({tuple(completion.tokens) for completion in together}) == len(REQUESTS)
        [alone] = sample(REQUESTS[-1:], sampling)
        assert alone.tokens == together[-1].tokens
        for request, completion in zip(REQUESTS, together, strict=True):
            _, routes = reference(request, completion)
            np.testing.assert_array_equal(np.sort(completion.routes), np.sort(routes))

    def test_temperature_zero_takes_the_likeliest_token_and_has_no_log_probabilities(self, sample, reference):
        [completion] = sample(REQUESTS[:1], Sampling(4, (), temperature=0))
        assert completion.tokens == reference(REQUESTS[0], completion)[0].argmax(1).tolist()
        assert np.isnan(completion.logprobs).tolist() == [True] * 4

    def test_a_response_ends_with_its_stop_token(self, sample):
        [whole] = sample(REQUESTS[:1], Sampling(4, ()))
        [stopped] = sample(REQUESTS[:1], Sampling(4, (whole.tokens[1],)))
        assert (stopped.tokens, stopped.cut, whole.cut) == (whole.tokens[:2], False, True)

    def test_a_context_that_is_too_small_is_explained(self, sample):
        with pytest.raises(MilepostError, match="Raise max_model_len"):
            sample([Request((1,) * 254, 0)], Sampling(4, ()))


@pytest.mark.slow
def test_a_long_prompt_shortens_its_own_response_under_yarn_and_a_window(vllm, tmp_path):
    generate_model(tiny_config("mistral", head_dim=32, **YARN), tmp_path / "model")
    recipe = tiny_recipe(tmp_path, *(setting.replace("max_model_len: 256, ", "") for setting in vllm))
    with start_engine(recipe, tmp_path / "model", tmp_path) as engine:
        assert_long_prompts_fill_the_context(engine, tmp_path / "model")


def assert_learning_in_step(run):
    assert len(column(run, "logprob_gap")) == 3 and max(column(run, "logprob_gap")) < 1e-4
    assert min(column(run, "grad_norm")) > 0.1
    assert all(len({tuple(tokens) for tokens in step}) == 8 for step in sampled(run))


def logged_processes(log, kind):
    """Those of an engine's processes that have signed a line of its log so, the latest last."""
    return list(dict.fromkeys(map(int, re.findall(rf"\({kind}\w* pid=(\d+)\)", log.read_text()))))


def forms_read(spy):
    return {key for call in spy.call_args_list for key in call.args[0]}


@pytest.mark.slow
def test_a_colocated_engine_sleeps_keeps_up_and_keeps_others_out(vllm, tmp_path):
    seen, generate = {}, VllmFleet.generate

    def look(fleet, requests, sampling):
        [server] = fleet.servers
        routes = ("/inference/v1/generate", "/update_weights", "/collective_rpc", "/sleep")
        seen["answers"] = {httpx.post(server.client.url + route, json={}).status_code for route in routes}
        [front] = map(psutil.Process, logged_processes(server.log, "APIServer"))
        seen["family"] = family = [
            leader := psutil.Process(server.pids[0]),
            front,
            *front.children(recursive=True),
        ]
        seen["listening"] = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
        seen["key"], seen["command"] = server.client.key, " ".join(leader.cmdline())
        with pytest.raises(GuardError, match=f"weights {fleet.version}, and 0 were sent"):
            server.client.generate(requests[0], replace(sampling, max_tokens=1), True, "0", None)
        return generate(fleet, requests, sampling)

    colocated = [
        *layout(2, ep=2),
        "rollout.engine_devices=2",
        "rollout.top_k=50",
        "rollout.routing_replay=true",
    ]
    with (
        patch.object(VllmFleet, "generate", look),
        patch.object(client, "_logprobs", wraps=client._logprobs) as read,
    ):
        run = train(tmp_path / "run", *vllm, *colocated, **SIZES)
    assert_learning_in_step(run)
    assert forms_read(read) == {"float32"}
    log = (run.logs / "engine0.log").read_text()
    assert "Worker_TP1" in log and "to fall asleep" in log
    assert seen["answers"] == {401}
    assert seen["listening"] == {"127.0.0.1"}
    assert seen["key"] not in log + seen["command"]
    assert not psutil.wait_procs(seen["family"], timeout=10)[1]


@pytest.mark.slow
def test_data_parallel_ranks_on_a_further_node_stream_at_another_temperature(vllm, tmp_path):
    """The log-probabilities are vLLM's processed ones. Without our middleware they come in its own form."""
    engine = ["rollout.nodes=1", "rollout.engine_devices=2", "rollout.attention_dp=2", "rollout.ep=2"]
    sampling = ["rollout.temperature=0.7", "rollout.routing_replay=true"]
    with (
        patch("milepost.rollout.vllm.arguments._MIDDLEWARE", ["milepost_guard.RequireKey"]),
        patch.object(client, "_logprobs", wraps=client._logprobs) as read,
        a_response_across_the_first_update(16),
    ):
        run = train(tmp_path / "run", *vllm, *layout(2), *engine, *sampling, "rollout.ahead=2", **SIZES)
    assert_learning_in_step(run)
    assert forms_read(read) == {"content"}
    assert len(logged_processes(run.logs / "engine0.log", "EngineCore_DP")) == 2


@pytest.mark.slow
def test_an_engine_that_dies_in_a_rollout_or_an_update_is_restarted_with_the_current_weights(vllm, tmp_path):
    open_sessions, begin, killed = VllmFleet.open, VllmFleet._begin_update, []

    def kill_the_worker_in_the_second_rollout(fleet, *arguments):
        if fleet.updates == 2:
            os.kill(logged_processes(fleet.servers[0].log, "Worker")[-1], signal.SIGKILL)
        return open_sessions(fleet, *arguments)

    def kill_the_core_in_the_third_update(fleet, server):
        """It dies owing an answer, for which vLLM's server would wait for ever."""
        if fleet.updates != 3 or killed:
            return begin(fleet, server)
        killed.append(core := psutil.Process(logged_processes(server.log, "EngineCore")[-1]))
        core.suspend()
        threading.Timer(1, core.kill).start()
        return ThreadPoolExecutor().submit(begin, fleet, server).result(timeout=120)

    with (
        patch.object(VllmFleet, "open", kill_the_worker_in_the_second_rollout),
        patch.object(VllmFleet, "_begin_update", kill_the_core_in_the_third_update),
    ):
        run = train(tmp_path / "run", *vllm, "rollout.nodes=1", **SIZES)
    assert_learning_in_step(run)
    assert len(logged_processes(run.logs / "engine0.log", "APIServer")) == 3


class Short(Bucketer):
    """Past our own accounting, one tensor goes missing."""

    lost = "layers.2.input_layernorm"

    def buckets(self, tensors):
        for bucket in super().buckets(tensors):
            if kept := [item for item in bucket.unpack().items() if self.lost not in item[0]]:
                yield Bucket.pack(kept)


class ShortOfAnExpert(Short):
    """It is only a part of one of vLLM's parameters, so vLLM reports success."""

    lost = "layers.2.mlp.experts.5.up_proj"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bucketer", "name"),
    [(Short, r"layers\.2\.input_layernorm"), (ShortOfAnExpert, r"layers\.2\.mlp\.experts\S*w13")],
)
def test_a_tensor_that_vllm_does_not_get_stops_the_run(vllm, tmp_path, bucketer, name):
    with patch("milepost.rl.run.Shipment", bucketer), pytest.raises(GuardError, match=name):
        train(tmp_path / "run", *vllm, **SIZES)


@pytest.mark.slow
def test_a_misspelt_option_is_the_users_mistake(vllm, tmp_path):
    recipe = tiny_recipe(tmp_path, *vllm, "rollout.options.max_num_batched=8")
    with (
        pytest.raises(UserError, match="unrecognized arguments: --max-num-batched=8"),
        start_engine(recipe, tmp_path, tmp_path) as engine,
    ):
        next(engine.generate([Request((1,), 0)], Sampling(1, ())))


@pytest.mark.parametrize(
    ("overrides", "message"), [([], "cannot serve on a CPU"), (["rollout.python=nowhere"], "make env-vllm")]
)
def test_a_missing_vllm_is_explained(overrides, message, tmp_path):
    recipe = tiny_recipe(tmp_path, "rollout.engine=vllm", *overrides)
    with pytest.raises(UserError, match=message), start_engine(recipe, tmp_path, tmp_path):
        pass
