"""Recipes that start from others' results: their graph, their rehearsal and their scores."""

import json
import shutil

import pytest

from milepost.chain.pins import Uncounted, pin
from milepost.data import read_problems
from milepost.data.overlap import find_overlap
from milepost.evaluation.models import evaluate_model
from milepost.models import Architecture
from milepost.plan import make_plan
from milepost.recipe import load_recipe
from milepost.recipe.frozen import read_frozen
from milepost.rehearsal.stages import shrink_stages, stages_of
from milepost.report.runs import RunResults
from milepost.sharing.bundle import write_bundle
from milepost.store import Manifest
from tests.runs import column, tiny_settings, write_recipe
from tests.standin import fail_at, standing_in
from tests.workflow.project import Project


def test_a_stage_that_counts_epochs_names_the_next_by_its_last_step(tiny):
    tiny.recipe(train={"epochs": 2, "precision": "fp32"})
    tiny.recipe("second", model={"source": "recipe:tiny"}, teacher={"source": "recipe:tiny"})
    with pytest.raises(Uncounted, match="tiny, which has not begun"):
        tiny.name(recipe="second")
    first = tiny.go()
    second = pin(load_recipe(tiny.path / "second.yaml", (), [tiny.path]), tiny.results, folders=[tiny.path])
    assert second.model.revision == second.teacher.revision == f"{first.path.name}/step5"


def test_problems_that_an_earlier_stage_trained_on_are_flagged_also_in_a_bundle(tiny):
    tiny.recipe(data={"source": "held.jsonl"})
    tiny.go()
    tiny.recipe("second", model={"source": "recipe:tiny"}, data={"source": "sums.jsonl"})
    second = tiny.go(recipe="second")
    write_bundle(second.path, archive := tiny.path / "paper.zip")
    shutil.unpack_archive(archive, tiny.path)
    for path in (second.path, tiny.path / "paper"):
        result = RunResults.read(path).results["held"]
        assert not find_overlap(read_problems(second.problems), result.before.problems)
        assert result.twins.keys() == result.before.shares.keys()


def test_the_same_evaluation_is_sampled_once(tiny):
    run = tiny.go()
    recipe, [before], [after] = read_frozen(run), *(run.path.glob(f"eval/*/step{n}") for n in (0, 4))

    def evaluate(name, recipe):
        problems, others = before.with_name("problems.jsonl"), [before, after]
        with standing_in(fail_at("score", error=LookupError)):
            return evaluate_model(
                run.model, tiny.path / name, recipe, recipe.eval["held"], problems, None, others
            )

    evaluate("same", recipe)
    assert (tiny.path / "same" / "responses.jsonl").read_text() == (after / "responses.jsonl").read_text()
    with pytest.raises(LookupError):
        evaluate("other", recipe.model_copy(update={"seed": 1}))


@pytest.mark.parametrize("first", ["qwen3_4b_sft", "llama3_8b"])
def test_the_stages_of_a_rehearsal_share_one_model_that_suits_them_all(tmp_path, first):
    uneven = {"pp": 2, "tp": 1, "last_stage": 4}
    write_recipe(
        tmp_path / "second.yaml",
        {
            "extends": "qwen3_4b",
            "model": {"source": f"recipe:{first}"},
            "parallel": uneven,
            "keep_optimizer": True,
        },
    )
    write_recipe(tmp_path / "third.yaml", {"extends": "qwen3_4b_sft", "model": {"source": "recipe:second"}})
    shrunk = shrink_stages(stages_of("third", load_recipe("third", (), [tmp_path]), [tmp_path]), on_gpu=False)
    recipes = [each.recipe for each in shrunk.values()]
    assert [each.model.source for each in recipes] == [
        "generated",
        f"recipe:{first}.rehearsal",
        "recipe:second.rehearsal",
    ]
    assert all(
        each.model.sizes == recipes[0].model.sizes and not make_plan(each).problems for each in recipes
    )
    assert Architecture.from_config(recipes[0].model.sizes).layers % 6 == 0 and recipes[1].keep_optimizer


@pytest.mark.slow
def test_one_target_trains_sft_by_epochs_then_rl_and_reports_each_stage(tmp_path):
    project, tiny = Project(tmp_path), tiny_settings("qwen3", num_hidden_layers=1)
    (tmp_path / "few.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(7)))
    tiny["model"]["load"] = "bridge"
    chats = {"source": "few.csv", "batch": 4, "length": 64, "held_out": 0}
    train = {"epochs": 1, "lr": 1e-3, "precision": "fp32"}
    project.recipe(
        "first", {"model": tiny["model"], "cluster": tiny["cluster"], "chats": chats, "train": train}
    )
    tiny |= {"model": {"source": "recipe:first", "load": "bridge"}, "keep_optimizer": True}
    project.recipe("second", tiny | {"eval": {"few": {"source": "few.csv", "samples": 2}}})
    project.recipe("cells", {"extends": "second", "sweep": {"train.lr": [1e-3, 1e-4]}})
    for target in ("train_cells", "rehearse_cells"):
        counts = dict(
            line.split()
            for line in project.snakemake(target, "-n", "--quiet=rules").splitlines()
            if len(line.split()) == 2
        )
        assert (counts["train"], counts["evaluate"]) == ("3", "6")

    output = project.snakemake("train_second")
    first, second = project.run("first"), project.run("second")
    assert column(first, "step") == [1, 2] and not (first.path / "eval").exists()
    assert Manifest.read(second.checkpoint(3) / "manifest.json").details["counters"]["inherited"] == 2
    scores = json.loads(second.scores.read_text())["few"]
    sft, rl = scores["stages"]
    assert (sft["name"], rl["name"], sft["after"], rl["after"]) == (
        "first",
        "second",
        rl["before"],
        scores["after"],
    )
    assert scores["total_gain"]["value"] == pytest.approx(sft["gain"]["value"] + rl["gain"]["value"])
    models = {Manifest.read(each).inputs["model"] for each in second.path.glob("eval/*/*/manifest.json")}
    assert len(models) == 3 and "all stages: from" in output and "<th>first</th>" in second.report.read_text()
    assert "Nothing to be done" in project.snakemake("train_second")


def test_sft_is_evaluated_with_the_reward_of_the_recipe_that_it_extends(tmp_path):
    assert load_recipe("qwen3_4b_sft").reward == load_recipe("qwen3_4b").reward == "deepscaler"
    write_recipe(tmp_path / "taught.yaml", {"extends": "qwen3_4b_distill", "chats": {"source": "products"}})
    assert load_recipe(tmp_path / "taught.yaml").reward == "math"
