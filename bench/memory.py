"""The peak memory of one rank of a recipe at full size, beside `plan`'s figure for it.

    python -m bench.memory RECIPE... [--set KEY=VALUE]

The rank takes two updates, on micro-batches that are as full as the recipe allows. Its peers are torch's fake
process group, and every expert gets the same number of tokens. On a GPU its tensors and Transformer Engine are real.
Elsewhere they are the fake tensors of `fake_tensors.py` and the emulation in `tests/emulation`, which has no FP8.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from milepost.devices.kinds import CUDA
from milepost.models import Architecture
from milepost.plan import memory
from milepost.plan.grids import Grids
from milepost.pretrain.loss import CrossEntropy
from milepost.recipe import Recipe, load_recipe
from milepost.trainer.batch import Example
from milepost.trainer.rank import import_trainer

GB = 1e9


def fullest_batch(recipe, model):
    """Enough full micro-batches to fill the pipeline. All their tokens are scored."""
    train, parallel = recipe.train, recipe.parallel
    if isinstance(recipe, Recipe):
        row = max(train.tokens_per_device * parallel.cp, recipe.rollout.max_tokens)
        each = -(-row // recipe.rollout.max_tokens)
        length = row // each // (2 * parallel.cp) * 2 * parallel.cp
    else:
        each, length = train.micro_batch or 1, recipe.corpus.length
    routes = None
    if model.experts:
        in_turn = np.arange(length * model.top_k).reshape(length, 1, -1) % model.experts
        routes = in_turn.astype(np.int16).repeat(model.layers, 1)
    tokens = np.random.default_rng(0).integers(model.vocab, size=length + 1, dtype=np.int32)
    return [Example(tokens, 1, routes=routes)] * (each * Grids.of(recipe).dp * max(2, parallel.pp))


@contextmanager
def among_fake_peers(rank, ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    new_group = dist.new_group
    with (
        patch.object(
            dist, "new_group", lambda *a, **k: new_group(*a, **k | {"backend": "fake", "pg_options": None})
        ),
        patch("milepost.trainer.core.gather_values", return_value=[]),
        patch("milepost.trainer.checkpoint.load"),
    ):
        yield


def take_steps(core, recipe, model, device, around_optimizer=nullcontext):
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        (Path(name) / "config.json").write_text(json.dumps(model.completed(recipe.model.sizes)))
        for method in ("__init__", "step") if recipe.train.offload_optimizer else ():
            wrapped = around_optimizer()(getattr(core.Optimizer, method))
            stack.enter_context(patch.object(core.Optimizer, method, wrapped))
        trainer = core.Trainer(recipe, Path(name), Path(name), device)
        trainer.model.config.variable_seq_lengths = False  # No peer would say which shape it sends.
        batch = fullest_batch(recipe, model)
        for _ in range(2):
            trainer.update(batch, CrossEntropy.over(batch))


def measure(recipe, stage):
    """Bytes by name. It must be alone in its process."""
    model, ranks = Architecture.from_config(recipe.model.sizes), Grids.of(recipe).ranks
    rank = stage * ranks // recipe.parallel.pp
    if torch.cuda.is_available():
        device, core = CUDA.attach(0, "127.0.0.1", trainer=True), import_trainer("cuda")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with among_fake_peers(rank, ranks):
            take_steps(core, recipe, model, device, lambda: lambda method: method)
        free, total = torch.cuda.mem_get_info()
        return {
            "device": torch.cuda.max_memory_allocated(),
            "host": 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before),
            "reserved by torch": torch.cuda.max_memory_reserved(),
            "outside torch": total - free - torch.cuda.memory_reserved(),
        }
    from bench.fake_tensors import FakeTensors
    from tests.emulation.transformer_engine import install

    fakes = FakeTensors()
    core = install(lambda kernel: fakes.as_one_kernel()(torch.no_grad()(kernel)))
    recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"fp8": False})})
    with among_fake_peers(rank, ranks), fakes:
        take_steps(core, recipe, model, torch.device("cpu"), fakes.on_host)
    return dict(fakes.peak)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipes", nargs="+", metavar="RECIPE")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--stage", type=int, help="the pipeline stage; by default the one that plan finds fullest"
    )
    options = parser.parse_args()
    if len(options.recipes) > 1:
        flags = [word for word in sys.argv[1:] if word not in options.recipes]
        for name in options.recipes:
            subprocess.run([sys.executable, "-m", "bench.memory", name, *flags], check=True)
        return
    recipe = load_recipe(options.recipes[0], options.set)
    planned = [
        sum(parts.values())
        for parts in memory.training_bytes(recipe, Architecture.from_config(recipe.model.sizes))
    ]
    stage = planned.index(max(planned)) if options.stage is None else options.stage
    found = measure(recipe, stage)
    listed = ", ".join(f"{name} {size / GB:.2f}" for name, size in found.items())
    print(
        f"{options.recipes[0]}, stage {stage}, in GB: {listed}; "
        f"plan {planned[stage] / GB:.2f} ({planned[stage] / found['device'] - 1:+.1%})"
    )


if __name__ == "__main__":
    main()
