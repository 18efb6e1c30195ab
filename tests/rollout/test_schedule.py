"""The local engine over several turns: what it computes, and that the clock has no say in it."""

import asyncio
import random
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from milepost.concurrency import as_finished
from milepost.rollout.engine import Request, Sampling
from milepost.rollout.local import schedule
from milepost.rollout.local.engine import LocalEngine
from milepost.rollout.local.passes import Alone
from milepost.rollout.start import start_engine
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.runs import tiny_recipe

SAMPLING = Sampling(40, tuple(range(0, 320, 16)))


def converse(engine, delay):
    """Return each of 14 episodes' three turns, as (prompt, completion)."""

    async def episode(session, number):
        tokens, turns = (1, 2, 3, *range(10, 11 + number // 2 * 3)), []
        with closing(session):
            for turn in range(3):
                turns.append(
                    (
                        tokens,
                        said := await session.complete(Request(tokens, number + 100 * turn, True), SAMPLING),
                    )
                )
                await asyncio.sleep(delay())
                tokens = (*tokens, *said.tokens, *range(5, 6 + number % 4))
        return turns

    found = dict(as_finished(lambda: map(episode, engine.open([n // 2 for n in range(14)]), range(14))))
    return [turn for number in range(14) for turn in found[number]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "mistral", "deepseek_v3", "nemotron", "qwen3_5_text", "gpt_oss"]
)
def test_turns_equal_one_plain_pass_whenever_they_arrive_and_no_token_is_computed_twice(tmp_path, family):
    exact = {"chunk_size": 512, "time_step_min": 0.0} if family == "nemotron" else {"num_hidden_layers": 2}
    generate_model(tiny_config(family, **exact), tmp_path / "model")
    with start_engine(tiny_recipe(tmp_path, "rollout.options.batch_size=6"), tmp_path / "model") as engine:
        read = []
        embedding = engine.engines[0].target.model.get_input_embeddings()
        embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
        prompt = converse(engine, lambda: 0)
        computed, late = sum(read), converse(engine, lambda: random.SystemRandom().random() / 20)
    assert computed <= sum(len(tokens) + len(said.tokens) - 1 for tokens, said in prompt[2::3])
    assert [said.logprobs.tobytes() for _, said in late] == [said.logprobs.tobytes() for _, said in prompt]
    assert_plain(tmp_path / "model", prompt)


def test_a_long_wait_for_an_episode_is_explained(monkeypatch):
    async def wait():
        warned = asyncio.Future()
        monkeypatch.setattr(schedule, "warn", warned.set_result)
        with closing(schedule.Schedule(None, 4).open()):
            return await asyncio.wait_for(warned, 10)

    monkeypatch.setattr(schedule, "PATIENCE_SECONDS", 0.01)
    assert "semaphore" in dict(as_finished(lambda: [wait()]))[0]


def assert_plain(folder, turns):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    for tokens, said in turns:
        logits = model(torch.tensor([[*tokens, *said.tokens[:-1]]])).logits[0, len(tokens) - 1 :]
        np.testing.assert_allclose(
            said.logprobs, logits.log_softmax(-1)[range(len(logits)), said.tokens], atol=2e-5
        )


@pytest.mark.parametrize(
    ("family", "sizes", "alone"),
    [
        ("gpt2", {}, False),
        (
            "gemma3_text",
            {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
            False,
        ),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"]},
            True,
        ),
    ],
)
def test_a_family_that_is_only_evaluated_is_decoded_rightly_too(tmp_path, family, sizes, alone):
    common = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        family, vocab_size=320, num_key_value_heads=2, initializer_range=0.1, **common, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    engine, requests = (
        LocalEngine(tmp_path, "fp32", "cpu", 1),
        [Request((1, 2, *range(9, 10 + n)), n) for n in range(4)],
    )
    assert isinstance(engine.batch.passes, Alone) == alone
    assert_plain(
        tmp_path, zip((each.prompt for each in requests), engine.decode(requests, SAMPLING), strict=True)
    )
