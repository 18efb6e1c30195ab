import os
import shutil

import pytest
from typer.testing import CliRunner

from milepost.chain.freeze import freeze
from milepost.cli import app
from milepost.errors import UserError
from milepost.maintenance.cleaning import find_spare, remove
from milepost.recipe import load_recipe
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, locked
from tests.standin import WEIGHTS, outcome


def clean(tiny):
    result = CliRunner().invoke(app, ["clean", f"--results={tiny.results}", "--delete"])
    assert result.exit_code == 0, result.exception
    return result.stdout


def test_a_branchs_checkpoint_stays_behind_a_link_and_after_a_move(tiny, tmp_path):
    (tmp_path / "scratch").mkdir()
    tiny.results.mkdir()
    (tiny.results / "runs").symlink_to(tmp_path / "scratch")
    run = tiny.go()
    freeze(*tiny.name(f"branch={run.checkpoint(2)}", "seed=1"))
    assert "starts from" in clean(tiny) and run.saved_steps() == [2]
    (tiny.results / "runs").unlink()
    (tmp_path / "scratch").rename(tiny.results / "runs")
    assert "starts from" in clean(tiny) and run.saved_steps() == [2]


def test_a_checkpoint_stays_for_a_recipe_that_has_not_been_started(tiny, monkeypatch):
    run = tiny.go()
    monkeypatch.chdir(tiny.path)
    tiny.recipe("config/recipes/later", branch=str(run.checkpoint(2)))
    assert "the recipe later" in clean(tiny) and run.saved_steps() == [2]


def test_checkpoints_stay_while_the_export_is_not_whole(tiny):
    run = tiny.go()
    spare, _ = find_spare(tiny.results)
    (run.export(4) / WEIGHTS).unlink()
    with pytest.raises(UserError, match="stays, as"):
        remove(spare[0])
    assert "has no whole model" in clean(tiny) and run.saved_steps() == [2, 4]


def test_checkpoints_stay_while_the_run_is_evaluated(tiny):
    run = tiny.go()
    with locked(next(run.path.glob("eval/*/step0"))):
        assert "is running" in clean(tiny) and run.saved_steps() == [2, 4]


def test_what_the_user_keeps_among_the_results_stays(tiny):
    run = tiny.go()
    for name in ("keep4", "step4-keep"):
        shutil.copytree(run.checkpoint(4), run.checkpoints / name, copy_function=os.link)
    theirs = [
        tiny.results / "models/mine/weights",
        tiny.results / "corpora/mine/text",
        run.checkpoint(2) / "notes",
    ]
    for file in theirs:
        tiny.write(file, "mine")
    assert outcome(longer := tiny.go("train.steps=5", "train.keep=3"))[0][-1]["step"] == 5
    clean(tiny)
    assert longer.saved_steps() == [] and all(file.exists() for file in theirs)
    assert all((run.checkpoints / name / "weights").exists() for name in ("keep4", "step4-keep"))


def test_a_converted_model_stays_when_its_original_has_gone(tiny):
    tiny.go()
    [model] = tiny.results.glob("models/*")
    tiny.write(file := model / "torch_dist" / "weights", "converted")
    Manifest(step="convert", outputs={"weights": hash_file(file)}).write(file.with_name(MANIFEST))
    (tiny.path / "base").rename(tiny.path / "away")
    assert "only whole copies" in clean(tiny) and file.exists()
    (tiny.path / "away").rename(tiny.path / "base")
    clean(tiny)
    assert not file.parent.exists()
    shutil.rmtree(tiny.results / "runs")
    clean(tiny)
    assert not model.exists() and (tiny.path / "base" / WEIGHTS).exists()


@pytest.mark.parametrize("name", [f"models/step2/{WEIGHTS}", "metrics.jsonl"])
def test_checkpoints_stay_while_they_can_restore_something(tiny, name):
    tiny.go("train.steps=2")
    ((run := tiny.go()).path / name).unlink()
    assert name in clean(tiny) and run.saved_steps() == [2, 4]


def test_a_checkpoint_past_the_last_step_stays_until_it_is_exported(tmp_path, monkeypatch):
    """The run was interrupted after step 70, and then asked for the model of step 40."""
    monkeypatch.chdir(tmp_path)
    run = RunFolder(tmp_path / "runs" / "quickstart" / "0")
    freeze(load_recipe("quickstart", ["train.steps=40"]), run)

    def finish(step):
        Manifest(step="train").write(run.trained(step))
        Manifest(step="export").write(run.export(step) / MANIFEST)

    for step in (40, 70):
        Manifest(step="checkpoint").write(run.checkpoint(step) / MANIFEST)
    finish(40)
    assert find_spare(tmp_path) == ([], [f"{run.path} has not finished"])
    finish(70)
    assert [spare.path.name for spare in find_spare(tmp_path)[0]] == ["step40", "step70"]
