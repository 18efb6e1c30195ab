"""`rollout.ahead` above 1. The quick tests stand in for the engines and the trainer, and the others are real."""

import asyncio
import json
import random
from collections import Counter
from contextlib import closing, contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from milepost.concurrency import Tasks
from milepost.errors import GuardError, UserError
from milepost.recipe import load_recipe, run_id
from milepost.recipe.schema import Algorithm
from milepost.rl.loss import PolicyLoss
from milepost.rl.run import RlJob
from milepost.rollout.engine import Completion, Request, Sampling, SessionEngine
from milepost.sharing.bundle import write_bundle
from milepost.trainer.batch import Example
from tests import standin
from tests.runs import column, train
from tests.sharing.test_reproduce import reproduce

AHEAD = ["rollout.ahead=2", "rollout.nodes=1", "logging.rollouts=true"]


class Streaming(standin.Engine, SessionEngine):
    """Each token takes a random time, and comes from whichever weights are loaded then."""

    updates = 0
    generate = SessionEngine.generate

    def load_weights(self):
        super().load_weights()
        self.updates += 1

    def open(self, groups):
        return [self] * len(groups)

    async def complete(self, request, sampling):
        draw, versions = random.Random(request.seed), Counter()
        for _ in range(sampling.max_tokens):
            await asyncio.sleep(draw.choice([0, 0, 0.01]))
            versions[self.updates] += 1
        tokens = draw.choices(range(32, 58), k=sampling.max_tokens)
        return Completion(tokens, np.zeros(len(tokens), np.float32), False, None, tuple(versions.items()))

    def close(self):
        pass


@pytest.fixture
def tiny(tmp_path):
    project = standin.Tiny(tmp_path / "project")
    project.write(
        "sums.jsonl",
        "".join(json.dumps({"question": f"{n}?", "answer": n, "n": n}) + "\n" for n in range(99)),
    )
    with patch.object(standin, "Engine", Streaming):
        yield project


def lines_of(run):
    steps = column(run, "step")
    return {step: [json.loads(line) for line in run.rollout(step).read_text().splitlines()] for step in steps}


def problems_of(run):
    return [line["problem"] for lines in lines_of(run).values() for line in lines[::4]]


def test_one_step_ahead_is_true_and_keeps_its_id():
    ids = [
        run_id(load_recipe("qwen3_235b", [f"rollout.ahead={value}"])) for value in ("true", 1, 2, 0, "false")
    ]
    assert ids[0] == ids[1] != ids[2] != ids[3] == ids[4]
    with pytest.raises(UserError, match="ahead is -1, but should be true, false or a number of steps"):
        load_recipe("qwen3_235b", ["rollout.ahead=-1"])


