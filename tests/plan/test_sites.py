"""What `plan` says of a recipe at a site, and of its memory."""

import re

import pytest
import yaml
from typer.testing import CliRunner

from milepost.cli import app
from milepost.errors import UserError
from milepost.launch.site import Site
from milepost.plan import make_plan
from milepost.plan.hardware import capability
from milepost.plan.memory import GB, total
from milepost.recipe import list_recipes, load_cells, load_recipe, run_id

H100 = {"gpu_type": "h100", "gpus_per_node": 8, "gpu_memory_gb": 80, "host_memory_gb": 768}


@pytest.mark.parametrize(
    ("name", "level"),
    [
        ("NVIDIA_A100-SXM4-80GB", 8.0),
        ("a10", 8.6),
        ("rtxa6000", 8.6),
        ("l40s", 8.9),
        ("H100_80GB", 9.0),
        ("gh200", 9.0),
        ("gb200", 10.0),
        ("tesla_v100", 7.0),
        ("ampere", 8.0),
        ("rtx2080ti", 7.5),
        ("h100-dell4", 9.0),
        ("mi300x", None),
        (None, None),
    ],
)
def test_a_gpu_is_known_by_slurms_name_for_it(name, level):
    assert capability(name) == level


@pytest.mark.parametrize(
    ("name", "site", "message"),
    [
        ("qwen3_235b", {"gpu_type": "a100"}, "rollout.fp8 needs a GPU that multiplies in FP8"),
        ("qwen3_235b", {"gpu_type": "l40s"}, "rollout.deepep needs a Hopper GPU"),
        ("qwen3_235b", {"gpu_type": "b200"}, "SGLang repacks FP8 scales"),
        ("qwen3_235b", {"gpus_per_node": 4}, "the site's nodes have 4 GPUs"),
        ("qwen3_235b", {"gpus_per_node": 6}, "the site's nodes have 6 GPUs"),
        ("qwen3_235b", {"host_memory_gb": 512}, "A node needs 561 GB during a save"),
        ("qwen3_235b_vllm", {}, "take 90 GB a device"),
        ("nemotron_nano_30b.ep-4", {}, "An engine needs 63 GB"),
        ("llama3_8b", {"gpu_memory_gb": 64}, "The trainer needs about 71 GB"),
        ("hyena_7b", {"gpu_type": "a100"}, "train.fp8 needs a GPU"),
    ],
)
def test_what_cannot_work_at_a_site_is_refused_with_settings_that_do(name, site, message):
    site, recipe = Site(**H100 | site), load_recipe(name)
    with pytest.raises(UserError, match=rf"(?s){message}.*it works with --set "):
        (plan := make_plan(recipe, site=site)).require()
    mended = load_recipe(name, plan.remedy.split())
    assert make_plan(mended, site=site).problems == []
    assert (run_id(mended) == run_id(recipe)) == ("fp8" not in plan.remedy)


def test_no_layout_is_named_that_needs_more_nodes_than_the_site_allows():
    plan = make_plan(load_recipe("qwen3_235b"), site=Site(host_memory_gb=256, max_nodes=16))
    assert plan.problems and plan.remedy is None


def test_the_235b_fits_nodes_of_768_gb_and_a_recipe_for_cpus_ignores_the_site():
    assert make_plan(load_recipe("qwen3_235b"), site=Site(**H100)).problems == []
    on_cpus = load_recipe("quickstart", ["cluster.device=cpu"])
    assert make_plan(on_cpus, site=Site(gpu_type="v100", gpu_memory_gb=1)).problems == []


@pytest.mark.parametrize("name", list_recipes())
def test_a_shipped_recipe_leaves_room_for_cuda(name):
    """A card has 6% more bytes than its name says, and `plan` leaves those to CUDA. This keeps 10% more free."""
    for recipe in load_cells(name).values():
        need = make_plan(recipe).footprint
        assert max(total(need.trainer), total(need.update)) < 0.9 * GB * recipe.cluster.memory_gb


def test_a_colocated_update_counts_both_sides():
    need = make_plan(load_recipe("nemotron_nano_30b")).footprint
    assert (need.update["trainer"], need.update["engine"]) == (
        need.trainer["weights"],
        need.engine["weights"],
    )
    assert "engine" not in make_plan(load_recipe("qwen3_235b")).footprint.update


def test_an_evaluation_is_sized_for_the_exported_weights():
    [problem] = make_plan(load_recipe("qwen3_235b", ["rollout.memory_fraction=0.15"])).problems
    assert "For eval.aime-2024, an engine needs 17 GB" in problem


@pytest.mark.parametrize(
    ("name", "overrides", "note", "noted"),
    [
        ("qwen3_235b_vllm", [], "An engine spans 8 nodes", True),
        ("qwen3_235b", [], "An engine spans", False),
        ("qwen3_4b", ["rollout.samples=64"], "An engine's cache holds 86 responses", True),
        ("qwen3_4b", [], "An engine's cache", False),
        ("nemotron_nano_30b", ["train.offload=false"], "the trainer and an engine take", True),
    ],
)
def test_a_wasteful_or_risky_layout_is_noted(name, overrides, note, noted):
    assert any(note in each for each in make_plan(load_recipe(name, overrides)).suggestions) == noted


def test_the_layout_that_a_note_names_is_accepted():
    [note] = (each for each in make_plan(load_recipe("qwen3_235b_vllm")).suggestions if "spans" in each)
    assert make_plan(load_recipe("qwen3_235b_vllm", re.findall(r"rollout\.\w+=\d+", note))).problems == []


def test_the_remedy_for_a_sweep_can_be_pasted_and_leaves_its_keys_alone(tmp_path):
    (site := tmp_path / "site.yaml").write_text(yaml.safe_dump(H100 | {"gpu_memory_gb": "80 GB"}))
    command = ["plan", "nemotron_nano_30b", f"--site={site}"]
    message = str(CliRunner().invoke(app, command).exception)
    assert message.startswith("nemotron_nano_30b.ep-2 has") and "parallel.ep=" not in message
    assert CliRunner().invoke(app, command + message.partition("it works with ")[2].split()).exit_code == 0


def test_a_site_refuses_too_many_nodes_and_names_what_it_cannot_check():
    plan = make_plan(load_recipe("qwen3_235b"), site=Site(max_nodes=4, gpu_type="mi300x"))
    assert "max_nodes allows 4" in plan.problems[0] and "mi300x" in plan.skipped[0]


def test_memory_in_megabytes_is_refused():
    with pytest.raises(ValueError, match="looks like MB"):
        Site(gpu_memory_gb=81559)
