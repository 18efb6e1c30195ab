"""The real Transformer Engine on one GPU, beside the local layers on the same GPU."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from milepost.doctor.probe import Probe
from milepost.trainer.rank import Rank
from tests.models.tiny import tiny_config
from tests.runs import layout
from tests.trainer.shipped import assert_alike, at_toy_widths, live

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and find_spec("transformer_engine")),
        reason="needs a GPU, and the environment that `make env-gpu` builds",
    ),
]

ALONE = layout(1, tp=1, pp=1, cp=1, ep=1, first_stage="null", last_stage="null")
FAMILIES = {
    "qwen3_4b": tiny_config("qwen3", tie_word_embeddings=True),
    "qwen3_30b": tiny_config("qwen3_moe"),
    "nemotron_nano_30b.ep-2": tiny_config("nemotron_moe"),
    "llama3_8b": tiny_config("llama"),
    "hyena_7b": tiny_config("hyena"),
}


def _as_a_rank(recipe, folder, fused):
    if not fused:
        sys.modules["transformer_engine"] = None
    Rank("cuda", 0, "127.0.0.1", 1, timedelta(minutes=1))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    return live(recipe, folder, "cuda:0", resume=fused)


def on_both_kinds_of_layers(fused, local, folder):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return list(pool.map(_as_a_rank, (fused, local), (folder, folder), (True, False)))


@pytest.mark.parametrize("name", FAMILIES)
def test_fused_layers_train_as_the_local_ones_do_and_resume(name, tmp_path):
    recipe = at_toy_widths(name, FAMILIES[name], tmp_path, *ALONE, "train.fp8=false")
    fused, local = on_both_kinds_of_layers(recipe, recipe, tmp_path)
    assert_alike(fused, local)
    assert fused["loaded"] and fused["moved"] and fused["resumed"]


@pytest.mark.parametrize("name", ["llama3_8b", "hyena_7b"])
def test_fp8_products_give_nearly_the_gradient_of_bf16(name, tmp_path):
    plain = at_toy_widths(name, FAMILIES[name], tmp_path, *ALONE, "train.fp8=false")
    fp8 = plain.model_copy(update={"train": plain.train.model_copy(update={"fp8": True})})
    fused, local = on_both_kinds_of_layers(fp8, plain, tmp_path)
    print(f"Gradient norms: {fused['norms']} in FP8, {local['norms']} in bf16. Resumed: {fused['resumed']}.")
    assert fused["moved"] and fused["norms"] != local["norms"]
    assert fused["norms"] == pytest.approx(local["norms"], rel=0.1)


@pytest.mark.parametrize("trial", ["transformer_engine", "triton_kernel", "nvcc_kernel"])
def test_a_trial_of_doctors_passes(trial):
    assert Probe("cuda", 0, "127.0.0.1").attempt(trial) is None
