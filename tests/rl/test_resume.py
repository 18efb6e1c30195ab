"""An interrupted run ends as an uninterrupted one does, bit for bit."""

import json
import shutil
from unittest.mock import patch

import pytest

from milepost.errors import UserError
from milepost.maintenance.verifying import verify
from milepost.rl.run import RlJob
from milepost.store import MANIFEST, Manifest
from tests.runs import column, layout, sampled, train, untimed

pytestmark = pytest.mark.slow

FOUR = ["train.steps=4", "train.save_every=2"]


def weights(run):
    outputs = Manifest.read(run.model / MANIFEST).outputs
    return {name: value for name, value in outputs.items() if name.endswith(".safetensors")}


def interrupt(folder, *settings, at):
    """Every worker is killed at the start of a step."""
    sample = RlJob.sample

    def fail(run, step):
        if step == at:
            raise KeyboardInterrupt
        return sample(run, step)

    with patch.object(RlJob, "sample", fail), pytest.raises(KeyboardInterrupt):
        train(folder, *settings)


@pytest.fixture
def eight_problems(tmp_path):
    rows = [{"problem": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(8)]
    (tmp_path / "eight.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.source={tmp_path}/eight.jsonl"


@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=bf16", "train.offload_optimizer=true", "rollout.fp8=true", *layout(2, ep=2)],
        ["train.schedule=cosine", "train.warmup=1", "algorithm.kl=0.1", "train.async_save=true"],
        ["rollout.ahead=true", "rollout.nodes=1", "algorithm.tis=true", "rollout.routing_replay=true"],
        [
            "algorithm.resample=2",
            "algorithm.group_filter=tests.rl.own:keep_some",
            "megatron.hidden_dropout=0.1",
        ],
    ],
    ids=["offloaded optimiser", "decaying rate and a reference", "sampling ahead", "resampling and dropout"],
)
def test_resuming_equals_not_stopping(tmp_path, eight_problems, settings):
    """With 4 prompts a step, the checkpoint of step 2 is at the end of an epoch."""
    settings = [*FOUR, eight_problems, "guards.logprob_gap=null", *settings]
    whole = train(tmp_path / "whole", *settings, export=True)
    interrupt(tmp_path / "broken", *settings, at=4)
    resumed = train(tmp_path / "broken", *settings, export=True)
    assert [json.loads(line)["from_step"] for line in resumed.attempts.read_text().splitlines()] == [0, 2]
    assert column(resumed, "step") == [1, 2, 3, 4]
    assert min(column(whole, "grad_norm")) > 0
    assert untimed(resumed) == untimed(whole)
    assert weights(resumed) == weights(whole)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("resume") / "run", *FOUR, "train.snapshot_every=3", export=True)


def copy_of(finished, name):
    return shutil.copytree(finished.path, finished.path.with_name(name), symlinks=True)


@pytest.mark.parametrize("fault", ["flipped", "missing", "torn"])
def test_a_bad_checkpoint_falls_back_to_the_one_before(finished, fault, capfd):
    folder = copy_of(finished, fault)
    for name in ("models", "trained"):
        shutil.rmtree(folder / name)
    [shard] = (folder / "checkpoints" / "step4").glob("*.distcp")
    if fault == "flipped":
        content = bytearray(shard.read_bytes())
        content[len(content) // 2] ^= 1
        shard.write_bytes(content)
    else:
        (shard if fault == "missing" else shard.with_name(MANIFEST)).unlink()
    again = train(folder, *FOUR, export=True)
    assert "Resuming after step 2" in capfd.readouterr().err
    assert untimed(again) == untimed(finished)
    assert weights(again) == weights(finished)


def test_with_no_whole_checkpoint_nothing_starts_over(finished):
    folder = copy_of(finished, "ruined")
    for shard in folder.glob("checkpoints/*/*.distcp"):
        shard.unlink()
    with pytest.raises(UserError, match=r"No checkpoint in .* is whole"):
        train(folder, "train.steps=5")
    assert (folder / "metrics.jsonl").read_text() == finished.metrics.read_text()


def test_more_steps_continue_and_keep_the_earlier_model(finished):
    longer = train(
        copy_of(finished, "longer"), "train.steps=6", "train.save_every=1", *layout(2, tp=2), export=True
    )
    assert untimed(longer)[:4] == untimed(finished)
    assert (longer.saved_steps(), longer.snapshot_steps()) == ([5, 6], [3])
    assert longer.model.resolve() == longer.export(6)
    assert (longer.export(4) / MANIFEST).exists()
    with pytest.raises(UserError, match="has not kept step 2"):
        train(longer.path, "train.steps=2")


def test_a_folder_refuses_another_run(finished):
    with pytest.raises(UserError, match=r"holds another run: train.lr was 0.001 and is 0.002"):
        train(finished.path, *FOUR, "train.lr=2e-3")


def test_a_branch_has_its_parents_optimiser_and_place(finished):
    branch = [*FOUR, f"branch={finished.checkpoint(2)}"]
    same = train(finished.path.with_name("same"), *branch, export=True)
    assert untimed(same) == untimed(finished)
    assert weights(same) == weights(finished)
    faster = train(finished.path.with_name("faster"), *branch, "train.lr=3e-3")
    assert sampled(faster)[0] == sampled(finished)[2]
    assert column(faster, "lr") == [1e-3, 1e-3, 3e-3, 3e-3]
    with pytest.raises(UserError, match="has no optimiser"):
        train(finished.path.with_name("bare"), *FOUR, f"branch={finished.snapshot(3)}")


def test_verify_finds_a_changed_file(finished):
    count, faults = verify(finished)
    assert count > 20 and faults == []
    copy = type(finished)(copy_of(finished, "edited"))
    copy.problems.write_text(copy.problems.read_text().replace("2", "3", 1))
    assert verify(copy)[1] == [f"{copy.problems} has changed"]
