"""The shipped recipes at toy widths, and a short life of a trainer that can be compared between kinds of layers."""

from collections import ChainMap
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from milepost.models import Architecture, read_config
from milepost.pretrain.loss import CrossEntropy
from milepost.recipe import Recipe, load_recipe
from milepost.rl.loss import PolicyLoss
from milepost.rollout.buckets import Bucketer
from milepost.trainer.batch import Example
from milepost.weights import read_tensors
from milepost.weights.convert import convert
from milepost.weights.generate import generate_model

FUSIONS = ("apply_rope_fusion", "bias_activation_fusion", "moe_grouped_gemm")
TOY = [
    "train.lr=1e-3",
    "train.warmup=0",
    "train.tokens_per_device=24",
    "train.logprob_chunk=8",
    "cluster.nodes=1",
]


def at_toy_widths(name, config, folder, *overrides):
    generate_model(config, folder / "hf")
    convert(folder / "hf", folder / "converted")
    return load_recipe(name, [*TOY, *overrides])


def batch_for(recipe, config):
    """Sequences of uneven lengths for RL, with routes if the model is a mixture, and the recipe's loss."""
    random = np.random.default_rng(0)
    if not isinstance(recipe, Recipe):
        examples = [Example(random.integers(300, size=33, dtype=np.int32), 1) for _ in range(4)]
        return examples, CrossEntropy.over(examples)
    examples = []
    for length, advantage in ((27, 1.0), (8, -0.5), (15, -0.5), (32, 0.8), (6, -0.8)):
        guess = np.full(length - 3, -5.5, np.float32)
        routes = None
        if experts := Architecture.from_config(config).experts:
            order = random.random((length - 1, config["num_hidden_layers"], experts)).argsort(-1)
            routes = order[..., : config["num_experts_per_tok"]].astype(np.int16)
        extras = {"advantage": advantage, "rollout": guess, "reference": guess}
        examples.append(Example(random.integers(300, size=length, dtype=np.int32), 3, extras, routes))
    return examples, PolicyLoss(recipe.algorithm, 1.0, len(examples), sum(e.scored for e in examples))


def live(recipe, folder, device="cpu", resume=True):
    """Load, update twice, save, park and update again. Then take that last update once more, from the checkpoint.

    The first two updates replay routes. Otherwise rounding sends a few tokens to other experts, and the norms of
    two kinds of layers differ by 3% for that alone. The other passes route as the recipe says.
    """
    from milepost.trainer.core import Trainer

    hf, saved = folder / "hf", folder / f"saved-{resume}"
    converted = folder / "converted" if recipe.model.load == "torch_dist" else None
    routed, loss = batch_for(recipe, read_config(hf))
    replays = isinstance(recipe, Recipe) and recipe.rollout.routing_replay
    examples = routed if replays else [replace(example, routes=None) for example in routed]

    def weights(trainer):
        buckets = trainer.send_weights(lambda tensors: list(Bucketer(hf, False, 1 << 16).buckets(tensors)))
        return {name: value.cpu() for bucket in buckets for name, value in bucket.unpack().items()}

    trainer = Trainer(recipe, hf, converted, torch.device(device))
    seen = {"config": {name: getattr(trainer.model.config, name) for name in FUSIONS}}
    seen["libraries"] = {
        kind.__module__.partition(".")[0]
        for each in trainer.model.bare[0].modules()
        for kind in type(each).__mro__
    }
    seen["loaded"] = equal(start := weights(trainer), dict(read_tensors(hf)))
    seen["logprobs"], seen["replayed"] = trainer.logprobs(examples), trainer.logprobs(routed)
    seen["norms"] = [trainer.update(routed, loss).grad_norm for _ in range(2)]
    saved.mkdir(exist_ok=True)
    trainer.begin_save(saved, background=recipe.train.async_save)
    trainer.park(["weights", "optimizer"])
    trainer.finish_save()
    trainer.restore(["weights", "optimizer"])
    last = trainer.update(examples, loss)
    seen["moved"] = last.grad_norm > 0.1 and not equal(end := weights(trainer), start)
    if isinstance(recipe, Recipe):
        parts = [None] * recipe.parallel.pp
        own = {name: value.cpu() for name, value in trainer.model.stage_tensors()}
        dist.all_gather_object(parts, own, trainer.model.groups.pp)
        assert sum(map(len, parts)) == len(end) and equal(dict(ChainMap(*parts)), end)
    if resume:
        trainer.close()
        trainer = Trainer(recipe, hf, converted, torch.device(device))
        trainer.load(saved, 2)
        seen["resumed"] = trainer.update(examples, loss) == last and equal(weights(trainer), end)
    trainer.close()
    dist.barrier()
    return seen


def assert_alike(fused, local):
    """Hold what `live` saw on Transformer Engine's layers against what it saw on the local ones."""
    assert "transformer_engine" in fused["libraries"] - local["libraries"]
    print(f"Gradient norms: {fused['norms']} fused, {local['norms']} local.")
    assert min(local["norms"]) > 0.1
    assert fused["norms"] == pytest.approx(local["norms"], rel=0.02)
    replayed, differences = (
        np.abs(np.concatenate(fused[key]) - np.concatenate(local[key])) for key in ("replayed", "logprobs")
    )
    assert replayed.mean() < 0.02
    # Where the recipe routes freely, rounding may send a few tokens to other experts. The rest must agree as well.
    rerouted = differences > 0.1
    assert rerouted.mean() < 0.05 and differences[~rerouted].mean() < 0.02


def equal(found, expected):
    return found.keys() == expected.keys() and all(found[k].float().equal(expected[k].float()) for k in found)
