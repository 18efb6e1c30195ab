import json
import re
import subprocess
import sys

import pytest

from milepost.errors import UserError
from milepost.models import read_config
from milepost.plan import make_plan
from milepost.plan.sizes import sizes_of
from milepost.recipe import list_recipes, load_cells, load_recipe
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config


def problems(name, *overrides):
    return make_plan(load_recipe(name, overrides)).problems


@pytest.mark.parametrize("name", list_recipes())
def test_a_shipped_recipe_has_no_problem(name):
    for recipe in load_cells(name).values():
        plan = make_plan(recipe)
        assert plan.problems == [] and plan.footprint is not None


@pytest.mark.parametrize(
    ("name", "model", "parameters"),
    [
        ("qwen3_235b", "Qwen3-235B-A22B", 235_093_634_560),
        ("qwen3_30b", "Qwen3-30B-A3B", 30_532_122_624),
        ("qwen3_0_6b", "Qwen3-0.6B", 596_049_920),
    ],
)
def test_shipped_sizes_are_the_published_ones(shared, name, model, parameters):
    recipe = load_recipe(name)
    assert recipe.model.sizes == sizes_of(read_config(shared / "models" / model))
    assert make_plan(recipe).model.parameters == parameters


def test_the_command_prints_json_and_imports_no_torch():
    program = (
        "import sys; from milepost.cli import app; import milepost.workflow.graph;"
        "app(['plan', 'qwen3_235b', '--json'], standalone_mode=False);"
        "assert not {'torch', 'transformers', 'ray', 'numpy'} & sys.modules.keys()"
    )
    plan = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert (plan["nodes"], plan["devices"], plan["parameters"]) == (16, 128, 235_093_634_560)
    assert plan["recipe"]["parallel"]["last_stage"] == 22
    assert any("algorithm.tis" in note for note in plan["suggestions"])


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (
            "qwen3_235b",
            ["parallel.last_stage=null"],
            "94 layers do not split over pp=4; set parallel.last_stage (22 works).",
        ),
        ("qwen3_235b", ["parallel.tp=8"], "4 KV heads do not split over tp=8"),
        ("qwen3_235b", ["parallel.etp=4"], "etp=4 × ep=16 × pp=4 needs a multiple of 256 ranks"),
        ("qwen3_235b", ["parallel.cp=3"], "needs a multiple of 48 ranks"),
        ("qwen3_235b", ["parallel.vp=5"], "do not split over pp=4 × vp=5"),
        ("qwen3_235b", ["rollout.deepep=null", "rollout.ep=4"], "192 is no multiple of 128"),
        ("qwen3_235b", ["rollout.engine_devices=24"], "do not tile 64 devices"),
        ("qwen3_235b", ["rollout.ep=16"], "DeepEP"),
        ("qwen3_235b", ["train.updates=3"], "do not split over 3 updates"),
        ("qwen3_235b", ["eval.aime-2024.max_tokens=40960"], "no room for a prompt"),
        ("qwen3_30b", ["train.offload_optimizer=false", "cluster.memory_gb=48"], "take 70 GB a device"),
        ("qwen3_30b", ["rollout.engine_devices=1"], "An engine needs 62 GB"),
        (
            "quickstart",
            ["parallel.tp=2", "cluster.devices=2"],
            "3 KV heads and 9 attention heads do not split",
        ),
        ("quickstart", ["rollout.ahead=true"], "the engines need nodes"),
    ],
)
def test_a_problem_comes_with_a_value_that_works(name, overrides, message):
    [problem] = [problem for problem in problems(name, *overrides) if message in problem]
    key, value = re.search(r"(?:set (\S+)|lower it) \(([\w,]+) works\)", problem).groups()
    fix = f"{key or problem.partition('=')[0]}={value.replace(',', '')}"
    assert problems(name, *overrides, fix) == []


def test_the_fused_router_is_refused_with_routing_replay():
    [problem] = problems("qwen3_30b", "rollout.routing_replay=true", "megatron.moe_router_fusion=true")
    assert "picks its own experts" in problem


def test_a_misspelt_size_of_a_generated_model_is_noted():
    plan = make_plan(
        load_recipe("llama3_small", ["model.sizes.num_hiden_layers=8", "model.sizes.rope_theta=9"])
    )
    assert [note for note in plan.suggestions if "model.sizes" in note] == [
        "model.sizes.num_hiden_layers is no size that Milepost reads. Did you mean num_hidden_layers?"
    ]


def test_all_problems_are_reported_at_once():
    with pytest.raises(UserError, match="has 3 problems"):
        make_plan(
            load_recipe("qwen3_235b", ["parallel.last_stage=null", "train.updates=3", "train.precision=fp32"])
        ).require()


def test_the_real_files_are_held_against_the_recipe(tmp_path):
    generate_model(tiny_config("llama"), tmp_path)
    with pytest.raises(UserError, match="layers is 4, not 30"):
        make_plan(load_recipe("quickstart"), tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    [problem] = problems("quickstart", f"model.source={tmp_path}", "reward=deepscaler")
    assert "neither the model's vocabulary nor its chat template has </think>" in problem


def test_biases_that_bridge_would_drop_are_refused():
    [problem] = problems("qwen3_0_6b", "model.sizes.attention_bias=true")
    assert "leaves out the biases" in problem
