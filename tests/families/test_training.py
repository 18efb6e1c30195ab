"""Every family in the trainer: against transformers, across layouts, with an adapter, in SFT and in RL."""

import os

import numpy as np
import pytest

from milepost.models import Architecture
from milepost.plan.grids import model_problems
from milepost.plan.memory import stages, state_bytes
from milepost.weights import read_tensors
from milepost.weights.convert import convert
from milepost.weights.export import export
from tests.families.folders import UNTRAINED, in_transformers, published, with_code
from tests.lora import lives
from tests.models.tiny import EVERY_FAMILY, PUBLISHED
from tests.ranks import on_ranks
from tests.runs import column, layout, train
from tests.sft.test_training import figures_of, finetune, in_plain_torch
from tests.sft.test_training import folder as chats  # noqa: F401
from tests.trainer.hybrids import run, sequences, settings
from tests.trainer.test_trainer import plain_logprobs
from tests.weights.folders import load

pytestmark = pytest.mark.slow

EXAMPLES = sequences(150, 7, 70, 2)
LIFE = ("update", "update", "weights")


def at_least(*families, of=tuple(PUBLISHED)):
    """Give a slow test the families whose code differs there, or with `MILEPOST_EVERY_FAMILY` all that it suits."""
    return pytest.mark.parametrize("family", of if os.environ.get("MILEPOST_EVERY_FAMILY") else families)


def assert_same(found, expected):
    """Hold losses and gradient norms to 1e-5 of their size, and the weights. `found` may lack the first update."""
    np.testing.assert_allclose(
        found["update"], expected["update"][-len(found["update"]) :], rtol=1e-5, atol=0
    )
    assert found["weights"].keys() == expected["weights"].keys() and found["update"][-1][1] > 0.1
    for name, weight in expected["weights"].items():
        np.testing.assert_allclose(found["weights"][name], weight, atol=2e-5, rtol=0, err_msg=name)


def alone(trainer):
    return [trainer.logprobs([example])[0] for example in EXAMPLES]


def by_stage(trainer):
    """Return whether this stage's tensors are a part of all the tensors, and no more than a part."""
    whole, own = dict(trainer.model.hf_tensors()), dict(trainer.model.stage_tensors())
    return 0 < len(own) < len(whole) and all(tensor.equal(whole[name]) for name, tensor in own.items())


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """Return what makes a family's folder, and trains it in one process."""
    known = {}

    def of(family):
        if family not in known:
            published(family, (folder := tmp_path_factory.mktemp(family)) / "hf")
            convert(folder / "hf", folder / "converted")
            life = ("logprobs", (alone,), "update", ("save", folder / "step1"), *LIFE[1:])
            known[family] = folder, *run(1, folder, EXAMPLES, (settings(), *life))
        return known[family]

    return of


@at_least(*PUBLISHED, "kimi_k2", of=[name for name in EVERY_FAMILY if name != "hyena"])
def test_a_packed_row_equals_its_sequences_alone_and_transformers(one_process, family):
    folder, seen = one_process(family)
    model = in_transformers(folder / "hf")
    expected = np.concatenate([plain_logprobs(model, example) for example in EXAMPLES])
    print(f"{family}: {np.abs(np.concatenate(seen['logprobs']) - expected).max():.2g}")
    for found in (seen["logprobs"], seen["alone"]):
        np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5, rtol=0)


