"""Training on episodes of three turns, with a tool of random delay between them."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from milepost.data import Chat, read_problems
from milepost.environments import Episode
from milepost.environments.player import Player
from milepost.errors import GuardError
from milepost.recipe.frozen import read_frozen
from milepost.weights import read_tensors
from tests.environments import own
from tests.rl.test_resume import interrupt
from tests.runs import column, layout, sampled, train, untimed

pytestmark = pytest.mark.slow

TURNS = [
    f"tools=[{own.__file__}:fickle]",
    f"environment={own.__file__}:three_turns",
    "prompt.template_file=chatml",
    "model.sizes.max_position_embeddings=1024",
    "rollout={prompts: 2, samples: 4, max_tokens: 120, max_turn_tokens: 6, routing_replay: true}",
    "train.tokens_per_device=1024",
    "algorithm.average=token",
    "guards.logprob_gap=1e-4",
]


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(tmp_path_factory.mktemp("turns") / "run", *TURNS, "train.steps=1", export=True)


def test_two_updates_equal_plain_torch_on_the_sampled_tokens(one_process):
    [hf] = (one_process.path.parent / "shared" / "models").glob("*/hf")
    recipe = read_frozen(one_process)
    chat = Player(recipe, Chat(hf, recipe.prompt), None).chat
    prompts = {problem.id: chat.encode(problem) for problem in read_problems(one_process.problems)}
    episodes = [json.loads(line) for line in one_process.rollout(1).read_text().splitlines()]
    rewards = torch.tensor([episode["reward"] for episode in episodes]).view(2, 4)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    model = AutoModelForCausalLM.from_pretrained(hf, dtype=torch.float32)
    model.model.embed_tokens.padding_idx, routes = None, {}

    def logprobs(index):
        """Later passes replay the first one's experts."""
        episode, hooks = episodes[index], []
        for number, layer in enumerate(model.model.layers):

            def replay(router, _, output, key=(index, number)):
                weights = output[0].softmax(-1).gather(1, experts := routes.setdefault(key, output[2]))
                return output[0], weights / weights.sum(-1, keepdim=True), experts

            hooks.append(layer.mlp.gate.register_forward_hook(replay))
        prompt, response = prompts[episode["problem"]], episode["tokens"]
        logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
        for hook in hooks:
            hook.remove()
        every = logits.log_softmax(-1)[range(len(response)), response]
        return torch.cat([every[begin:end] for begin, end in episode["sampled"]])

    old = [logprobs(index).detach() for index in range(8)]
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == m], "weight_decay": 0.1 * m}
        for m in (1, 0)
    ]
    adam, losses, norms = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98)), [], []
    for share in (range(4), range(4, 8)):
        ratios = {i: (logprobs(i) - old[i]).exp() for i in share}
        loss = torch.cat(
            [torch.max(-advantages[i] * r, -advantages[i] * r.clamp(0.8, 1.2)) for i, r in ratios.items()]
        ).mean()
        adam.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        adam.step()
    [metrics] = one_process.read_metrics()
    assert (metrics["turns"], metrics["length"]) == (3, np.mean(list(map(len, old)))) and min(norms) > 0.1
    assert metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert metrics["grad_norm"] == pytest.approx(np.mean(norms), rel=1e-5)
    assert metrics["reward"] == pytest.approx(metrics["reward/correct"] + metrics["reward/noise"])


@pytest.mark.parametrize("parallel", [{"tp": 2, "pp": 2}, {"cp": 2, "ep": 4}], ids=str)
def test_a_layout_equals_one_process(one_process, parallel):
    folder = one_process.path.with_name("-".join(parallel))
    run = train(folder, *TURNS, "train.steps=1", *layout(4, **parallel), export=True)
    assert sampled(run) == sampled(one_process)
    for name in ("loss", "grad_norm"):
        assert column(run, name) == pytest.approx(column(one_process, name), rel=1e-5, abs=1e-6)
    expected = dict(read_tensors(one_process.model))
    assert all((weight - expected[name]).abs().mean() < 1e-6 for name, weight in read_tensors(run.model))


def test_a_wrong_mask_is_noticed(one_process):
    mask = Episode.mask.fget
    with (
        patch.object(Episode, "mask", property(lambda each: np.roll(mask(each), 1))),
        pytest.raises(GuardError),
    ):
        train(one_process.path.with_name("wrong"), *TURNS)


@pytest.mark.parametrize(
    "further", [[], ["rollout.ahead=true", "rollout.nodes=1", "guards.logprob_gap=null"]], ids=len
)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, further):
    settings = [*TURNS, "train.save_every=1", "rollout.options.batch_size=5", *further]
    interrupt(tmp_path / "killed", *settings, at=3)
    killed, whole = train(tmp_path / "killed", *settings), train(tmp_path / "whole", *settings)
    assert untimed(killed) == untimed(whole) and sampled(killed) == sampled(whole)


def test_sglang_keeps_up_over_three_turns(one_process):
    run = train(one_process.path.with_name("sglang"), *TURNS, "train.steps=2", "rollout.engine=sglang")
    assert column(run, "turns") == [3, 3] and max(column(run, "logprob_gap")) < 1e-4
    assert min(column(run, "grad_norm")) > 0.1
