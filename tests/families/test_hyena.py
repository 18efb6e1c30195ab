"""StripedHyena 2 against Arc's vortex, and against itself in one process."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from milepost.errors import UserError
from milepost.trainer.batch import Example
from milepost.weights import read_tensors
from milepost.weights.export import export
from milepost.weights.initialization import medium_decay
from tests.ranks import on_ranks
from tests.trainer import vortex
from tests.trainer.hybrids import assert_same, logits, make_model, run, scored, sequences, settings

pytestmark = pytest.mark.slow

# Longer than the medium filter and shorter than the short one; two of one length, which share a transform.
BATCH = sequences(161, 161, 40, 3)
TWICE = ("update", "update", "weights")
OVERLAPPED = dict.fromkeys(
    ("overlap_grad_reduce", "overlap_param_gather", "average_in_collective", "align_param_gather"), True
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("hyena"), "hyena")


@pytest.fixture(scope="module")
def alone(folder):
    return run(1, folder, BATCH, (settings(), "update", ("save", folder / "saved"), *TWICE))[0]


@pytest.mark.parametrize(
    "sizes",
    [
        {"rope_theta": 1e6, "rope_factor": 128, "short_groups": 8, "pattern": "SDH*H"},
        {"gelu_in_every_layer": True, "attention_output_bias": False},
    ],
    ids=["Arc's, for a long context", "NVIDIA's"],
)
def test_logits_are_those_of_vortex(tmp_path, sizes):
    """Each example alone, and all in one row. Those with the same context must not share it."""
    make_model(tmp_path, "hyena", **sizes)
    batch = [*BATCH, *(Example(BATCH[0].tokens[:end], 20) for end in (30, 35))]
    [(expected, _)] = on_ranks(1, vortex.logits_and_gradients, tmp_path / "hf", batch)
    [found] = run(1, tmp_path, batch, (settings(), (logits, batch), "logprobs"))
    for index, example in enumerate(batch):
        assert expected[index].std() > 0.5
        np.testing.assert_allclose(found["logits"][index], expected[index], atol=1e-4, rtol=0)
        wanted = scored(torch.tensor(expected[index]), example)
        np.testing.assert_allclose(found["logprobs"][index], wanted, atol=1e-4, rtol=0)


def test_it_is_causal(folder):
    changed = BATCH[0].tokens.copy()
    changed[100] += 1
    [found] = run(1, folder, [], (settings(), (logits, [BATCH[0], Example(changed, 1)])))
    gap = np.abs(found["logits"][0] - found["logits"][1]).max(1)
    assert gap[:100].max() < 2e-5  # A transform spreads its rounding over all positions.
    assert gap[100:].min() > 1e-3


def test_a_step_is_evo_2s(folder):
    """Adam's first step from vortex's gradients, in Evo 2's terms and with its exemptions from decay."""
    lr, decay, epsilon = 1e-2, 0.5, 1e-5
    [(_, gradients)] = on_ranks(1, vortex.logits_and_gradients, folder / "hf", BATCH)
    train = {"lr": lr, "weight_decay": decay, "grad_clip": 1e9}
    [found] = run(1, folder, BATCH, (settings(train=train), "update", "weights"))

    def step(gradient):
        return -lr * gradient / (np.abs(gradient) + epsilon)

    for name, start in read_tensors(folder / "hf"):
        start, gradient = start.numpy(), gradients[name]
        if name.endswith("Wqkv.weight"):  # vortex has reordered its rows from by head to by projection.
            gradient = gradient.reshape(3, 4, 16, 64).swapaxes(0, 1).reshape(192, 64)
        if name.endswith("log_poles"):
            expected = start * np.exp(2 * step(gradient * start))
        elif name == "blocks.1.filter.h":
            envelope = medium_decay(16).numpy()
            expected = start + envelope * step(gradient * envelope)
        else:
            exempt = start.ndim == 1 or name.endswith(("filter.h", "residues"))
            expected = start * (1 if exempt else 1 - lr * decay) + step(gradient)
        np.testing.assert_allclose(found["weights"][name], expected, atol=lr / 100, rtol=0, err_msg=name)


