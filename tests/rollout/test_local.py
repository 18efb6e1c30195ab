import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from milepost.errors import GuardError
from milepost.models import Architecture
from milepost.rollout.buckets import Bucketer
from milepost.rollout.engine import Request, Sampling
from milepost.rollout.local.engine import LocalEngine
from milepost.rollout.local.sampler import draw
from milepost.weights import read_tensors
from milepost.weights.generate import generate_model
from milepost.weights.quantize import quantize
from tests.models.tiny import tiny_config

PROMPTS = [(1, 2, 3, 4, 5, 6, 7), (1, 2, 3, 9), (1, 2, 3), (1, 2, 3, 4, 5, 6, 7)]
REQUESTS = [Request(prompt, 10 * row + index) for row, prompt in enumerate(PROMPTS) for index in range(2)]
SAMPLING = Sampling(max_tokens=10, stop_tokens=tuple(range(0, 320, 10)), temperature=0.7)


def engine_of(folder):
    return LocalEngine(folder, "fp32", "cpu", threads=1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    generate_model(tiny_config("qwen3_moe"), folder)
    return folder


@pytest.mark.parametrize(
    "window", [{}, {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}]
)
def test_log_probabilities_are_those_of_one_plain_pass(tmp_path, window):
    generate_model(tiny_config("qwen3", **window), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    completions = engine_of(tmp_path).decode(REQUESTS, SAMPLING)
    assert {completion.cut for completion in completions} == {True, False}
    for request, completion in zip(REQUESTS, completions, strict=True):
        logits = model(torch.tensor([[*request.prompt, *completion.tokens]])).logits[
            0, len(request.prompt) - 1 : -1
        ]
        expected = (logits / 0.7).log_softmax(-1)[range(len(logits)), completion.tokens]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-5)
        assert completion.cut == (completion.tokens[-1] % 10 != 0)
        assert all(token % 10 for token in completion.tokens[:-1])


def test_a_sample_and_its_routes_do_not_depend_on_the_batch(mixture):
    engine, sampling = engine_of(mixture), Sampling(**vars(SAMPLING) | {"routes": True})
    together = engine.decode(REQUESTS, sampling)
    assert len({tuple(completion.tokens) for completion in together}) == len(REQUESTS)
    for request, completion in zip(REQUESTS, together, strict=True):
        [alone] = engine.decode([request], sampling)
        assert alone.tokens == completion.tokens
        assert completion.routes.shape == (len(request.prompt) + len(alone.tokens) - 1, 4, 2)
        np.testing.assert_array_equal(alone.routes, completion.routes)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.85}, [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
        ({"temperature": 0}, [1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(limits, expected):
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(8000, 4)
    generators = [torch.Generator().manual_seed(seed) for seed in range(8000)]
    tokens, logprobs = draw(logits, generators, Sampling(1, (), **limits))
    np.testing.assert_allclose(tokens.bincount(minlength=4) / 8000, expected, atol=0.02)
    torch.testing.assert_close(logprobs, logits[0, tokens])


def test_a_live_update_gives_the_weights_of_the_fp8_folder(tmp_path, mixture):
    generate_model(tiny_config("qwen3_moe"), tmp_path / "other", seed=1)
    quantize(mixture, tmp_path / "fp8")
    engine, sizes = engine_of(tmp_path / "other"), []
    for bucket in Bucketer(mixture, fp8=True, bucket_bytes=50_000).buckets(read_tensors(mixture)):
        engine.load(bucket.entries, bucket.data.numpy())
        sizes.append(bucket.data.nbytes)
    engine.finish_loading()
    assert len(sizes) > 5 and max(sizes) < 50_100
    expected, plain = engine_of(tmp_path / "fp8").model.state_dict(), engine_of(mixture).model.state_dict()
    torch.testing.assert_close(engine.model.state_dict(), expected, rtol=0, atol=0)
    assert not torch.equal(
        *(weights["model.layers.0.mlp.experts.down_proj"] for weights in (expected, plain))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors[1:], "lacks"),
        (lambda tensors: [*tensors, tensors[0]], "only once"),
        (
            lambda tensors: [*tensors, ("model.layers.0.mlp.experts.gate_up_proj", torch.ones(2))],
            "not at all",
        ),
        (lambda tensors: [(name, tensor[1:]) for name, tensor in tensors], "of shape"),
    ],
)
def test_an_update_accounts_for_every_tensor(mixture, change, message):
    tensors = list(read_tensors(mixture))
    assert {name for name, _ in tensors} == set(Architecture.read(mixture).tensors())
    with pytest.raises(GuardError, match=message):
        list(Bucketer(mixture, fp8=False, bucket_bytes=1 << 20).buckets(change(tensors)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_packed_layers_and_a_tied_head_follow_an_update(tmp_path, precision):
    for seed, name in enumerate(("old", "new")):
        generate_model(tiny_config("qwen2", tie_word_embeddings=True), tmp_path / name, seed=seed)
    engine, fresh = (LocalEngine(tmp_path / name, precision, "cpu", threads=1) for name in ("old", "new"))
    before = engine.decode(REQUESTS, SAMPLING)
    for bucket in Bucketer(tmp_path / "new", False, 20_000).buckets(read_tensors(tmp_path / "new")):
        engine.load(bucket.entries, bucket.data.numpy())
    engine.finish_loading()
    after, expected = (each.decode(REQUESTS, SAMPLING) for each in (engine, fresh))
    assert [each.logprobs.tolist() for each in after] == [each.logprobs.tolist() for each in expected]
    assert before[0].logprobs[0] != after[0].logprobs[0]


def test_a_cache_that_grows_and_loses_rows_gives_what_one_plain_pass_does(tmp_path):
    generate_model(tiny_config("qwen2"), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    completions = engine_of(tmp_path).decode(REQUESTS, Sampling(120, stop_tokens=(1, 2, 3)))
    lengths = [len(completion.tokens) for completion in completions]
    assert max(lengths) > 90 and len(set(lengths)) > 3
    for request, completion in zip(REQUESTS, completions, strict=True):
        logits = model(torch.tensor([[*request.prompt, *completion.tokens[:-1]]])).logits[0]
        expected = logits[len(request.prompt) - 1 :].log_softmax(-1)
        chosen = expected[range(len(expected)), completion.tokens]
        np.testing.assert_allclose(completion.logprobs, chosen, atol=1e-5)
