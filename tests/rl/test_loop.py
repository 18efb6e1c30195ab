"""The loop's options and guards."""

import json
from unittest.mock import patch

import pytest

from milepost.errors import GuardError, UserError
from milepost.rollout.buckets import Bucketer
from milepost.rollout.local import fleet
from milepost.store import RunFolder
from tests.runs import column, train

pytestmark = pytest.mark.slow


def lines(run, step):
    return [json.loads(line) for line in run.rollout(step).read_text().splitlines()]


def test_stale_weights_exceed_the_gap_and_stop_the_run(tmp_path):
    with (
        patch.object(fleet.LocalFleet, "load_weights"),
        pytest.raises(GuardError, match=r"At step 2 .* differ by"),
    ):
        train(tmp_path / "run", "guards.logprob_gap=1e-4")
    run = RunFolder(tmp_path / "run")
    first, second = column(run, "logprob_gap")
    assert first < 1e-5 and second > 1e-2
    assert run.saved_steps() == []
    assert "differ by" in json.loads(run.progress.read_text())["failure"]


class Lossy(Bucketer):
    def buckets(self, tensors):
        return super().buckets(
            item for item in tensors if item[0] != "model.layers.2.mlp.experts.5.up_proj.weight"
        )


def test_a_dropped_tensor_stops_the_run_whatever_the_gap(tmp_path):
    with (
        patch("milepost.rl.run.Shipment", Lossy),
        pytest.raises(GuardError, match=r"lacks model.layers.2.mlp.experts.5.up"),
    ):
        train(tmp_path / "run", "guards.logprob_gap=null")


def test_a_gradient_that_is_not_finite_is_never_saved(tmp_path):
    with pytest.raises(GuardError, match="gradient norm nan"):
        train(tmp_path / "run", "algorithm.policy_loss=tests.rl.own:explode", "train.save_every=1")
    run = RunFolder(tmp_path / "run")
    assert column(run, "grad_norm") == [None]
    assert run.saved_steps() == []


def test_a_run_with_no_signal_stops_and_says_why(tmp_path):
    with pytest.raises(GuardError, match=r"for 2 steps .* Every reward was 0\. \d+ of 32 responses"):
        train(tmp_path / "run", "reward=gsm8k", "guards.steps_without_signal=2")


def test_resampling_replaces_groups_with_equal_rewards(tmp_path):
    run = train(tmp_path / "run", "reward=tests.rl.own:rarely", "algorithm.resample=8", "train.steps=2")
    for step, metrics in enumerate(run.read_metrics(), 1):
        trained = [row for row in lines(run, step) if row["trained"]]
        assert len(trained) == metrics["signal"] == 16
    assert len(lines(run, 1) + lines(run, 2)) > 32 and max(column(run, "equal_groups")) > 0
    assert not {row["problem"] for row in lines(run, 1)} & {row["problem"] for row in lines(run, 2)}


def test_own_advantage_and_loss_are_used(tmp_path):
    own = ["algorithm.advantage=tests.rl.own:best_only", "algorithm.policy_loss=tests.rl.own:reinforce"]
    [metrics] = train(tmp_path / "run", *own, "train.steps=1", "train.updates=1").read_metrics()
    # A quarter of the samples count, each with minus its mean log-probability, which is near the entropy.
    assert metrics["signal"] == 4
    assert metrics["loss"] == pytest.approx(metrics["entropy"] / 4, rel=0.1)
    with pytest.raises(UserError, match=r"returned shape \[\], not a tensor with a loss for each token"):
        train(tmp_path / "wrong", "algorithm.policy_loss=tests.rl.own:scalar")


def test_the_length_penalty_gives_a_signal_of_its_own(tmp_path):
    settings = ["reward=gsm8k", "train.steps=1", "rollout.max_tokens=100", "algorithm.overlong={tokens: 100}"]
    [metrics] = train(tmp_path / "run", *settings).read_metrics()
    assert metrics["reward"] == 0 and metrics["cut_share"] < 1
    assert metrics["signal"] > 0 and metrics["grad_norm"] > 0


def test_evaluation_and_wandb_follow_the_run_across_a_restart(tmp_path):
    settings = [
        "train.eval_every=2",
        "eval.sums={source: arithmetic, max_tokens: 2}",
        "logging.wandb.project=test",
    ]
    train(tmp_path / "run", *settings, "train.steps=2")
    run = train(tmp_path / "run", *settings, "train.steps=4")
    assert ["eval/sums" in row for row in run.read_metrics()] == [False, True, False, True]
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert all(b"logprob_gap" in file.read_bytes() for file in files)
