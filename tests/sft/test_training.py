"""SFT against plain transformers, in each layout."""

import json
import random
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from milepost.chain import training
from milepost.chain.folders import Models
from milepost.recipe import load_recipe
from milepost.report.scores import write_report
from milepost.sft.batches import ChatBatches
from milepost.store import RunFolder
from tests.forked import forked_nodes
from tests.runs import column, layout, tiny_settings, untimed, write_recipe
from tests.sft.test_templates import assistant, user

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("sft"), random.Random(0)

    def text():
        return "".join(draw.choices("abcdef ", k=draw.randrange(1, 20))) + "."

    turns = (
        [user(text()), assistant(text(), weight=draw.choice((1, 0.5))), user(text()), assistant(text())]
        for _ in range(20)
    )
    rows = [{"system": "Be brief.", "messages": each[: draw.choice((2, 4))]} for each in turns]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {key: tiny_settings()[key] for key in ("model", "cluster")}
    settings["chats"] = {"source": "chats.jsonl", "batch": 6, "length": 256, "held_out": 0.25}
    # With Adam's usual epsilon, a gradient of 1e-9 that rounds otherwise would move its weight by a tenth of the rate.
    settings["train"] = {
        "steps": 2,
        "lr": 1e-3,
        "epsilon": 1e-5,
        "precision": "fp32",
        "tokens_per_device": 400,
    }
    write_recipe(folder / "sft.yaml", settings)
    return folder


def finetune(folder, name, *overrides):
    with patch.object(training, "open_nodes", forked_nodes):
        training.train(load_recipe(folder / "sft.yaml", overrides), folder / name, folder / "shared")
    return RunFolder(folder / name)


@pytest.fixture(scope="module")
def alone(folder):
    return finetune(folder, "alone")


@pytest.fixture(scope="module")
def plain(folder, alone):
    """The figures and the weights that transformers gives."""
    start = Models.of(load_recipe(alone.recipe), folder / "shared").base.hf
    figures = in_plain_torch(model := AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32), alone)
    model.save_pretrained(folder / "plain")
    return figures, load_file(folder / "plain" / "model.safetensors")


def figures_of(run):
    rows = run.read_metrics()
    return [*(row[name] for row in rows for name in ("loss", "grad_norm")), rows[-1]["validation_loss"]]


def in_plain_torch(model, run):
    """Train transformers' model on a run's batches, one chat at a time, and return what `figures_of` should."""
    groups = [
        {"params": [each], "weight_decay": 0.1 * (each.ndim > 1 and not name.endswith("bias"))}
        for name, each in model.named_parameters()
    ]
    adam = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.98), eps=1e-5)

    def loss_of(batch):
        total = 0
        for example in batch:
            tokens = torch.tensor(example.tokens).long()
            logits = model(tokens[None]).logits[0, example.start - 1 : -1]
            losses = torch.nn.functional.cross_entropy(logits, tokens[example.start :], reduction="none")
            total += losses[example.mask] @ torch.tensor(example.extras["weights"])
        return total / sum(example.extras["weights"].sum() for example in batch)

    figures = []
    with ExitStack() as stack:
        batches = ChatBatches(load_recipe(run.recipe), run, stack)
        for step in range(2):
            adam.zero_grad()
            (loss := loss_of(batches.get("train", step))).backward()
            figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
            adam.step()
        held_out = [
            each for n in range(batches.counts["validation"]) for each in batches.get("validation", n)
        ]
        return [*figures, loss_of(held_out).item()]


@pytest.mark.parametrize(
    "settings",
    [[], [*layout(4, tp=2, cp=2, ep=2), "train.recompute=true"], layout(4, pp=2, vp=2, etp=2)],
    ids=["one process", "TP, CP and EP", "PP, VP, DP and ETP"],
)
def test_two_updates_are_those_of_transformers(folder, alone, plain, settings, request):
    run = finetune(folder, request.node.callspec.id, *settings) if settings else alone
    assert figures_of(run) == pytest.approx(plain[0], rel=1e-5)
    weights, start = (
        load_file(each / "model.safetensors") for each in (run.model, next(folder.glob("shared/models/*/hf")))
    )
    torch.testing.assert_close(weights, plain[1], atol=1e-5, rtol=0)
    assert (weights["lm_head.weight"] - start["lm_head.weight"]).abs().max() > 1e-3


def test_a_stopped_run_resumes_bit_for_bit_and_has_a_report(folder, alone):
    finetune(folder, "stopped", "train.stop_at=1")
    resumed = finetune(folder, "stopped")
    assert untimed(resumed) == untimed(alone) and min(column(alone, "trained_tokens")) > 0
    assert (resumed.model / "model.safetensors").read_bytes() == (
        alone.model / "model.safetensors"
    ).read_bytes()
    assert write_report(resumed.path)[0].startswith("Validation loss fell from")
    assert "&lt;|im_end|&gt;</mark>" in resumed.report.read_text()
