"""The guides, followed from their own text. A tiny recipe hides the shipped one that each extends.

Whole runs are slow, so two guides are followed where a run is made anyway: own-task.md in
tests/workflow/test_local.py, and sft-then-rl.md in tests/workflow/test_install.py.
"""

import csv
import json
import runpy
import shutil

import pytest

from milepost.recipe import load_recipe
from milepost.rehearsal.shrinking import shrink
from tests.docs.pages import blocks, commands, follow, type_in, write_files
from tests.environments import own
from tests.runs import NOISE, column, tiny_settings, untimed
from tests.workflow.project import ROOT, Project, train_recipe

pytestmark = pytest.mark.slow


def tiny(**sizes):
    settings = tiny_settings("qwen3", **sizes)
    settings["model"]["load"] = "bridge"
    return settings


def test_an_agent_trains_reports_rehearses_and_is_reproduced(tmp_path, monkeypatch):
    """A random model calls no tool, so the evaluation set has an environment that calls one for it."""
    project, guide = Project(tmp_path), "docs/guides/agent.md"
    shutil.copy(own.__file__, tmp_path / "mine.py")
    (tmp_path / "few.jsonl").write_text(json.dumps({"question": "What is 2 + 40?", "answer": 42}) + "\n")
    calling = {"source": "few.jsonl", "tools": ["mine.py:fickle"], "environment": "mine.py:three_turns"}
    settings = tiny(max_position_embeddings=2048) | {
        "data": {"source": "products"},
        "eval": {"sums": calling},
    }
    settings["rollout"] |= {"prompts": 2, "max_turn_tokens": 4}
    settings |= {"prompt": {"template_file": "chatml"}, "algorithm": {"entropy": 0.01}}
    project.recipe("calculator", settings)
    write_files(guide, project)
    printed, run = follow(guide, project), project.run("agent")
    assert runpy.run_path(tmp_path / "agent_tools.py")["multiply"]("12 * 34") == 408
    assert column(run, "turns") == [2, 2, 2] and column(run, "reward/first_try") == [0, 0, 0]
    assert min(column(run, "grad_norm")) > 0 and "That is wrong." in printed["milepost samples agent -n 1"]
    assert "tool fickle" in run.report.read_text()

    monkeypatch.chdir(tmp_path)
    rehearsal = train_recipe(shrink(load_recipe("agent"), on_gpu=False).recipe, tmp_path / "rehearsal")
    assert column(rehearsal, "turns") == [2, 2] and min(column(rehearsal, "grad_norm")) > 0

    project.call("milepost", "bundle", run.path, "agent.zip")
    for name in ("mine.py", "agent_tools.py", "agent_environment.py"):
        (tmp_path / name).unlink()
    assert "bit for bit" in project.call("milepost", "reproduce", "agent.zip", "again", "--yes", "--no-ray")


def test_the_runs_of_the_ablation_share_their_model(tmp_path):
    project, guide = Project(tmp_path), "docs/guides/ablation.md"
    write_files(guide, project)
    assert blocks(guide, "text")[0] in project.call("milepost", "plan", "ablation")
    jobs = project.snakemake("train_ablation", "-n").split("Job stats:")[-1].split()
    counts = {
        name: jobs[jobs.index(name) + 1] for name in ("download", "convert", "quantize", "train", "compare")
    }
    assert counts == {"download": "1", "convert": "1", "quantize": "1", "train": "4", "compare": "1"}
    assert not (tmp_path / "results").exists()


def test_an_ablation_on_a_mix_of_maths_code_and_choice_ends_in_a_table(tmp_path, monkeypatch):
    """It has one seed, as each run costs the start of its processes. test_paper.py compares several."""
    project, guide = Project(tmp_path), "docs/guides/ablation.md"
    rows = {
        "math": {"question": "What is 2 + 40?", "answer": 42},
        "code": {"text": "Add one.", "code": "def add(x): return x + 1", "test_list": ["assert add(1) == 2"]},
        "choice": {"question": "Which?", "choices": ["this", "that"], "answer": 1},
    }
    sets = {}
    for name, row in rows.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row) + "\n")
        reward = {"correct": name, "noise": {"use": NOISE, "weight": 0.5}}
        sets[name] = {"source": f"{name}.jsonl", "reward": reward}
    settings = tiny() | {
        "data": None,
        "mix": sets,
        "eval": {"code": sets["code"]},
        "grading": {"spread": True},
    }
    settings["rollout"]["prompts"] = 3
    project.recipe("quickstart", settings)
    write_files(guide, project)
    sweep = tmp_path / "config" / "recipes" / "ablation.yaml"
    sweep.write_text(sweep.read_text().replace("seed: [0, 1]", "seed: [0]"))
    follow(guide, project)
    assert project.processes() == []

    table = list(csv.DictReader((tmp_path / "paper" / "comparison.csv").read_text().splitlines()))
    assert [row["set"] for row in table] == ["code", "code"]
    assert [row["arm"] for row in table] == ["algorithm.divide_by_std=true", "algorithm.divide_by_std=false"]
    for name in ("paper/comparison.html", "paper/comparison.tex", "paper/curves/reward.pdf", "grpo.zip"):
        assert (tmp_path / name).stat().st_size > 0
    run = project.run("ablation.grpo_seed-0")
    assert all(column(run, f"source/{name}/share") == [1 / 3] * 4 for name in rows)
    assert "Reward by source" in run.report.read_text()

    monkeypatch.chdir(tmp_path)
    for overrides in (["train.stop_at=1"], []):
        resumed = train_recipe(load_recipe("ablation.grpo_seed-0", overrides), tmp_path / "resumed")
    assert untimed(run) == untimed(resumed) and min(column(run, "grad_norm")) > 0


def test_the_first_day_on_a_cluster_as_far_as_it_needs_none(tmp_path):
    """test_slurm.py runs the commands that need Slurm, and tests/rehearsal a whole rehearsal."""
    project, guide = Project(tmp_path), "docs/guides/cluster.md"
    write_files(guide, project)
    on_slurm = [
        "salloc --nodes=2 milepost doctor --site slurm/site.yaml",
        "snakemake --profile slurm train_small",
        "milepost status",
    ]
    assert [command for command in commands(guide) if command in on_slurm] == on_slurm
    printed = {
        command: type_in(command + " --dry-run" * ("rehearse_" in command), project)
        for command in commands(guide)
        if command not in on_slurm
    }
    plan = printed["milepost plan small --site slurm/site.yaml"]
    assert blocks(guide, "text") == [plan]
    jobs = printed["snakemake --profile slurm train_small --dry-run"]
    assert all(word in jobs for word in ("slurm_account=my_lab", "slurm_partition=gpu", "gres=gpu:h100:8"))
    assert "runs/small.rehearsal/" in printed["snakemake rehearse_small"]


def test_the_readme_has_only_commands_that_make_knows_or_a_guide_runs(tmp_path):
    guided = {command for page in ROOT.glob("docs/guides/*.md") for command in commands(page)}
    others = [command for command in commands("README.md") if command not in guided]
    assert others == ["make run", "make test"]
    run, test = (type_in(command, Project(tmp_path)) for command in others)
    assert "snakemake train_quickstart" in run and "pytest" in test
