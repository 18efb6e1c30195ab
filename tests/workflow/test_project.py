"""What surrounds the workflow: its schema, its use as a module, its messages, and freeing the disk."""

import json
import re

import jsonschema
import pytest
import yaml

from milepost.chain.folders import generate
from milepost.errors import UserError
from milepost.maintenance.cleaning import find_spare, remove
from milepost.recipe import list_recipes, manual
from milepost.recipe.document import Document
from milepost.store import MANIFEST, locked
from milepost.workflow.project import init
from tests.models.tiny import tiny_config
from tests.pretrain.runs import run as train
from tests.pretrain.runs import tiny_pretraining
from tests.runs import column, tiny_settings
from tests.workflow.project import ROOT, Project

SLURM = ("--profile", "slurm", "-n")


def test_the_schema_and_the_table_of_settings_are_current():
    """`make docs` writes them."""
    assert json.loads((ROOT / "config" / "recipe.schema.json").read_text()) == manual.json_schema()
    assert (ROOT / "docs" / "settings.md").read_text() == manual.markdown()
    assert not re.search(r"\|  \|$", manual.markdown(), re.MULTILINE), "a setting has no description"


def test_the_schema_takes_the_shipped_recipes_and_no_misspelt_key():
    validator = jsonschema.Draft202012Validator(manual.json_schema())
    for path in list_recipes().values():
        validator.validate(Document.read(path).settings)
    assert validator.is_valid({"eval": {"old": None}, "rollout": {"fp8": True}})
    for wrong in (
        {"trian": {}},
        {"train": {"lr": -1}},
        {"eval": {"a": {"sample": 1}}},
        {"corpus": {"lenght": 1}},
    ):
        assert not validator.is_valid(wrong)


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "Makefile").write_text("mine")
    with pytest.raises(UserError, match="has Makefile already"):
        init(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["Makefile"]


@pytest.mark.slow
def test_snakemakes_lint_finds_only_what_the_manual_explains(tmp_path):
    found = set(
        re.findall(r"^    \* (.*?)\.?:$", Project(tmp_path).snakemake("--lint", status=1), re.MULTILINE)
    )
    assert found == {"Specify a conda environment or container for each rule"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nodes"),
    [("qwen3_235b_vllm", 8), ("nemotron_nano_4b", 1), ("nemotron_nano_30b", 1), ("hyena_7b_finetune", 1)],
)
def test_a_dry_run_on_slurm_asks_for_the_recipes_nodes(tmp_path, name, nodes):
    output = Project(tmp_path).snakemake(*SLURM, f"train_{name}")
    requests = re.findall(r"^rule train:\n(?:    .*\n)*?    resources: (.*)", output, re.MULTILINE)
    assert requests and all(f"nodes={nodes}," in f"{each}," and "gres=gpu:8" in each for each in requests)
    assert ("rule convert:" in output) == name.startswith("hyena")
    assert ("rule compare:" in output) == name.startswith("nemotron")


@pytest.mark.slow
def test_another_workflow_pretrains_then_learns_by_epochs_and_adds_a_rule(tmp_path):
    """The Snakefile is the manual's."""
    project = Project(tmp_path)
    [snakefile] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "install.md").read_text(), re.DOTALL)
    (tmp_path / "Snakefile").write_text(snakefile)
    (tmp_path / "few.csv").write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(7)))
    project.recipe("base", {"extends": "llama3_small", "train": {"steps": 2, "warmup": 0}, "profile": None})
    settings = tiny_settings() | {
        "model": {"source": "recipe:base", "load": "bridge"},
        "data": {"source": "few.csv"},
    }
    settings["train"] |= {"epochs": 2}
    project.recipe("mine", settings)
    project.snakemake("best_step")
    run = project.run("mine")
    assert column(run, "step") == [1, 2, 3] and max(column(run, "logprob_gap")) < 1e-4
    assert (
        yaml.safe_load(run.recipe.read_text())["model"]["revision"]
        == f"{project.run('base').path.name}/step2"
    )
    assert json.loads((tmp_path / "best_step.json").read_text())["reward"] == max(column(run, "reward"))
    assert "Nothing to be done" in project.snakemake("best_step")


@pytest.mark.slow
def test_a_failed_job_ends_with_its_cause_which_status_repeats(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "bad.jsonl").write_text('{"question": "1 + 1?", "answer": 2}\n{"question": \n')
    project.recipe("bad", tiny_settings() | {"data": {"source": "bad.jsonl"}})
    ending = project.snakemake("prepare_bad", "--until", "prepare", status=1).partition("prepare failed. ")[2]
    for text in (ending, project.call("milepost", "status")):
        assert "bad.jsonl, line 2: this is not valid JSON" in text


@pytest.mark.slow
def test_clean_frees_only_what_nothing_needs(tmp_path):
    def trained(name, *overrides):
        recipe = tiny_pretraining(tmp_path, "train.steps=2", "train.save_every=1", *overrides)
        return train(recipe, tmp_path / "runs" / name / "0", export=True, results=tmp_path)

    done = trained("done")
    stopped = trained("stopped", f"model.source={done.checkpoint(2)}", "train.stop_at=1")
    generate(tiny_config("qwen3"), tmp_path / "models" / "forgotten-0123456789ab" / "hf")
    with locked(done.path):
        assert [each.path.name for each in find_spare(tmp_path)[0]] == ["forgotten-0123456789ab"]
    spare, kept = find_spare(tmp_path)
    names = sorted(each.path.name.partition("-")[0] for each in spare)
    assert names == ["forgotten", "step1", "torch_dist", "train", "validation"]
    assert len(kept) == 2
    for each in spare:
        remove(each)
    assert done.saved_steps() == [2] and stopped.saved_steps() == [1] and (done.model / MANIFEST).exists()
    assert column(trained("stopped", f"model.source={done.checkpoint(2)}"), "step") == [1, 2]
