"""The local engine's own Mamba layers, against one plain pass of transformers'."""

import numpy as np
import pytest
import torch

from milepost.rollout.buckets import Bucketer
from milepost.rollout.engine import Request, Sampling
from milepost.rollout.local.engine import LocalEngine
from milepost.weights import read_tensors
from milepost.weights.generate import generate_model
from milepost.weights.quantize import quantize
from tests.models.nemotron import reference
from tests.models.tiny import tiny_config

# Padding falls after what the prompts have in common, and then before prompts that have nothing in common.
PROMPTS = [[tuple(range(1, 20)), (1, 2, 3, 9), (1, 2, 3)], [(5,), tuple(range(7, 19))]]
SAMPLING = Sampling(max_tokens=12, stop_tokens=tuple(range(0, 320, 10)), temperature=0.7)


def requests(prompts):
    return [Request(prompt, 10 * row + index) for row, prompt in enumerate(prompts) for index in range(3)]


@pytest.mark.parametrize("prompts", PROMPTS, ids=["common start", "none"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [("nemotron", {}), ("nemotron", {"hybrid_override_pattern": "M-"}), ("nemotron_moe", {})],
)
def test_log_probabilities_and_routes_are_those_of_one_plain_pass(tmp_path, family, sizes, prompts):
    generate_model(tiny_config(family, **sizes), tmp_path)
    model, chosen = reference(tmp_path).requires_grad_(False), {}
    for layer, block in enumerate(model.model.layers):
        if block.block_type == "moe":
            block.mixer.experts.register_forward_pre_hook(
                lambda _, given, n=layer: chosen.update({n: given[1]})
            )
    sampling = Sampling(**vars(SAMPLING) | {"routes": family == "nemotron_moe"})
    completions = LocalEngine(tmp_path, "fp32", "cpu", threads=1).decode(requests(prompts), sampling)
    assert len({len(completion.tokens) for completion in completions}) > 1
    for request, completion in zip(requests(prompts), completions, strict=True):
        tokens = torch.tensor([[*request.prompt, *completion.tokens[:-1]]])
        logits = model(tokens, use_cache=False).logits[0, len(request.prompt) - 1 :]
        expected = (logits / 0.7).log_softmax(-1)[range(len(logits)), completion.tokens]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-5, rtol=0)
        for layer, experts in chosen.items():
            np.testing.assert_array_equal(np.sort(completion.routes[:, layer]), np.sort(experts))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_fp8_update_gives_what_an_fp8_folder_does(tmp_path, precision):
    """The router's bias is no parameter in transformers, and must arrive all the same, unrounded."""
    for seed, name in enumerate(("old", "new")):
        generate_model(tiny_config("nemotron_moe"), tmp_path / name, seed, torch.float32)
    quantize(tmp_path / "new", tmp_path / "fp8")
    updated, fresh = (LocalEngine(tmp_path / name, precision, "cpu", threads=1) for name in ("old", "fp8"))
    for bucket in Bucketer(tmp_path / "new", True, 1 << 16).buckets(read_tensors(tmp_path / "new")):
        updated.load(bucket.entries, bucket.data.numpy())
    updated.finish_loading()
    bias = dict(read_tensors(tmp_path / "new"))["backbone.layers.1.mixer.gate.e_score_correction_bias"]
    for engine in (updated, fresh):
        assert engine.model.model.layers[1].mixer.gate.e_score_correction_bias.equal(bias)
    for one, other in zip(*(e.decode(requests(PROMPTS[0]), SAMPLING) for e in (updated, fresh)), strict=True):
        np.testing.assert_array_equal(one.logprobs, other.logprobs)
