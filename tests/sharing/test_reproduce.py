import getpass
import json
import shutil
import socket
import zipfile

import pytest
from typer.testing import CliRunner

from milepost.cli import app
from milepost.data import read_problems
from milepost.data.prepare import prepare
from milepost.errors import UserError
from milepost.evaluation.sampling import regrade
from milepost.maintenance.verifying import verify
from milepost.recipe import Data, Prompt
from milepost.sharing.bundle import write_bundle
from milepost.store import RunFolder
from tests.runs import tiny_settings
from tests.standin import standing_in
from tests.workflow.project import Project


def leave(tiny, run):
    """Bundle a run, keep only the model, and delete the project."""
    write_bundle(run.path, archive := tiny.path.parent / "paper.zip")
    (tiny.path / "base").rename(tiny.path.parent / "model")
    shutil.rmtree(tiny.path)
    return archive


def reproduce(*arguments, **options):
    with standing_in():
        return CliRunner().invoke(app, ["reproduce", "paper.zip", "again", *arguments], **options)


def test_a_bundle_names_nobody_and_verifies_anywhere(tiny, tmp_path):
    run = tiny.go("train.stop_at=2", "cluster.timeout_minutes=5")
    with zipfile.ZipFile(leave(tiny, run)) as packed:
        texts = {name: packed.read(name).decode() for name in packed.namelist()}
        packed.extractall(tmp_path)
    assert "--model FOLDER" in texts["paper/README.md"]
    for secret in (str(tmp_path), f'"{socket.gethostname()}"', f"/{getpass.getuser()}"):
        assert [name for name, text in texts.items() if secret in text] == []
    assert verify(RunFolder(tmp_path / "paper"))[1] == []
    assert regrade(next(tmp_path.glob("paper/eval/*/step0"))).score.value > 0


@pytest.mark.slow
@pytest.mark.parametrize("start", ["recipe", "export", "branch"])
def test_earlier_stages_are_trained_again_too(tiny, start):
    first = tiny.go()
    changes = {
        "recipe": {"model": {"source": "recipe:tiny", "load": "bridge"}},
        "export": {"model": {"source": str(first.model), "load": "bridge"}},
        "branch": {"branch": str(first.checkpoint(2))},
    }
    tiny.recipe("second", seed=1, **changes[start])
    with zipfile.ZipFile(leave(tiny, tiny.go(recipe="second"))) as packed:
        assert packed.read("paper/README.md").count(b"--model FOLDER") == 1
    result = reproduce("--yes", "--model=model")
    assert result.exit_code == 0, result.exception
    assert (
        "tiny: The metrics of all" in result.stdout
        and "second: The weights of step 4 are the same" in result.stdout
    )


def test_a_branch_knows_its_parent_after_its_checkpoint_has_gone(tiny):
    shutil.copytree(tiny.go().checkpoint(2), kept := tiny.path / "kept")
    branch = tiny.go("seed=1", f"branch={kept}")
    shutil.rmtree(kept)
    leave(tiny, branch)
    assert reproduce("--yes", "--model=model").stdout.count("steps are the same") == 2


def test_an_earlier_stage_is_trained_as_far_as_it_was_used(tiny):
    tiny.go()
    tiny.recipe("second", seed=1, model={"source": "recipe:tiny", "load": "bridge"})
    second = tiny.go(recipe="second")
    tiny.go("train.steps=2")
    leave(tiny, second)
    assert reproduce("--yes", "--model=model").stdout.count("step 4 are the same, bit for bit") == 2


@pytest.mark.parametrize("change", ["train.eval_every=null", "eval.held.samples=3"])
def test_scores_from_before_a_change_of_evaluation_are_no_difference(tiny, change):
    tiny.go("train.steps=2")
    leave(tiny, tiny.go(change))
    assert reproduce("--yes", "--model=model").stdout.endswith("The result is the same.\n")


@pytest.mark.parametrize("name", ["metrics.jsonl", "chat_template.jinja", "recipe.yaml", "data/train.jsonl"])
def test_a_damaged_run_is_not_bundled(tiny, tmp_path, name):
    file = (run := tiny.go()).path / name
    text = file.read_text().replace("prompts: 2", "prompts: 3")
    file.write_text(text if name == "recipe.yaml" else text[:-9])
    with pytest.raises(UserError, match=name):
        write_bundle(run.path, tmp_path / "paper.zip")


def test_it_asks_before_it_runs_code_and_checks_the_model(tiny, tmp_path):
    leave(tiny, tiny.go())
    for answer in ("", "n\n"):
        result = reproduce("--model=model", input=answer)
        assert "Nothing was run" in str(result.exception) and not (tmp_path / "again" / "results").exists()
    assert "--model" in str(reproduce(input="y\n").exception)
    (tmp_path / "model" / "generation_config.json").write_text("{}")
    assert "differs in generation_config.json" in str(reproduce("--yes", "--model=model").exception)


def test_a_copy_of_the_model_is_known_though_the_recipe_scaled_its_rope(tiny, tmp_path):
    leave(tiny, tiny.go("model.rope_scaling={type: yarn, factor: 2}"))
    (tmp_path / "model" / "LICENSE").write_text(
        "Its hash as a whole is now another, as a hub model's copy has."
    )
    result = reproduce("--yes", "--model=model")
    assert result.exit_code == 0, result.exception


def test_it_says_where_two_runs_first_part(tiny):
    leave(tiny, tiny.go())
    result = reproduce("--yes", "--model=model", "--set=seed=1")
    assert "The result differs" in str(result.exception)
    assert "first part at step 1" in result.stdout and "weights of step 4 differ" in result.stdout


def test_a_prepared_file_as_a_source_keeps_its_rows(tiny, tmp_path):
    run = tiny.go()
    prepare(
        Data(source=str(run.problems)),
        tmp_path / "again.jsonl",
        Prompt(),
        f"{tiny.path}/reward.py:score",
        None,
    )
    assert read_problems(tmp_path / "again.jsonl") == read_problems(run.problems)


@pytest.mark.slow
def test_a_real_run_is_reproduced_bit_for_bit_after_its_project_is_deleted(tmp_path):
    author, reader = Project(tmp_path / "author"), Project(tmp_path / "reader")
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, "modulus": 2 + n % 3} for n in range(8)]
    (author.path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (author.path / "checks.py").write_text("def fits(text, n):\n    return sum(text.encode()) % n == 0\n")
    (author.path / "own.py").write_text(
        "from checks import fits\ndef score(text, label, row):\n    return fits(text, row['modulus'])\n"
    )
    own = {
        "data": {"source": "sums.jsonl"},
        "reward": "own.py:score",
        "eval": {"sums": {"source": "sums.jsonl"}},
    }
    author.recipe("paper", tiny_settings("qwen3") | own)
    assert author.snakemake("train_paper").splitlines()[-1].startswith("Report: ")
    assert min(row["grad_norm"] for row in author.run("paper").read_metrics()) > 0
    author.call("milepost", "bundle", author.run("paper").path, tmp_path / "paper.zip")
    shutil.rmtree(author.path)
    output = reader.call(
        "milepost", "reproduce", tmp_path / "paper.zip", tmp_path / "empty", "--yes", "--no-ray"
    )
    assert "are the same, bit for bit" in output and output.count("so is every response") == 2
