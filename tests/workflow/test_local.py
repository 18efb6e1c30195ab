"""The workflow on one machine, under Ray. The run is the one that the guide to your own task makes."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest
from transformers import AutoModelForCausalLM

from milepost.recipe import load_recipe
from milepost.store import RunFolder
from milepost.weights.generate import generate_model
from tests.docs.pages import commands, type_in, write_files
from tests.models.tiny import tiny_config
from tests.runs import column, tiny_settings, untimed
from tests.workflow.project import Project, train_recipe, wait_for

pytestmark = pytest.mark.slow

NOTHING = "Nothing to be done"
STEPS = 12
GUIDE = "docs/guides/own-task.md"
TRAIN = "snakemake train_trips"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The guide, followed on a generated mixture. Its training is interrupted by Ctrl-C, and started again."""
    project = Project(tmp_path_factory.mktemp("a project"))
    generate_model(tiny_config("qwen3_moe"), project.path / "base")
    settings = tiny_settings() | {"model": {"source": "base"}, "algorithm": {"tis": True}}
    settings["rollout"]["fp8"] = True
    settings["train"] |= {"steps": STEPS, "save_every": 2, "snapshot_every": 8}
    project.recipe("quickstart", settings)
    write_files(GUIDE, project)
    project.printed = {}
    for command in commands(GUIDE):
        if command == TRAIN:
            interrupt(project)
        project.printed[command] = type_in(command, project)
    return project


def interrupt(project):
    first = project.start(*TRAIN.split())
    wait_for(lambda: project.run("trips").saved_steps() or first.poll() is not None)
    os.killpg(first.pid, signal.SIGINT)
    assert first.wait(60) != 0
    project.left_behind = psutil.wait_procs(project.processes(), timeout=5)[1]
    project.interrupted = project.log.read_text()
    project.status = project.call("milepost", "status")


def test_ctrl_c_leaves_no_process_and_loses_no_checkpoint(project, tmp_path, monkeypatch):
    run = project.run("trips")
    assert project.left_behind == []
    assert "Interrupted. The same command goes on after step" in project.interrupted
    assert project.interrupted.splitlines()[-1] == f"Interrupted. To go on: {TRAIN}"
    assert "interrupted" in project.status and "Resuming after step" in project.printed[TRAIN]
    monkeypatch.chdir(project.path)
    calm = train_recipe(load_recipe("trips"), tmp_path / "run")
    assert untimed(run) == untimed(calm) and max(column(run, "grad_norm")) > 0


def test_the_guide_ends_in_scores_a_report_and_a_model(project):
    run, printed = project.run("trips"), project.printed
    assert set(json.loads(run.scores.read_text())["held_out"]) >= {"before", "after", "gain"}
    assert run.report.name in printed[TRAIN] and "left)" in printed[TRAIN]
    assert "Warning" not in project.interrupted and min(column(run, "reward/brief")) > 0
    assert AutoModelForCausalLM.from_pretrained(run.model).config.num_experts == 8
    assert "finished" in printed["milepost status"] and "flies from" in printed["milepost samples trips"]
    assert "On held_out, " in printed["milepost report trips"]
    assert "as they were written" in project.call("milepost", "verify", run.path)


def test_term_saves_the_step_and_ends_with_our_lines(project, tmp_path):
    copy = Project(shutil.copytree(project.path, tmp_path / "copy", symlinks=True))
    run, longer = copy.run("trips"), "set=train.steps=500 train.save_every=500"
    snakemake = copy.start("snakemake", "train_trips", "--config", longer)
    wait_for(lambda: len(run.read_metrics()) > STEPS or snakemake.poll() is not None)
    snakemake.terminate()
    assert snakemake.wait(120) != 0 and STEPS < run.saved_steps()[-1] == len(run.read_metrics()) < 500
    assert copy.log.read_text().splitlines()[-1].startswith("Interrupted. To go on: snakemake train_trips")


