"""Whole LoRA runs, and what can be done with their folders."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from peft import AutoPeftModelForCausalLM

from milepost.chain import training
from milepost.chain.freeze import freeze
from milepost.chain.inputs import make_model
from milepost.chain.pins import pin
from milepost.chain.repair import repair
from milepost.errors import UserError
from milepost.loop.saves import Saves
from milepost.maintenance.cleaning import find_spare
from milepost.maintenance.verifying import verify
from milepost.plan import make_plan
from milepost.rl.run import RlJob
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file
from milepost.weights import read_tensors
from milepost.weights.adapter import RECORD
from milepost.weights.export import export
from milepost.weights.generate import generate_model
from milepost.weights.quantize import quantize
from milepost.weights.torch_dist import read_keys
from tests.forked import forked_nodes
from tests.lora.lives import load, scored_by
from tests.models.tiny import tiny_config
from tests.runs import column, tiny_recipe, untimed
from tests.weights.folders import edit_json

pytestmark = pytest.mark.slow

LORA = "lora.rank=4"
SETTINGS = ["train.save_every=2", "train.snapshot_every=2", "algorithm.kl=0.1", "train.offload=true"]
WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"


def recipe_in(results, *settings):
    return tiny_recipe(results.parent, *SETTINGS, *settings, family="qwen3", num_hidden_layers=1)


def train(results, name, *settings):
    run = RunFolder(results / "runs" / "tiny" / name)
    with patch.object(training, "open_nodes", forked_nodes):
        training.train(recipe_in(results, *settings), run.path, results)
    return run


def base_in(results):
    [base] = results.glob("models/generated-*/hf")
    return base


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("lora") / "results", "whole", LORA)


@pytest.fixture
def moved(whole, tmp_path):
    """The results in another place, with nothing left in the first."""
    original = whole.path.parents[2]
    results = shutil.copytree(original, tmp_path / "results", symlinks=True)
    hidden = original.rename(original.with_name("hidden"))
    yield results, RunFolder(results / whole.path.relative_to(original))
    hidden.rename(original)


def test_a_run_leaves_an_adapter_and_a_merged_model(whole):
    assert min(column(whole, "grad_norm")) > 0 and min(column(whole, "kl")[1:]) > 0
    assert max(column(whole, "logprob_gap")) < 1e-5
    merged, base = scored_by(load(whole.model)), scored_by(load(base_in(whole.path.parents[2])))
    assert np.abs(merged - base).max() > 0.01
    found = scored_by(AutoPeftModelForCausalLM.from_pretrained(whole.adapter, dtype="float32"))
    np.testing.assert_allclose(found, merged, atol=1e-5, rtol=0)
    for folder in (whole.checkpoint(3), whole.snapshot(2)):
        assert all(".lora_" in key for key in read_keys(folder)) and not any(folder.rglob("*.safetensors"))
    assert verify(whole)[1] == []


def test_a_killed_run_resumes_bit_for_bit_after_a_move(whole, tmp_path):
    sample = RlJob.sample

    def fail(run, step):
        if step == 3:
            raise KeyboardInterrupt
        return sample(run, step)

    with patch.object(RlJob, "sample", fail), pytest.raises(KeyboardInterrupt):
        train(tmp_path / "first", "broken", LORA)
    resumed = train((tmp_path / "first").rename(tmp_path / "second"), "broken", LORA)
    assert [json.loads(line)["from_step"] for line in resumed.attempts.read_text().splitlines()] == [0, 2]
    assert untimed(resumed) == untimed(whole)
    assert hash_file(resumed.adapter / ADAPTER) == hash_file(whole.adapter / ADAPTER)
    assert hash_file(resumed.model / WEIGHTS) == hash_file(whole.model / WEIGHTS)


def test_a_checkpoint_finds_its_own_base_and_takes_no_other(moved, tmp_path, capsys):
    results, run = moved
    export(run.checkpoint(3), tmp_path / "found")
    assert hash_file(tmp_path / "found" / WEIGHTS) == hash_file(run.model / WEIGHTS)
    base = base_in(results).rename(tmp_path / "base")
    generate_model(tiny_config("qwen3", num_hidden_layers=1), other := results / "other", seed=5)
    for given in (None, other):
        with pytest.raises(UserError, match="needs the weights that it was trained on"):
            export(run.checkpoint(3), tmp_path / "given", given)
    export(run.checkpoint(3), tmp_path / "given", base)
    assert hash_file(tmp_path / "given" / WEIGHTS) == hash_file(run.model / WEIGHTS)
    for folder in (base, run.checkpoint(3) / "hf"):
        edit_json(folder / "config.json", auto_map={"AutoModel": "own.Model"})
    export(run.checkpoint(3), tmp_path / "without code", base)
    assert "lacks own.py" in capsys.readouterr().err
    (base / "own.py").write_text("1 / 0")
    export(run.checkpoint(3), tmp_path / "with code", base)
    assert (tmp_path / "with code" / "own.py").read_text() == "1 / 0"
    record = run.checkpoint(3) / RECORD
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match="has format 2"):
        export(run.checkpoint(3), tmp_path / "later", base)


def test_an_fp8_base_is_merged_as_the_trainer_reads_it(moved, tmp_path):
    results, run = moved
    quantize(base_in(results), fp8 := tmp_path / "fp8")
    record = run.checkpoint(3) / RECORD
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"base": {WEIGHTS: hash_file(fp8 / WEIGHTS)}})
    )
    export(run.checkpoint(3), tmp_path / "merged", fp8)
    name = "model.layers.0.mlp.up_proj.weight"
    found, stored, merged, base = (
        dict(read_tensors(folder)) for folder in (tmp_path / "merged", fp8, run.model, base_in(results))
    )
    dequantised = (stored[name].float() * stored[f"{name}_scale_inv"]).to(base[name].dtype)
    assert found.keys() == merged.keys()
    np.testing.assert_allclose(found[name] - dequantised, merged[name] - base[name], atol=1e-7, rtol=0)


def test_a_checkpoint_is_a_model_and_keeps_its_base_from_clean(moved, tmp_path):
    results, run = moved
    base, expected = base_in(results), hash_file(run.model / WEIGHTS)
    (results / "runs").rename(results / "archive")
    kept = RunFolder(results / "archive" / "tiny" / "whole").checkpoint(3)
    assert [spare.path for spare in find_spare(results)[0]] == [base.parent]
    recipe = pin(recipe_in(results, f"model.source={kept}"), results)
    freeze(recipe, RunFolder(results / "runs" / "next" / "one"))
    assert find_spare(results)[0] == []
    make_model(model := training.Models.of(recipe, results).base)
    assert hash_file(model.hf / WEIGHTS) == expected


def test_a_damaged_adapter_keeps_the_checkpoints_and_is_made_again(moved):
    results, run = moved
    expected = hash_file(run.adapter / ADAPTER)
    assert run.checkpoint(3) in [spare.path for spare in find_spare(results)[0]]
    (run.adapter / ADAPTER).write_bytes(b"torn")
    assert run.checkpoint(3) not in [spare.path for spare in find_spare(results)[0]] and verify(run)[1]
    train(results, "whole", LORA)
    assert hash_file(run.adapter / ADAPTER) == expected and verify(run)[1] == []


def test_the_adapter_follows_the_model_when_the_steps_are_set_back(moved):
    results, run = moved
    train(results, "whole", LORA, "train.steps=2")
    assert run.adapter.resolve().name == run.model.resolve().name == "step2"
    repair(training.RunSteps.of(recipe_in(results, LORA), run, results))
    assert run.adapter.resolve().name == "step3"


def test_only_the_same_adapter_on_the_same_base_branches(moved):
    results, run = moved
    branch, source = f"branch={run.checkpoint(2)}", f"model.source={run.checkpoint(2)}"
    for settings, message in (
        ([branch], "set lora to {rank: 4, alpha: 32, targets: [attention, mlp]}"),
        ([branch, LORA, "lora.alpha=8"], "set lora to"),
        ([source, "keep_optimizer=true"], "out of a LoRA run"),
    ):
        assert message in " ".join(make_plan(recipe_in(results, *settings)).problems)
    branched = train(results, "branched", LORA, branch)
    assert hash_file(branched.adapter / ADAPTER) == hash_file(run.adapter / ADAPTER)

    base = base_in(results)
    made = Manifest.read(base / MANIFEST)
    made.model_copy(update={"outputs": made.outputs | {WEIGHTS: "0" * 64}}).write(base / MANIFEST)
    with pytest.raises(UserError, match="for other weights"):
        Saves(run, None, recipe_in(results).train, base).load(run.checkpoint(2))
