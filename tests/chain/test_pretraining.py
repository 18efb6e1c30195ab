"""Pretraining keeps the promises that RL does. These runs have real ranks."""

import os
import random
import shutil
import signal
import zipfile
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

from milepost.chain import training
from milepost.cli import app
from milepost.corpus.tokenize import tokenize
from milepost.errors import UserError
from milepost.maintenance.cleaning import find_spare, remove
from milepost.maintenance.verifying import verify
from milepost.pretrain.run import PretrainingJob
from milepost.recipe.pretraining import Corpus
from milepost.sharing.bundle import write_bundle
from milepost.store import RunFolder
from tests.forked import forked_nodes
from tests.pretrain.runs import run, tiny_pretraining
from tests.runs import untimed

pytestmark = pytest.mark.slow


def write_text(path, seed=0):
    path.write_text("".join(random.Random(seed).choices("abcdef ", k=40_000)))
    return path


def go(project, *overrides, name="tiny"):
    recipe = tiny_pretraining(project, f"corpus.source={project}/a.txt", "corpus.split=90,10", *overrides)
    return run(recipe, project / "results/runs" / name / "0", export=True, results=project / "results")


def during(step, act):
    learn = PretrainingJob.learn

    def disturbed(self, batch):
        if len(self.history) == step:
            act()
        return learn(self, batch)

    return patch.object(PretrainingJob, "learn", disturbed)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    write_text((project := tmp_path_factory.mktemp("alone")) / "a.txt")
    return go(project)


def test_ctrl_c_a_move_and_damaged_files_change_nothing(alone, tmp_path):
    (first := tmp_path / "first").mkdir()
    write_text(first / "a.txt")

    def edit_and_interrupt():
        write_text(first / "a.txt", seed=1)
        os.kill(os.getpid(), signal.SIGINT)

    with during(2, edit_and_interrupt), pytest.raises(KeyboardInterrupt):
        go(first, "train.async_save=true")
    write_text((project := first.rename(tmp_path / "moved")) / "a.txt")
    assert RunFolder(project / "results/runs/tiny/0").saved_steps() == [2]
    next(project.glob("results/corpora/*/part0.bin")).write_bytes(b"")
    folder = go(project, "train.stop_at=3")
    for file in folder.index_maps.glob("train-*/*shuffle_index.npy"):
        np.save(file, np.load(file)[::-1])
    assert "shuffle_index.npy has changed" in verify(folder)[1][0]
    assert untimed(go(project)) == untimed(alone)


def test_nothing_is_saved_that_was_learnt_from_an_edited_indexed_corpus(tmp_path):
    tokenize(Corpus(source=str(write_text(tmp_path / "a.txt")), tokenizer="bytes"), tmp_path / "set")

    def edit():
        with (tmp_path / "set/part0.bin").open("r+b") as file:
            file.write(b"z")

    settings = [f"corpus.source={tmp_path}/set/part0", "corpus.split=1,0", "validation.batches=0"]
    with during(2, edit), pytest.raises(UserError, match="while it was being read"):
        go(tmp_path, *settings, "train.save_every=1", "train.async_save=true")
    assert RunFolder(tmp_path / "results/runs/tiny/0").saved_steps() == [1]


def test_two_stages_are_reproduced_after_cleaning_and_without_their_project(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = shutil.copytree(alone.path.parents[3], tmp_path / "project", symlinks=True)
    first = RunFolder(project / "results/runs/tiny/0")
    start = [f"model.source={first.checkpoint(4)}", "keep_optimizer=true"]
    start.append(f"corpus.source={write_text(project / 'b.txt', seed=1)}")
    go(project, *start, "train.stop_at=2", "validation.batches=2", name="second")
    second = go(project, *start, name="second")
    for spare in find_spare(project / "results")[0]:
        remove(spare)
    assert (first.saved_steps(), second.saved_steps(), verify(second)[1]) == ([4], [], [])
    write_bundle(second.path, tmp_path / "paper.zip")
    shutil.rmtree(project)
    with zipfile.ZipFile("paper.zip") as packed:
        assert [name for name in packed.namelist() if b"/project/" in packed.read(name)] == []
        assert packed.read("paper/README.md").count(b"--set corpus.source=PATH") == 2
    corpora = [f"--set=corpus.source={write_text(tmp_path / f'{seed}.txt', seed)}" for seed in (0, 1)]
    with patch.object(training, "open_nodes", forked_nodes):
        result = CliRunner().invoke(app, ["reproduce", "paper.zip", "again", corpora[0]])
        assert "does not hold b.txt, and nothing that was given" in str(result.exception)
        result = CliRunner().invoke(app, ["reproduce", "paper.zip", "again", *corpora, "--set=rollout.tp=1"])
    assert result.exit_code == 0, (result.exception, result.stdout)
    assert result.stdout.count("are the same, bit for bit") == 2
