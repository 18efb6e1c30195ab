"""The shipped recipes' layouts on an emulation of Transformer Engine, beside the same on the local layers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest

from milepost.recipe import list_recipes, load_cells, load_recipe
from milepost.weights.generate import generate_model
from tests.models.tiny import PUBLISHED, tiny_config
from tests.ranks import forkserver, on_ranks
from tests.runs import layout
from tests.trainer.shipped import TOY, assert_alike, at_toy_widths, live

pytestmark = pytest.mark.slow

TIED = tiny_config("qwen3", num_hidden_layers=2, tie_word_embeddings=True)
SHALLOW = {"num_hidden_layers": 2}
# Each keeps its kinds of parallelism, at sizes that 8 ranks can hold.
LAYOUTS = {
    "qwen3_235b": (
        tiny_config("qwen3_moe", num_hidden_layers=3),
        layout(8, tp=2, pp=2, cp=2, ep=4, last_stage=1),
    ),
    "qwen3_235b_vllm": (
        tiny_config("qwen3_moe"),
        layout(6, tp=2, pp=3, ep=2, first_stage=1, last_stage=1),
    ),
    "qwen3_30b": (tiny_config("qwen3_moe", num_hidden_layers=2), layout(4, tp=2, ep=4)),
    "qwen3_4b": (TIED, layout(4)),
    "qwen3_4b_lora": (TIED, layout(2)),
    "qwen3_0_6b": (TIED, layout(1)),
    "nemotron_nano_30b.ep-2": (tiny_config("nemotron_moe"), layout(4)),
    "nemotron_nano_30b.ep-4": (tiny_config("nemotron_moe"), layout(8)),
    "nemotron_nano_4b.pp2": (tiny_config("nemotron"), layout(2)),
    "nemotron_nano_4b.cp2": (tiny_config("nemotron"), layout(2)),
    "nemotron_nano_4b.tp4": (tiny_config("nemotron"), layout(4)),
    "nemotron_nano_4b.tp2-pp2": (tiny_config("nemotron"), layout(4)),
    "glm4_5_355b": (PUBLISHED["glm4_moe"] | SHALLOW, layout(4, tp=2, pp=1, cp=2, ep=4)),
    "deepseek_v3": (PUBLISHED["deepseek_v3"] | SHALLOW, layout(4, tp=2, pp=1, cp=2, ep=4, last_stage="null")),
    "qwen3_5_27b": (PUBLISHED["qwen3_5"] | SHALLOW, layout(4, tp=2, pp=1, cp=2, last_stage="null")),
    "qwen3_5_35b": (PUBLISHED["qwen3_5_moe"] | SHALLOW, layout(2, ep=2)),
    "gpt_oss_20b": (tiny_config("gpt_oss", **SHALLOW), layout(4, ep=2)),
    "llama3_8b": (tiny_config("llama", num_hidden_layers=2), layout(4)),
    "hyena_7b": (tiny_config("hyena"), [*layout(2, tp=2), "train.fp8=false"]),
}
# Another cell of the same sweep has their kinds of parallelism.
RECURRING = ("nemotron_nano_30b.ep-4", "nemotron_nano_4b.pp2", "nemotron_nano_4b.tp4")


def _preload_the_emulation():
    forkserver.set_forkserver_preload(["tests.emulation.preload"])


@pytest.fixture(scope="module")
def emulating():
    """A process can fork its ranks from only one server, so these have a parent of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload_the_emulation) as parent:
        yield parent


def test_every_recipe_for_gpus_is_here():
    cells = {cell: recipe for name in list_recipes() for cell, recipe in load_cells(name).items()}
    on_gpus = {cell for cell, recipe in cells.items() if recipe.train.precision == "bf16"}
    same_layout = {"hyena_7b_finetune", "qwen3_4b_sft", "qwen3_4b_distill"}
    same_layout |= {"deepscaler_8k", "deepscaler_16k", "deepscaler", "dapo", "dr_grpo"}
    assert on_gpus - set(LAYOUTS) - same_layout == {"qwen3_235b_vllm_npu"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long if name in RECURRING else ()) for name in LAYOUTS]
)
def test_a_shipped_layout_loads_updates_saves_and_resumes(name, emulating, tmp_path):
    config, shrunken = LAYOUTS[name]
    recipe = at_toy_widths(name, config, tmp_path, *shrunken)
    ranks = recipe.cluster.devices
    fused = emulating.submit(on_ranks, ranks, live, recipe, tmp_path).result()
    assert all(rank["loaded"] and rank["moved"] and rank["resumed"] for rank in fused)
    assert_alike(fused[0], on_ranks(ranks, live, recipe, tmp_path, "cpu", False)[0])
    if name.startswith(("qwen3", "llama")):
        assert fused[0]["config"] == {
            "apply_rope_fusion": True,
            "bias_activation_fusion": True,
            "moe_grouped_gemm": "num_experts" in config,
        }


YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}
QUIRKS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2, **YARN},
    "mistral": {"sliding_window": 9},
    "deepseek_v3": {"q_lora_rank": None, "num_hidden_layers": 2},
}


@pytest.mark.parametrize("family", QUIRKS)
def test_windows_yarn_and_plain_latent_queries_equal_the_local_layers(family, emulating, tmp_path):
    generate_model(tiny_config(family, **QUIRKS[family]), tmp_path / "hf")
    recipe = load_recipe(
        "qwen3_4b", [*TOY, "model.load=bridge", "rollout.routing_replay=true", *layout(2, tp=1, cp=2)]
    )
    fused = emulating.submit(on_ranks, 2, live, recipe, tmp_path).result()
    assert all(rank["loaded"] and rank["moved"] and rank["resumed"] for rank in fused)
    assert_alike(fused[0], on_ranks(2, live, recipe, tmp_path, "cpu", False)[0])


def _doctors_trial():
    from milepost.doctor import trials

    with patch.object(trials, "_compare", wraps=trials._compare) as compare:
        trials.transformer_engine("cpu")
    return compare.call_count


def test_the_layer_that_doctor_tries_equals_plain_torch(emulating):
    assert emulating.submit(on_ranks, 1, _doctors_trial).result() == [2]