LAYOUTS = {
    2: {
        "tp": settings(tp=2, load="bridge"),
        "tp without sp": settings(tp=2, sequence=False),
        "uneven pp": settings(pp=2, last_stage=1, load="bridge"),
        "virtual pp": settings(pp=2, vp=2),
        "cp": settings(cp=2),
        "overlapped dp": settings(megatron=OVERLAPPED, train={"micro_batch": 1, "parallel_load": True}),
    },
    4: {
        "tp 2, cp 2, recompute": settings(tp=2, cp=2, train={"recompute": True}),
        "cp 4": settings(cp=4),
        "overlapped dp and vp": settings(pp=2, vp=2, megatron=OVERLAPPED),
    },
}


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_each_layout_trains_as_one_process_does(folder, alone, ranks):
    found = run(ranks, folder, BATCH, *((recipe, "update", *TWICE) for recipe in LAYOUTS[ranks].values()))
    for name, result in zip(LAYOUTS[ranks], found, strict=True):
        assert_same(result, alone, name=name)


def test_resuming_is_exact_and_crosses_layouts(folder, alone, tmp_path):
    bf16 = settings(tp=2, train={"precision": "bf16"})
    whole, resumed, *crossed = run(
        2,
        folder,
        BATCH,
        (bf16, "update", ("save", tmp_path), *TWICE),
        (bf16, ("load", tmp_path, 1), *TWICE),
        (settings(tp=2), ("load", folder / "saved", 1), *TWICE),
        (settings(cp=2, train={"parallel_load": True}), ("load", folder / "saved", 1), *TWICE),
    )
    assert_same(resumed, whole, tolerance=0)
    for result in crossed:
        assert_same(result, alone)


def _values_read(trainer, saved):
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy as Reader

    with patch.object(Reader, "load", autospec=True, side_effect=Reader.load) as load:
        _start_from(trainer, saved)
    return sum(shard.data.numel() for call in load.call_args_list for shard in nested_values(call.args[1]))


def test_a_parallel_load_reads_a_share(folder):
    read = (_values_read, folder / "converted/release")
    whole, shared = run(
        2, folder, [], *((settings(train={"parallel_load": on}), read) for on in (False, True))
    )
    assert shared["_values_read"] == pytest.approx(whole["_values_read"] / 2, rel=0.1)


def _start_from(trainer, saved):
    from milepost.trainer import checkpoint

    checkpoint.load(saved, trainer.model)


def test_an_export_and_a_fine_tuning_start_from_the_trained_model(tmp_path):
    """From Evo 2's initialisation, and with a vocabulary that must be padded."""
    make_model(tmp_path, "hyena", pretraining=True, vocab_size=301)
    trained, restarted = run(
        2,
        tmp_path,
        BATCH,
        (settings(tp=2, load="bridge"), *TWICE, "logprobs", ("save", tmp_path / "saved")),
        (settings(pp=2), "update", (_start_from, tmp_path / "saved"), "weights"),
    )
    assert trained["update"][1][0] < trained["update"][0][0] == pytest.approx(np.log(301), abs=0.3)
    export(tmp_path / "saved", tmp_path / "exported", tmp_path / "hf")
    for name, tensor in read_tensors(tmp_path / "exported"):
        np.testing.assert_array_equal(tensor, trained["weights"][name])
        np.testing.assert_array_equal(tensor, restarted["weights"][name])
    [(expected, _)] = on_ranks(1, vortex.logits_and_gradients, tmp_path / "exported", BATCH[:1])
    np.testing.assert_allclose(trained["logprobs"][0], scored(torch.tensor(expected[0]), BATCH[0]), atol=1e-4)


def test_a_checkpoint_has_the_keys_that_convert_writes(folder, alone):
    saved, wanted = (
        set(FileSystemReader(folder / name).read_metadata().state_dict_metadata)
        for name in ("saved", "converted/release")
    )
    assert {
        key for key in saved ^ wanted if not key.startswith("optimizer.") and ".training_" not in key
    } == set()


def test_an_approximate_activation_is_refused(folder):
    with pytest.raises(UserError, match="needs it exact"):
        run(1, folder, [], (settings(megatron={"bias_activation_fusion": True}),))