def test_a_stream_trains_on_the_same_prompts_and_on_no_token_that_is_too_old(tiny):
    plain, run = tiny.go("logging.rollouts=true", "train.steps=8"), tiny.go(*AHEAD, "train.steps=8")
    assert problems_of(run) == problems_of(plain)
    for step, lines in lines_of(run).items():
        assert all(step - 3 <= version < step for line in lines for version, _ in line["versions"])
        assert all(sum(size for _, size in line["versions"]) == len(line["tokens"]) for line in lines)
    assert max(column(run, "max_staleness")) == 2 and run.read_metrics()[1]["eval/held"] is not None
    assert (
        "depends on timing" in run.report.read_text() and "depends on timing" not in plain.report.read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("further", [[], ["algorithm.resample=2", "algorithm.retire_after=1"]], ids=len)
def test_a_resumed_stream_neither_skips_nor_repeats_a_prompt(tiny, further):
    settings = [*AHEAD, "train.steps=8", "rollout.samples=4", *further]
    tiny.edit("part.py", 4)  # A sixth of the samples are right, so about half of the groups are dropped.
    for time in (3, 4):
        with pytest.raises(standin.Killed):
            tiny.go(*settings, reach=standin.fail_at("train", time))
    drawn = problems_of(tiny.go(*settings))
    order = problems_of(
        tiny.go("logging.rollouts=true", "train.steps=40", "train.eval_every=null", "train.save_every=40")
    )
    assert sorted(drawn) == sorted(order[: len(drawn)]) and (len(drawn) > 16) == bool(further)


def test_reproduce_says_that_a_stream_depends_on_timing(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bundle(tiny.go(*AHEAD).path, tmp_path / "paper.zip")
    result = reproduce("--yes", f"--model={tiny.path / 'base'}")
    assert result.exit_code == 0 and "The result depends on timing" in result.stdout, result.exception


def test_the_gap_is_of_current_tokens_and_the_weights_are_of_all():
    logprobs = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True)
    extras = {
        "advantage": 1.0,
        "rollout": np.float32([-1.5, -2.0, -3.25]),
        "current": np.array([False, True, True]),
    }
    sums = PolicyLoss(Algorithm(tis=True), 1.0, 1, 3)(
        logprobs, torch.zeros(3), Example(np.arange(4), 1, extras)
    )
    assert (sums["logprob_gap"], sums["current"], sums["gaps"].sum()) == (0.25, 2, 2)
    assert sums["loss"].item() == pytest.approx(-(np.exp(0.5) + 1 + np.exp(0.25)) / 3)


@contextmanager
def a_response_across_the_first_update(tokens):
    """Start a long response before the weights are sent, and hold each part of it against the trainer's weights."""
    send, seen = RlJob.send_weights, []

    def send_in_mid_response(run):
        if seen:
            return send(run)
        heat, routes = run.recipe.rollout.temperature, run.recipe.rollout.routing_replay

        async def ask(session, seed, length):
            with closing(session):
                return await session.complete(
                    Request((1, 2, 3), seed), Sampling(length, (), heat, routes=routes)
                )

        asked = iter(Tasks(lambda: map(ask, run.engines.open([0] * 4), range(4), [tokens] * 3 + [2])))
        while next(asked)[0] != 3:  # The long ones have then begun too.
            pass
        send(run)
        for _, completion in asked:
            [found] = run.trainer.logprobs([Example(np.int32([1, 2, 3, *completion.tokens]), 3)], heat)
            seen.append((completion.versions, np.abs(found - completion.logprobs)))
        return None

    with patch.object(RlJob, "send_weights", send_in_mid_response):
        yield
    crossing = [each for each in seen if len(each[0]) > 1]  # SGLang may have ended one early.
    assert crossing
    for ((old, before), (new, _)), gaps in crossing:
        print(f"After {before} of {len(gaps)} tokens, the gap is at most {gaps[before:].max():.1e}.")
        assert new == old + 1 and gaps[before:].max() < 1e-4 < 1e-2 < gaps[:before].max()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "sglang"])
def test_a_response_goes_on_with_the_new_weights(tmp_path, engine):
    settings = [*AHEAD, f"rollout.engine={engine}", "train.lr=1e-2", "guards.logprob_gap=1e-4"]
    with a_response_across_the_first_update(120):
        run = train(
            tmp_path / "run",
            *settings,
            "rollout.routing_replay=true",
            "rollout.prompts=2",
            num_hidden_layers=2,
        )
    assert max(column(run, "max_staleness")) == 2 and min(column(run, "grad_norm")) > 0.1


@pytest.mark.slow
def test_episodes_with_tools_stream_too(tmp_path):
    settings = [
        "tools=[calculator]",
        "environment=milepost.rehearsal.two_turns:play",
        "prompt.template_file=chatml",
    ]
    settings += [
        "rollout.max_tokens=64",
        "rollout.max_turn_tokens=6",
        "rollout.prompts=2",
        "guards.logprob_gap=1e-4",
    ]
    run = train(
        tmp_path / "run", *AHEAD, *settings, family="qwen3", num_hidden_layers=1, max_position_embeddings=1024
    )
    assert column(run, "turns") == [2] * 3 and column(run, "max_staleness") == [0, 1, 2]


@pytest.mark.slow
def test_an_engine_that_misses_an_update_is_noticed_although_no_token_is_current(tmp_path):
    def miss_it_once_all_is_sampled(run):
        for rollout in run.stream.rollouts.values():
            rollout.result()
        run.engines.updates += 1

    with (
        patch.object(RlJob, "send_weights", miss_it_once_all_is_sampled),
        pytest.raises(GuardError, match="At step 2 the engine's"),
    ):
        train(tmp_path / "run", *AHEAD, "train.lr=1e-2", "guards.logprob_gap=1e-4", family="qwen3")
