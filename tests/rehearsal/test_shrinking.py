import pytest

from milepost.plan import make_plan
from milepost.recipe import Recipe, list_recipes, load_recipe
from milepost.rehearsal.shrinking import shrink
from tests.runs import column
from tests.workflow.project import Project


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("name", list_recipes())
def test_a_shrunken_recipe_keeps_its_kinds_of_parallelism(name, on_gpu):
    recipe = load_recipe(name)
    small = shrink(recipe, on_gpu=on_gpu).recipe
    assert make_plan(small).problems == []
    for key in ("tp", "pp", "vp", "cp", "ep", "etp"):
        assert (getattr(small.parallel, key) > 1) == (getattr(recipe.parallel, key) > 1)
    assert bool(small.parallel.last_stage) == bool(recipe.parallel.last_stage)
    if isinstance(recipe, Recipe):
        stand_in = not on_gpu and any(word in name for word in ("vllm", "nemotron", "qwen3_5", "gpt_oss"))
        lengths = {"overlong": {"tokens"}}  # these shrink with the responses
        kept = small.algorithm.model_dump(exclude=lengths)
        assert kept == recipe.algorithm.model_dump(exclude=lengths)
        assert small.rollout.engine == ("local" if stand_in else recipe.rollout.engine)


def test_a_rehearsal_names_the_sizes_that_it_does_not_try():
    recipe = load_recipe("nemotron_nano_30b", ["parallel.ep=4"])
    assert "The layout has ep 2 for 4." in shrink(recipe, on_gpu=False).replaced


@pytest.mark.slow
def test_the_235b_rehearses_with_no_network(tmp_path):
    project = Project(tmp_path, environment={"HF_HUB_OFFLINE": "1"})
    output = project.snakemake("rehearse_qwen3_235b", timeout=1200)
    assert "The rehearsal passed" in output and "cannot do rollout.deepep on a CPU" in output
    run = project.run("qwen3_235b.rehearsal")
    assert len(list(run.logs.glob("trainer*.log"))) == 8 and min(column(run, "grad_norm")) > 0
    assert project.processes() == []
    other_layout = project.snakemake("rehearse_qwen3_235b", "-n", "--config", "set=train.recompute=false")
    assert "rule train:" in other_layout
