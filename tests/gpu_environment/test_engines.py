"""Every shipped recipe's engines, with the command lines and variables that Milepost really starts them with."""

import json
import sys
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from milepost.cluster.host import Host
from milepost.cluster.placement import Placement
from milepost.cluster.workers import Inline, Node
from milepost.models import Architecture
from milepost.plan import make_plan
from milepost.recipe import Recipe, list_recipes, load_cells, load_recipe
from milepost.rollout.sglang.engine import Server as SGLang
from milepost.rollout.vllm.engine import Server as Vllm
from milepost.weights.quantize import quantization_config

# A sweep's cells differ only in the trainer's layout.
RECIPES = {name: next(iter(load_cells(name).values())) for name in list_recipes()}
RECIPES = {name: r for name, r in RECIPES.items() if isinstance(r, Recipe) and r.cluster.device != "npu"}
MEMORY_SAVER = """
import subprocess, sys, torch_memory_saver
with torch_memory_saver.configure_subprocess():
    subprocess.run([sys.executable, "-c", "print('{}')"], check=True)
"""


ENGINE_SETTINGS = {
    "attention_dp",
    "deepep",
    "deterministic",
    "engine_devices",
    "ep",
    "graph_sizes",
    "options",
    "routing_replay",
}


def served_by(engine):
    return [name for name, recipe in RECIPES.items() if recipe.rollout.engine == engine]


def placement_of(recipe, job):
    return Placement.of_training(recipe) if job == "training" else Placement.of_evaluation(recipe)


def set_ups(engine):
    """Return a recipe and a job for each distinct pair of a model and the settings that choose an engine's code."""
    found = {}
    for name, job in product(served_by(engine), ("training", "evaluation")):
        recipe = RECIPES[name]
        settings = recipe.rollout.model_dump(include=ENGINE_SETTINGS)
        kind = (
            recipe.train.precision,
            recipe.rollout.fp8 and job == "training",
            placement_of(recipe, job).colocated,
        )
        found.setdefault(json.dumps([recipe.model.sizes, settings, kind], sort_keys=True), (name, job))
    return list(found.values())


class FirstRank(Host):
    """Runs another program to its end in place of an engine's first node, and leaves out the other nodes."""

    def __init__(self, replace):
        super().__init__()
        self.replace, self.status = replace, None

    def start(self, command, *rest):
        if self.status is None:
            self.status = self.programs[super().start(self.replace(command), *rest)].wait()


def start_first_rank(kind, replace, recipe, job, folder):
    model = Architecture.from_config(recipe.model.sizes)
    config = model.completed(recipe.model.sizes) | {"dtype": "bfloat16"}
    if job == "training" and recipe.rollout.fp8:  # An evaluation serves the exported weights.
        config["quantization_config"] = quantization_config(model)
    (folder / "config.json").write_text(json.dumps(config))
    placement = placement_of(recipe, job)
    host = Inline(f"{__name__}:FirstRank", replace)
    nodes = SimpleNamespace(device="cuda", nodes=[Node("127.0.0.1", host, (0,))] * placement.nodes)
    kind(nodes, placement.engines[0], recipe, folder, folder / "log", placement.colocated)
    output = (folder / "log").read_text()
    assert host.target.status == 0, output[-6000:]
    return json.loads(output.splitlines()[-1])


def assert_planned_weights(found, recipe, job):
    rollout = recipe.rollout.model_copy(update={"fp8": recipe.rollout.fp8 and job == "training"})
    planned = make_plan(recipe.model_copy(update={"rollout": rollout})).footprint.engine["weights"]
    print(f"Weights: {found['weights'] / 1e9:.2f} GB, and {planned / 1e9:.2f} planned. {found}")
    assert planned == pytest.approx(found["weights"], rel=0.03)


@pytest.mark.parametrize(("name", "job"), set_ups("sglang"))
def test_sglang_builds_the_model_and_compiles_its_kernels(name, job, tmp_path):
    def rank(command):
        return [command[0], "-m", "tests.gpu_environment.sglang_rank", *command[4:]]

    recipe = RECIPES[name]
    found = start_first_rank(SGLang, rank, recipe, job, tmp_path)
    kernels = found["kernels"]
    assert found["missed"] == []
    assert (
        found["steps"] == ["EXTEND", "DECODE"] and kernels["nvcc"] and kernels["triton"] and kernels["cute"]
    )
    if recipe.rollout.deepep:
        kind = "fp8_fp4" if job == "training" else "bf16"
        assert {f"m_grouped_{kind}_gemm_nt_{way}" for way in ("contiguous", "masked")} <= {
            *kernels["deep_gemm"]
        }
    else:
        assert ("fused_moe_kernel" in kernels["triton"]) == bool(make_plan(recipe).model.experts)
    assert_planned_weights(found, recipe, job)


@pytest.mark.parametrize(("name", "job"), set_ups("vllm"))
def test_vllm_builds_the_model_and_chooses_its_kernels(name, job, tmp_path):
    def rank(command):
        return [command[4], "-m", "tests.gpu_environment.vllm_rank", *command[5:]]

    found = start_first_rank(Vllm, rank, RECIPES[name], job, tmp_path)
    assert found["attention"] == ["FlashAttentionImpl"] and found["receiver"] == "Receiver"
    assert len(found["experts"]) == 1
    assert_planned_weights(found, RECIPES[name], job)


@pytest.mark.parametrize("name", served_by("local"))
def test_transformers_builds_the_local_engines_model(name):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**RECIPES[name].model.sizes))
    assert model.num_parameters() == make_plan(RECIPES[name]).model.parameters


def test_a_colocated_scheduler_can_load_the_memory_saver(tmp_path):
    program = [sys.executable, "-c", MEMORY_SAVER]
    assert start_first_rank(SGLang, lambda _: program, load_recipe("qwen3_4b"), "training", tmp_path) == {}
