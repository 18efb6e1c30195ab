"""What a recipe with a teacher may say, what `plan` makes of it, and what is read and logged without a reward."""

import json

import pytest

from milepost.cluster.placement import Placement, Slot
from milepost.data import read_problems
from milepost.data.prepare import prepare_training
from milepost.environments import Episode
from milepost.errors import GuardError, UserError
from milepost.launch.site import Site
from milepost.plan import make_plan
from milepost.recipe import load_recipe, run_id
from milepost.rl import guards
from milepost.rl.samples import Rollout
from milepost.store import RunFolder
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.runs import tiny_recipe

TEACHER = f"teacher={json.dumps({'source': 'owner/teacher', 'sizes': tiny_config('llama')})}"


@pytest.mark.parametrize("setting", ["rollout.samples=1", "reward=null"])
def test_only_a_teacher_allows(tmp_path, setting):
    assert not make_plan(tiny_recipe(tmp_path, setting, TEACHER)).problems
    with pytest.raises(UserError, match="or add a teacher"):
        tiny_recipe(tmp_path, setting)


def test_evaluation_sets_keep_a_reward(tmp_path):
    sets = "eval={a: {source: arithmetic}, b: {source: arithmetic, reward: last_number}}"
    recipe = tiny_recipe(tmp_path, TEACHER, "reward=null", sets)
    assert [recipe.reward_of(each) for each in recipe.eval.values()] == ["math", "last_number"]


def test_the_teachers_place_is_no_part_of_the_id(tmp_path):
    changes = ([], ["teacher.nodes=1", "teacher.parallel.tp=2"], ["teacher.weight=2"])
    plain, moved, weighed = (run_id(tiny_recipe(tmp_path, TEACHER, *each)) for each in changes)
    assert plain == moved != weighed


def test_the_teachers_nodes_follow_the_engines(tmp_path):
    placement = Placement.of_training(tiny_recipe(tmp_path, TEACHER, "teacher.nodes=2", "rollout.nodes=1"))
    assert (placement.nodes, placement.teacher) == (4, [Slot(2, 0), Slot(3, 0)])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["reward=null", "algorithm.resample=1"], "reward is null"),
        (["reward=null", "algorithm.retire_after=1"], "retire_after reads rewards"),
        (["rollout.samples=1", "algorithm.resample=1"], "a group has one sample"),
        (["teacher.parallel.pp=3", "cluster.devices=3"], "set teacher.parallel.last_stage"),
        (["teacher.sizes.max_position_embeddings=12"], "the teacher's context of 12"),
    ],
)
def test_plan_refuses(tmp_path, settings, said):
    [problem] = make_plan(tiny_recipe(tmp_path, TEACHER, *settings)).problems
    assert said in problem


def test_vocabularies_are_compared_and_not_their_sizes(tmp_path):
    student, teacher = tmp_path / "student", tmp_path / "teacher"
    generate_model(tiny_config("qwen3_moe"), student)
    generate_model(tiny_config("llama", vocab_size=288), teacher)
    recipe = tiny_recipe(tmp_path, "teacher.source=owner/teacher")
    plan = make_plan(recipe, student, teacher=teacher)
    assert not plan.problems and not plan.skipped

    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    [problem] = make_plan(recipe, student, teacher=teacher).problems
    assert "in 2 of the IDs: 64 is 'a' to the student and 'b' to the teacher" in problem


def test_plan_counts_the_teachers_memory():
    whole = make_plan(load_recipe("qwen3_4b_distill", ["teacher.parallel.ep=1"]))
    assert whole.teacher_bytes["weights"] == pytest.approx(2 * 30_532_122_624, rel=1e-6)
    assert not whole.problems and whole.footprint.host["teacher"] > 8 * whole.teacher_bytes["weights"]

    crowded = load_recipe("qwen3_4b_distill", ["teacher.parallel.ep=1", "rollout.nodes=1"])
    plan = make_plan(crowded, site=Site(gpu_memory_gb=70))
    assert "with the trainer's state" in plan.problems[0] and plan.remedy == "teacher.parallel.pp=2"

    apart = make_plan(load_recipe("qwen3_4b_distill", ["teacher.nodes=1"]))
    assert apart.placement.nodes == 2 and "teacher" not in apart.footprint.host


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bare.csv", "prompt\nWhy?\nHow so?\n"),
        ("labelled.csv", "question,answer,label\nWhy?,1,2\nWhy?,3,4\nHow so?,,\n"),
    ],
)
def test_without_a_reward_no_label_is_read(tmp_path, capsys, name, text):
    (tmp_path / name).write_text(text)
    recipe = tiny_recipe(tmp_path, TEACHER, "reward=null", f"data.source={tmp_path / name}")
    prepare_training(recipe, run := RunFolder(tmp_path / "run"), None)
    assert [problem.prompt[0]["content"] for problem in read_problems(run.problems)] == ["Why?", "How so?"]
    assert "column of labels" not in capsys.readouterr().err


def test_problems_without_a_reward_count_in_no_figure_of_rewards():
    graded = [Episode("p", (1,), reward=reward, source="sums") for reward in (1.0, 0.0)]
    taught = [Episode("q", (1,), source="chat")] * 2
    mixed = Rollout([graded, taught], [0, 1], 2, unrewarded=["chat"]).metrics()
    assert (mixed["reward"], mixed["equal_groups"], mixed["verdicts/wrong"]) == (0.5, 0, 2)
    assert "source/chat/reward" not in mixed and mixed["source/chat/share"] == 0.5


def test_a_teacher_does_not_hide_a_reward_that_never_varies(tmp_path):
    row = {
        "step": 1,
        "loss": 1,
        "grad_norm": 1,
        "logprob_gap": 0,
        "signal": 0,
        "reward": 1,
        "equal_groups": 1,
    }
    with pytest.raises(GuardError, match="advantage from its reward for 10 steps"):
        guards.check(tiny_recipe(tmp_path, TEACHER), [row] * 10)
