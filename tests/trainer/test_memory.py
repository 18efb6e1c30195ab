"""What a rank holds, and what it sends."""

import ast
import functools
import re
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint import filesystem

from milepost.trainer.batch import Example
from milepost.trainer.packing import Packing
from tests.ranks import on_ranks
from tests.runs import layout, tiny_recipe
from tests.trainer.test_trainer import LOSS, build, examples, model_in
from tests.workflow.project import ROOT


def test_a_rank_is_sent_its_own_examples_with_the_routes_of_its_own_layers():
    from milepost.trainer.shards import Position, shard_batch

    routes = np.arange(4, dtype=np.int16)[None, :, None].repeat(9, 0)
    batch = [Example(np.full(10, number, np.int32), 1, routes=routes) for number in range(6)]
    packing = Packing(budget=20, ranks=2)
    positions = [Position(packing, packing, dp, layers) for layers in ((0, 1), (2, 3)) for dp in (0, 0, 1, 1)]
    shards = {tuple(ranks): shard for ranks, shard in shard_batch(batch, positions, backward=True)}
    assert list(shards) == [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert sorted(shards[0, 1].indices + shards[2, 3].indices) == list(range(6))
    assert shards[6, 7].indices == shards[2, 3].indices == [e.tokens[0] for e in shards[6, 7].examples]
    assert all(example.routes[0, :, 0].tolist() == [2, 3] for example in shards[6, 7].examples)


def _order_of_work(recipe, hf):
    from milepost.trainer import passes

    trainer, events, lay_out = build(recipe, hf, None), [], passes.lay_out
    trainer.model.bare[0].register_forward_hook(lambda *_: events.append("forward"))
    with patch.object(passes, "lay_out", lambda *a, **k: events.append("to device") or lay_out(*a, **k)):
        trainer.update(examples(), LOSS)
    return events


@pytest.mark.slow
def test_a_micro_batch_goes_to_the_device_when_its_turn_comes(tmp_path):
    [events] = on_ranks(
        1, _order_of_work, tiny_recipe(tmp_path, "train.micro_batch=1"), model_in(tmp_path)[0]
    )
    assert events[1:] == ["to device", "forward"] * 6


def _share_copied_by_a_save(recipe, hf, folder):
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    trainer, written = build(recipe, hf, None), []
    trainer.update(examples(), LOSS)
    state = [
        value
        for part in trainer.optimizer.parts
        for each in part.optimizer.state.values()
        for value in each.values()
    ]
    spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in (*state, *trainer.model.parameters())]

    @functools.wraps(filesystem._write_item)
    def write(*arguments, **options):
        written.extend(filter(torch.is_tensor, arguments))
        return filesystem._write_item(*arguments, **options)

    with patch.object(filesystem_async, "_write_item", write):
        trainer.begin_save(folder)
        trainer.finish_save()
    copies = [t for t in written if not any(begin <= t.data_ptr() < end for begin, end in spans)]
    return sum(t.nbytes for t in copies) / sum(t.nbytes for t in written)


@pytest.mark.slow
def test_a_save_does_not_copy_what_is_on_the_host(tmp_path):
    recipe = tiny_recipe(tmp_path, *layout(2, ep=2), "train.precision=bf16", "train.offload_optimizer=true")
    (tmp_path / "saved").mkdir()
    assert on_ranks(2, _share_copied_by_a_save, recipe, model_in(tmp_path)[0], tmp_path / "saved") == [0, 0]


@pytest.mark.slow
def test_llama3_8b_fits_an_80_gb_card_and_plan_knows_its_peak():
    """At full size, on fake tensors."""
    command = [sys.executable, "-m", "bench.memory", "llama3_8b"]
    line = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()[
        -1
    ]
    measured, planned = map(float, re.search(r"device ([\d.]+).*plan ([\d.]+)", line).groups())
    assert 60 < measured < 72 and planned == pytest.approx(measured, rel=0.1)


def test_no_collective_of_ours_pickles():
    """Their ports take no secret."""
    names = {
        node.attr
        for file in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
    }
    assert "all_gather" in names and not [
        name for name in names if name.endswith(("gather_object", "_object_list"))
    ]