def test_the_same_command_mends_a_copy_that_has_lost_files(project, tmp_path):
    """`cp -rL` has made folders of the links, and the site file has a mistake that a local run need not mind."""
    copy = Project(shutil.copytree(project.path, tmp_path / "copy"))
    (copy.path / "profiles/slurm/site.yaml").write_text("acount: lab")
    (copy.path / "config/recipes/odd{name}.yaml").write_text("extends: trips")
    run = RunFolder(copy.path / project.run("trips").path.relative_to(project.path))
    for file in (*run.path.glob("eval/*/step0/responses.jsonl"), *run.export(STEPS).glob("*.safetensors")):
        file.unlink()
    output = copy.snakemake("train_trips")
    assert "rule train:" not in output and "odd{name}.yaml has no targets" in output
    assert run.scores.read_text() == project.run("trips").scores.read_text()
    assert "as they were written" in copy.call("milepost", "verify", run.path)
    assert "acount" in copy.snakemake("--profile", "slurm", "-n", "train_trips", status=2)


def test_harmless_acts_do_nothing(project, tmp_path):
    assert NOTHING in project.snakemake("train_trips")
    for path in (
        project.path / "held_out.csv",
        *project.path.glob("base/*"),
        *project.path.glob("results/models/*/*/*.json"),
    ):
        os.utime(path, (time.time() + 1,) * 2)
    for rules in project.path.glob("workflow/rules/*.smk"):
        rules.write_text(
            rules.read_text()
            .replace('"{MILEPOST', '"true && {MILEPOST')
            .replace('"{params.mile', '": && {params.mile')
        )
    assert NOTHING in project.snakemake("train_trips")
    # A new name in W&B and a copy of the tree both change the frozen recipe, which the report shows.
    copy = Project(shutil.copytree(project.path, tmp_path / "copy", symlinks=True, copy_function=shutil.copy))
    output = copy.snakemake("train_trips", "--config", "set=logging.wandb.project=a logging.wandb.name=b")
    assert copy.run("trips").path.name == project.run("trips").path.name
    assert [line for line in output.splitlines() if line.startswith("localrule")] == [
        "localrule report:",
        "localrule train_trips:",
    ]


def test_more_steps_continue_and_a_new_rate_starts_beside(project, tmp_path):
    copy = Project(shutil.copytree(project.path, tmp_path / "copy", symlinks=True))
    run = copy.run("trips")
    before = untimed(run), run.scores.read_text()
    dry = copy.snakemake("train_trips", "-n", "--config", "set=train.lr=2e-3")
    assert "rule train:" in dry and run.path.name not in dry and "rule convert" not in dry
    assert [path.name for path in run.path.parent.iterdir() if not path.is_symlink()] == [run.path.name]
    assert (
        copy.snakemake("train_trips", "--config", f"set=train.steps={STEPS + 1}").count("rule evaluate:") == 1
    )
    assert untimed(run)[:STEPS] == before[0] and column(run, "step")[-1] == STEPS + 1
    assert (run.path / "scores" / f"step{STEPS}.json").read_text() == before[1]
    assert run.model.resolve() == run.export(STEPS + 1) and (run.export(STEPS) / "config.json").exists()


def test_snapshots_are_scored_on_a_set_added_later(project, tmp_path):
    copy = Project(shutil.copytree(project.path, tmp_path / "copy", symlinks=True))
    output = copy.snakemake(
        "evaluate_trips", "--config", "set=eval.held_out=null eval.later.source=held_out.csv"
    )
    run = copy.run("trips")
    assert "rule train:" not in output and output.count("rule evaluate:") == 3
    assert {path.parent.name for path in run.path.glob("eval/later-*/*/manifest.json")} == {
        "step0",
        "step8",
        f"step{STEPS}",
    }
    assert list(json.loads(run.scores.read_text())) == ["later"]


def test_snakemakes_report_holds_the_page(project):
    project.snakemake("train_trips", "--report", "all.html")
    assert "report.html" in (project.path / "all.html").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trian": {}}, "trian is not a setting. Did you mean train?"),
        ({"data": {"source": "gone.jsonl"}}, "there is no file gone.jsonl"),
        ({"parallel": {"pp": 3}, "cluster": {"devices": 3}}, "4 layers do not split over pp=3"),
        ({"model": {"source": "someone/model"}}, "HF_ENDPOINT"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(tmp_path, change, message):
    project = Project(tmp_path, environment={"HF_ENDPOINT": "http://127.0.0.1:9"})
    project.recipe("wrong", tiny_settings() | change)
    output = project.snakemake("train_wrong", status=2)
    assert message in output and "Traceback" not in output and len(output) < 600
    assert not (tmp_path / "results").exists()
