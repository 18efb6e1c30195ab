"""Megatron's balance and z losses, against their formulas on transformers' router logits."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.ranks import on_ranks
from tests.runs import layout, tiny_recipe
from tests.trainer.test_trainer import build, examples, model_in

pytestmark = pytest.mark.slow

BALANCE, Z = 0.3, 0.02


class NoLoss:
    temperature = 1.0

    def __call__(self, logprobs, entropy, example):
        return {"loss": logprobs.sum() * 0}


def _norm(recipe, hf, converted):
    return build(recipe, hf, converted).update(examples(), NoLoss()).grad_norm


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The model's folders, and the gradient norm of the mean over all tokens, summed over the layers."""
    hf, converted = model_in(tmp_path_factory.mktemp("balance"))
    model = AutoModelForCausalLM.from_pretrained(hf, dtype=torch.float32)
    rows = [torch.tensor(example.tokens[:-1], dtype=torch.long) for example in examples()]
    for row in rows:
        for logits in model(row[None], output_router_logits=True).router_logits:
            shares = logits.topk(2).indices.flatten().bincount(minlength=8) / (2 * len(row))
            loss = (
                BALANCE * 8 * shares @ logits.softmax(-1).mean(0) + Z * logits.logsumexp(-1).square().mean()
            )
            (loss * len(row) / sum(map(len, rows))).backward(retain_graph=True)
    return hf, converted, np.linalg.norm([p.grad.norm() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize(
    "parallel",
    [layout(1), layout(4, ep=2), layout(2, cp=2), layout(4, tp=2, pp=2), layout(2, pp=2, vp=2)],
    ids=" ".join,
)
def test_the_losses_have_the_scale_of_their_coefficients(mixture, tmp_path, parallel):
    hf, converted, expected = mixture
    losses = f"megatron={{moe_aux_loss_coeff: {BALANCE}, moe_z_loss_coeff: {Z}}}"
    recipe = tiny_recipe(tmp_path, losses, "train.micro_batch=1", *parallel)
    assert on_ranks(recipe.cluster.devices, _norm, recipe, hf, converted)[0] == pytest.approx(
        expected, rel=1e-4
    )
