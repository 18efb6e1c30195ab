"""Every parallel layout trains as one process does."""

import pytest

from tests.runs import column, layout, sampled, train

pytestmark = pytest.mark.slow

# Clips tight enough to act, so that the second update differs between the two.
ALGORITHMS = {
    "grpo": ["algorithm.name=grpo", "algorithm.clip=0.05", "algorithm.average=token", "algorithm.kl=0.05"],
    "gspo": ["algorithm.name=gspo", "algorithm.clip=0.02"],
}
LAYOUTS = {
    "tp": layout(2, tp=2),
    "pp": layout(2, pp=2),
    "uneven pp": layout(2, pp=2, last_stage=1),
    "virtual pp": layout(2, pp=2, vp=2),
    "cp": layout(2, cp=2),
    "ep": layout(2, ep=2),
    "expert tp": layout(2, etp=2),
    "dp": layout(2),
    "recompute and chunks": ["train.recompute=true", "train.logprob_chunk=5", "train.tokens_per_device=4096"],
    "tp 2, pp 2, ep 2": layout(4, tp=2, pp=2, ep=2),
    "tp 2, cp 2, ep 4": layout(4, tp=2, cp=2, ep=4),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def alone(folder):
    return {name: train(folder / name, *settings) for name, settings in ALGORITHMS.items()}


def assert_same(run, reference):
    assert sampled(run) == sampled(reference)
    for name in ("loss", "grad_norm", "entropy"):
        assert column(run, name) == pytest.approx(column(reference, name), abs=1e-4, rel=0), name
    assert max(column(run, "logprob_gap")) < 1e-4


def test_the_comparison_can_fail(alone):
    grpo, gspo = alone["grpo"], alone["gspo"]
    for run in (grpo, gspo):
        assert min(column(run, "grad_norm")) > 0.1
        assert min(map(abs, column(run, "loss"))) > 2e-4
        assert 0 < max(column(run, "clip_fraction")) < 1
    assert sampled(grpo)[0] == sampled(gspo)[0]
    assert sampled(grpo)[-1] != sampled(gspo)[-1]


# GSPO differs only in taking a response as a whole, so it meets the layouts that cut responses or batches.
CUTTING = ("cp", "dp", "recompute and chunks", "tp 2, pp 2, ep 2", "tp 2, cp 2, ep 4")
# These recur in a mix or under GSPO.
RECURRING = ("tp", "pp", "cp", "ep", "dp", "recompute and chunks")
CASES = [
    *(pytest.param(name, "grpo", marks=pytest.mark.long if name in RECURRING else ()) for name in LAYOUTS),
    *((name, "gspo") for name in CUTTING),
]


@pytest.mark.parametrize(("name", "algorithm"), CASES)
def test_a_mixture_trains_as_in_one_process(folder, alone, name, algorithm):
    run = train(folder / f"{algorithm} {name}", *ALGORITHMS[algorithm], *LAYOUTS[name])
    assert_same(run, alone[algorithm])


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {"tie_word_embeddings": True, "vocab_size": 321}, layout(4, tp=2, pp=2)),
        ("qwen2", {}, [*layout(2, tp=2, sequence="false"), "model.load=bridge"]),
        ("qwen3", {"tie_word_embeddings": True}, [*layout(4, cp=2, pp=2), "model.load=bridge"]),
    ],
    ids=["tied llama with a padded vocabulary", "qwen2 without sequence parallelism", "tied qwen3"],
)
def test_a_dense_model_trains_as_in_one_process(tmp_path, family, sizes, settings):
    common = ["algorithm.entropy=0.01", "rollout.temperature=0.7"]
    reference = train(tmp_path / "alone", *common, family=family, **sizes)
    assert_same(train(tmp_path / "split", *common, *settings, family=family, **sizes), reference)


def test_replayed_routes_are_sliced_for_every_rank(folder, alone):
    """The second update would choose other experts, so replay shows in the result."""
    replay = [*ALGORITHMS["gspo"], "rollout.routing_replay=true"]
    reference = train(folder / "replay alone", *replay)
    assert column(reference, "grad_norm")[0] != pytest.approx(column(alone["gspo"], "grad_norm")[0], abs=1e-2)
    split = [*layout(8, tp=2, cp=2, pp=2, vp=2, ep=2), "train.recompute=true"]
    assert_same(train(folder / "replay", *replay, *split), reference)


def test_overlapped_communication_changes_nothing(folder, alone):
    overlap = ["megatron.overlap_grad_reduce=true", "megatron.overlap_param_gather=true"]
    assert_same(train(folder / "overlap", *ALGORITHMS["grpo"], *layout(2), *overlap), alone["grpo"])


@pytest.mark.parametrize("backward", [False, True], ids=["skipped", "computed"])
def test_zero_advantages_give_a_zero_gradient(tmp_path, backward):
    """An auxiliary balance loss would show here. Every rank must still join the collectives."""
    (tmp_path / "own.py").write_text(
        "def loss(new, old, advantage):\n    return -advantage * (new - old).exp()\n"
    )
    own = [f"algorithm.policy_loss={tmp_path}/own.py:loss"] if backward else []
    run = train(tmp_path / "run", "reward=gsm8k", "train.steps=1", *own, *layout(4, pp=2, ep=2))
    assert column(run, "signal") == [0]
    assert column(run, "grad_norm") == [0]
    assert 0 < column(run, "logprob_gap")[0] < 1e-4