@at_least("deepseek_v3", "qwen3_5", "qwen3_5_moe", "gpt_oss")
def test_each_kind_of_parallelism_equals_one_process(one_process, family):
    """The first layout resumes the one process's checkpoint, and the second reads the Hugging Face files."""
    folder, expected = one_process(family)
    model = Architecture.read(folder / "hf")
    experts = {"ep": 4} if "etp" in model.unsplit else {"ep": 2, "etp": 2}
    wide = settings(tp=2, cp=2, **experts if model.experts else {"sequence": False})
    deep = settings("bridge", {"recompute": True}, pp=2, vp=2)
    assert not [*model_problems(wide, model), *model_problems(deep, model)]
    [found] = run(
        4, folder, EXAMPLES, (wide, ("load", folder / "step1", 1), *LIFE[1:], ("save", folder / "wide"))
    )
    assert_same(found, expected)
    export(folder / "wide", folder / "exported", folder / "hf")
    exported = dict(read_tensors(folder / "exported"))
    assert exported.keys() == {*found["weights"], *UNTRAINED.get(family, ())}
    assert all((exported[name].numpy() == weight).all() for name, weight in found["weights"].items())
    [found] = run(2, folder, EXAMPLES, (deep, *LIFE, (by_stage,)))
    assert_same(found, expected)
    assert found["by_stage"]


@at_least("deepseek_v3", "qwen3_5")
def test_an_adapter_equals_its_merged_model_and_peft(one_process, family):
    folder, _ = one_process(family)
    model = Architecture.read(hf := folder / "hf")
    recipe = lives.recipe_for(folder, *layout(2, tp=2, ep=2 if model.experts else 1))
    seen, _ = on_ranks(2, lives.live, recipe, folder, "lora")
    assert seen["still"] and np.abs(seen["end"] - seen["start"]).max() > 0.1
    merged, adapted = lives.exported(folder / "lora" / "step2", hf)
    for found in map(lives.scored_by, (merged, adapted)):
        np.testing.assert_allclose(found, seen["end"], atol=1e-5, rtol=0)
    written = dict(read_tensors(folder / "lora" / "step2-merged"))
    assert written.keys() == {*seen["sent"], *UNTRAINED.get(family, ())}
    for name, weight in seen["sent"].items():
        np.testing.assert_allclose(weight, written[name], atol=1e-7, rtol=0, err_msg=name)
    assert seen["bytes"]["gradients"] == state_bytes(recipe, stages(recipe, model)[0])["gradients"]


@at_least("qwen3_5")
def test_two_updates_of_sft_are_those_of_transformers(one_process, chats, family):  # noqa: F811
    hf = one_process(family)[0] / "hf"
    finished = finetune(chats, family, f"model.source={hf}", "model.sizes=null")
    expected = in_plain_torch(in_transformers(hf).requires_grad_(), finished)
    assert figures_of(finished) == pytest.approx(expected, rel=1e-5)
    assert load(finished.model).keys() == load(hf).keys()


def two_steps(folder, family, *overrides):
    before, ran = published(family, folder / "model"), with_code(folder / "model")
    replay = f"rollout.routing_replay={bool(Architecture.read(folder / 'model').experts)}"
    usual = [
        f"model.source={folder / 'model'}",
        "model.sizes=null",
        "train.steps=2",
        "guards.logprob_gap=1e-4",
    ]
    finished = train(folder / "run", *usual, replay, *overrides, export=True)
    print(f"{family}: {max(column(finished, 'logprob_gap')):.2g}")
    assert max(column(finished, "logprob_gap")) < 1e-4 and min(column(finished, "grad_norm")) > 0.1
    after = load(finished.model)
    assert after.keys() == before.keys() and not after[name := min(after)].equal(before[name])
    assert all(after[name].equal(before[name]) for name in UNTRAINED.get(family, ()))
    in_transformers(finished.model)
    assert (finished.model / "own.py").is_file() and not ran.exists()


@at_least("qwen3_5_moe", "gpt_oss", of=[name for name in PUBLISHED if name != "moonlight"])
def test_the_local_engine_keeps_up_and_the_export_is_whole(tmp_path, family):
    two_steps(tmp_path, family, "rollout.max_tokens=24")


@at_least("deepseek_v3", of=["glm4_moe", "deepseek_v3"])
def test_sglang_keeps_up(tmp_path, family):
    two_steps(tmp_path, family, "rollout.engine=sglang", "rollout.bucket_mib=0.01")
