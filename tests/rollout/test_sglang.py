"""Real SGLang servers on the CPU, fed by a sharded Megatron trainer."""

import os
import signal
import socket
from contextlib import ExitStack
from unittest.mock import patch

import httpx
import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from milepost.errors import GuardError, MilepostError, UserError
from milepost.rollout.buckets import Bucket, Bucketer
from milepost.rollout.engine import Request, Sampling
from milepost.rollout.sglang.engine import Server
from milepost.rollout.sglang.fleet import SGLangFleet
from milepost.rollout.start import start_engine
from milepost.trainer.batch import Example
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.runs import column, layout, sampled, tiny_recipe, train
from tests.trainer.test_trainer import plain_logprobs

pytestmark = pytest.mark.slow

SGLANG = [
    "rollout.engine=sglang",
    "rollout.routing_replay=true",
    "rollout.bucket_mib=0.2",
    "guards.logprob_gap=1e-4",
]
COLOCATED = [*SGLANG, *layout(2, tp=2, ep=2), "rollout.engine_devices=2"]
# Two nodes of one device train, and two more hold an engine each.
DISAGGREGATED = [*SGLANG, "cluster.nodes=2", "parallel.pp=2", "rollout.nodes=2"]


def assert_learning_in_step(run):
    assert len(column(run, "logprob_gap")) == 3 and max(column(run, "logprob_gap")) < 1e-4
    assert min(column(run, "grad_norm")) > 0.1
    assert all(len({tuple(tokens) for tokens in step}) == 16 for step in sampled(run))


def test_colocated_engines_keep_up_and_keep_others_out(tmp_path):
    seen, generate = {}, SGLangFleet.generate

    def look(fleet, *arguments):
        [server] = fleet.servers
        seen["key"] = server.client.key
        routes = ("/generate", "/update_weights_from_tensor", "/release_memory_occupation")
        seen["answers"] = {httpx.post(server.client.url + route, json={}).status_code for route in routes}
        family = [leader := psutil.Process(server.pids[0]), *leader.children(recursive=True)]
        seen["family"], seen["command"] = family, " ".join(leader.cmdline())
        seen["listening"] = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
        return generate(fleet, *arguments)

    with patch.object(SGLangFleet, "generate", look):
        run = train(tmp_path / "run", *COLOCATED, "rollout.options.log_level=info")
    assert_learning_in_step(run)
    assert seen["answers"] == {401}
    assert seen["listening"] == {"127.0.0.1"}
    log = (run.logs / "engine0.log").read_text()
    assert "(hidden)" in log and seen["key"] not in log + seen["command"]
    assert not psutil.wait_procs(seen["family"], timeout=10)[1]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sglang") / "run", *DISAGGREGATED)


def test_engines_on_their_own_nodes_keep_up(undisturbed):
    assert_learning_in_step(undisturbed)


def test_an_engine_killed_in_a_rollout_costs_no_sample(undisturbed, capfd):
    generate, killed = SGLangFleet._generate, []

    async def kill_after_the_first_sample(fleet, *arguments):
        completion = await generate(fleet, *arguments)
        if fleet.updates == 2 and not killed:
            killed.append(os.kill(fleet.servers[1].pids[0], signal.SIGKILL))
        return completion

    # Few requests at a time, so that some are unfinished at the kill.
    with (
        patch.object(SGLangFleet, "_generate", kill_after_the_first_sample),
        patch("milepost.rollout.sglang.fleet.CONCURRENT_REQUESTS", 2),
    ):
        run = train(undisturbed.path.with_name("killed"), *DISAGGREGATED)
    messages = capfd.readouterr().err
    assert "did not answer /generate" in messages and "Restarting engine 1" in messages
    assert_learning_in_step(run)
    assert sampled(run) == sampled(undisturbed)


class Misnamed(Bucketer):
    """Past our own accounting, one tensor gets a name that SGLang answers "Success" to, and drops."""

    def buckets(self, tensors):
        for bucket in super().buckets(tensors):
            named = bucket.unpack().items()
            yield Bucket.pack(
                (name.replace("2.mlp.experts.5.up", "2.mlp.experts.5.upper"), t) for name, t in named
            )


def test_a_tensor_that_sglang_drops_stops_the_run(tmp_path):
    with (
        patch("milepost.rl.run.Shipment", Misnamed),
        pytest.raises(GuardError, match=r"layers\.2\.mlp\.experts\.w13"),
    ):
        train(tmp_path / "run", "rollout.engine=sglang", "guards.logprob_gap=null")


def test_a_misspelt_option_is_the_users_mistake(tmp_path):
    with pytest.raises(UserError, match=r"unrecognized arguments: --chunked-prefill=8"):
        train(tmp_path / "run", "rollout.engine=sglang", "rollout.options.chunked_prefill=8")


def test_an_engine_that_cannot_listen_ends_the_run_with_the_cause(tmp_path):
    """By then its scheduler runs, and Python would wait for that for ever."""
    start = Server._programs

    def take_the_port(server, recipe, folder, site):
        taken.enter_context(socket.create_server((site.addresses[0], site.ports[0])))
        return start(server, recipe, folder, site)

    with (
        ExitStack() as taken,
        patch.object(Server, "_programs", take_the_port),
        pytest.raises(MilepostError, match=r"(?s)stopped while starting.*address already in use"),
    ):
        train(tmp_path / "run", "rollout.engine=sglang", "cluster.timeout_minutes=4")


YARN = {"max_position_embeddings": 32, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}


def assert_long_prompts_fill_the_context(engine, folder):
    """The model has YARN, so its context is 64."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    requests = [Request(tuple(range(1, length + 1)), 0) for length in (10, 60, 63)]
    found = dict(engine.generate(requests, Sampling(8, (), context=64)))
    assert [(len(found[index].tokens), found[index].cut) for index in range(3)] == [
        (8, True),
        (4, True),
        (1, True),
    ]
    for index, request in enumerate(requests):
        example = Example(np.array([*request.prompt, *found[index].tokens]), len(request.prompt))
        np.testing.assert_allclose(found[index].logprobs, plain_logprobs(model, example), atol=1e-4)


@pytest.mark.parametrize("engine", ["sglang", "local"])
def test_a_long_prompt_shortens_its_own_response_under_yarn(tmp_path, engine):
    generate_model(tiny_config("qwen3", **YARN), tmp_path / "model")
    with start_engine(
        tiny_recipe(tmp_path, f"rollout.engine={engine}"), tmp_path / "model", tmp_path
    ) as started:
        assert_long_prompts_fill_the_context(started, tmp_path / "model")
