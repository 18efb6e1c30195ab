"""Nemotron-H against transformers, and against itself in one process."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader

from milepost.errors import GuardError, UserError
from milepost.families.nemotron.scan import scan
from milepost.models import Architecture
from milepost.plan.memory import stages
from milepost.trainer.batch import Example
from milepost.weights import read_tensors
from milepost.weights.export import export
from tests.models.nemotron import reference
from tests.runs import column, layout, train
from tests.trainer.hybrids import assert_same, logits, make_model, run, scored, sequences, settings

pytestmark = pytest.mark.slow

# A chunk has 8 tokens. The last two have the same context, which they must not share.
BATCH = sequences(50, 21, 2, 3)
BATCH += [Example(BATCH[0].tokens[:end], 9) for end in (14, 17)]
TWICE = ("update", "update", "weights")
FAMILIES = ("nemotron", "nemotron_moe")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: make_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module")
def alone(folders):
    steps = ((logits, BATCH), "logprobs", "update")
    return {
        family: run(1, folder, BATCH, (settings("bridge"), *steps, ("save", folder / "saved"), *TWICE))[0]
        for family, folder in folders.items()
    }


def plain_logits(model, example):
    return model(torch.tensor(example.tokens[None, :-1]).long(), use_cache=False).logits[0]


@pytest.mark.parametrize("chunk", [1, 4, 64])
def test_the_scan_is_the_recurrence(chunk):
    torch.manual_seed(0)
    inputs = [torch.randn(23, *shape).double().requires_grad_() for shape in ((6, 5), (6,), (2, 3), (2, 3))]
    x, rate, b, c = inputs
    log_decay = (-0.2 * rate.abs()).index_fill(0, torch.tensor([4, 5, 14]), -torch.inf)
    state, expected = 0, []
    for t in range(23):
        state = (
            log_decay[t].exp()[:, None, None] * state
            + x[t, ..., None] * b[t].repeat_interleave(3, 0)[:, None]
        )
        expected.append((state * c[t].repeat_interleave(3, 0)[:, None]).sum(-1))
    both = scan(x, log_decay, b, c, chunk), torch.stack(expected)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), inputs, retain_graph=True) for y in both)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradient_are_those_of_transformers(folders, alone, family):
    """The logits are of each example alone. The rest is of all in one row, where no state may leak."""
    model, found = reference(folders[family] / "hf"), alone[family]
    expected = [plain_logits(model, example) for example in BATCH]
    logprobs = list(map(scored, expected, BATCH))
    for index in range(len(BATCH)):
        np.testing.assert_allclose(found["logits"][index], expected[index].detach(), atol=1e-5, rtol=0)
        np.testing.assert_allclose(found["logprobs"][index], logprobs[index].detach(), atol=1e-5, rtol=0)
    (loss := -torch.cat(logprobs).mean()).backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert found["update"][0] == pytest.approx((loss.item(), norm.item()), abs=1e-5, rel=0)


RECOMPUTED = {"recompute": True, "logprob_chunk": 5}
LAYOUTS = {
    ("nemotron", 2): {"pp": settings("bridge", pp=2), "cp": settings(cp=2)},
    ("nemotron", 4): {
        "tp 4": settings("bridge", tp=4),
        "tp 2, pp 2": settings(tp=2, pp=2, last_stage=1, train=RECOMPUTED),
        "tp 2, cp 2": settings(tp=2, cp=2),
    },
    ("nemotron_moe", 2): {
        "ep": settings("bridge", ep=2),
        "overlapped dp": settings(megatron={"overlap_grad_reduce": True, "overlap_param_gather": True}),
    },
    ("nemotron_moe", 4): {
        "ep 4": settings(ep=4),
        "tp 2, pp 2, ep 2": settings("bridge", tp=2, pp=2, ep=2, train=RECOMPUTED),
        "cp 2, ep 2, expert tp": settings(cp=2, ep=2, etp=2, train={"parallel_load": True}),
    },
}


def _held(trainer):
    return sum(parameter.numel() for parameter in trainer.model.parameters())


@pytest.mark.parametrize(("family", "ranks"), LAYOUTS)
def test_each_layout_trains_as_one_process_does(folders, alone, family, ranks):
    """And `plan` counts what the first rank holds."""
    recipes, model = LAYOUTS[family, ranks], Architecture.read(folders[family] / "hf")
    found = run(
        ranks, folders[family], BATCH, *((each, "update", *TWICE, (_held,)) for each in recipes.values())
    )
    for (name, recipe), result in zip(recipes.items(), found, strict=True):
        assert_same(result, alone[family], name=name)
        stage = stages(recipe, model)[0]
        assert result["_held"] == stage.dense + stage.expert, name


def test_resuming_is_exact_and_crosses_layouts(folders, alone, tmp_path):
    folder, bf16 = folders["nemotron_moe"], settings("bridge", tp=2, ep=2, train={"precision": "bf16"})
    whole, resumed, crossed = run(
        2,
        folder,
        BATCH,
        (bf16, "update", ("save", tmp_path / "saved"), *TWICE, ("save", tmp_path / "last", False)),
        (bf16, ("load", tmp_path / "saved", 1), *TWICE),
        (settings(tp=2, ep=2), ("load", folder / "saved", 1), *TWICE),
    )
    assert_same(resumed, whole, tolerance=0)
    assert_same(crossed, alone["nemotron_moe"])

    export(tmp_path / "last", tmp_path / "exported", folder / "hf")
    start = dict(read_tensors(folder / "hf"))
    for name, tensor in read_tensors(tmp_path / "exported"):
        np.testing.assert_array_equal(tensor.float(), whole["weights"][name])
        # The router's bias is frozen, and is not rounded to bf16.
        assert tensor.float().equal(start[name]) == name.endswith("e_score_correction_bias"), name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_has_the_keys_of_transformer_engines_layers(folders, alone, family):
    saved, wanted = (
        set(FileSystemReader(folders[family] / name).read_metadata().state_dict_metadata)
        for name in ("saved", "converted/release")
    )
    assert "decoder.layers.0.mixer.in_proj.layer_norm_weight" in saved
    assert {key for key in saved ^ wanted if not key.startswith("optimizer.")} == set()


def test_replay_weighs_the_experts_that_it_is_told(folders):
    """Against transformers, with its routers made to choose the same. The bias must not enter the weights."""
    folder, example = folders["nemotron_moe"], BATCH[1]
    routes = np.random.default_rng(1).random((20, 6, 8)).argsort(-1)[..., :2].astype(np.int16)
    model = reference(folder / "hf").requires_grad_(False)
    free = scored(plain_logits(model, example), example)
    for layer in (1, 3, 5):

        def route(router_logits, layer=layer):
            chosen = torch.tensor(routes[:, layer]).long()
            scores = router_logits.sigmoid().gather(1, chosen)
            return chosen, 2.5 * scores / scores.sum(1, keepdim=True)

        model.model.layers[layer].mixer.route_tokens_to_experts = route
    forced = scored(plain_logits(model, example), example)
    assert (forced - free).abs().max() > 0.1
    recipe = settings(tp=2, pp=2, ep=2, train={"recompute": True})
    [found] = run(4, folder, [Example(example.tokens, 1, routes=routes)], (recipe, "logprobs", "update"))
    np.testing.assert_allclose(found["logprobs"][0], forced, atol=1e-5, rtol=0)


def test_routes_that_the_engine_did_not_record_are_an_error(folders):
    routes = np.zeros((20, 6, 2), np.int16)
    routes[:, [1, 5], 1] = 1
    with pytest.raises(GuardError, match="twice for a token in layer 3"):
        run(
            1, folders["nemotron_moe"], [Example(BATCH[1].tokens, 1, routes=routes)], (settings(), "logprobs")
        )


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("backbone.embeddings.weight", "word_embeddings"),
        ("backbone.layers.1.mixer.gate.e_score_correction_bias", "expert_bias"),
    ],
)
def test_a_tensor_that_bridge_cannot_find_is_an_error(tmp_path, name, lacking):
    file = make_model(tmp_path, "nemotron_moe") / "hf/model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if key != name}, file)
    with pytest.raises(UserError, match=lacking):
        run(1, tmp_path, [], (settings("bridge"),))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("nemotron", layout(2, tp=2)),
        ("nemotron_moe", [*layout(2, pp=2), "rollout.routing_replay=true", "train.recompute=true"]),
    ],
)
def test_the_engine_follows_the_trainer(tmp_path, family, overrides):
    """The rate is so high that an engine with stale weights would be far off."""
    done = train(tmp_path / "run", "model.load=bridge", "train.steps=2", *overrides, family=family)
    assert min(column(done, "grad_norm")) > 0.1
    assert 0 < max(column(done, "logprob_gap")) < 1e-4
