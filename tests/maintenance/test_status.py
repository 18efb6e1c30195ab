import re

import pytest
from typer.testing import CliRunner

from milepost.chain.freeze import freeze
from milepost.cli import app
from milepost.recipe import load_recipe
from milepost.store import RunFolder


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(folder, *overrides):
    freeze(load_recipe("quickstart", ["train.lr=3e-5", *overrides]), RunFolder(folder))


def last_column():
    header, *rows = CliRunner().invoke(app, ["status", "."]).stdout.splitlines()
    return [row[header.index("Differs in") :] for row in rows]


def test_status_tells_a_recipes_runs_apart(tmp_path):
    runs = {"mine/a": [], "mine/b": ["seed=1"], "mine/c": ["train.lr=1e-6"], "other/a": ["seed=2"]}
    for name, overrides in runs.items():
        start(tmp_path / "runs" / name, *overrides)
    assert last_column() == ["seed=0, train.lr=3e-05", "seed=1, train.lr=3e-05", "seed=0, train.lr=1e-06", ""]


def test_a_setting_that_only_one_record_has_is_not_shown_if_it_is_the_same(tmp_path):
    start(tmp_path / "runs/mine/a", "train.schedule=cosine")
    start(tmp_path / "runs/mine/b")
    assert last_column() == ['train.schedule="cosine"', 'train.schedule="constant"']


def test_an_edited_file_shows_by_its_hash(tmp_path):
    for name in "ab":
        (tmp_path / "sums.csv").write_text(f"question,answer\n{name},1\n")
        start(tmp_path / "runs/mine" / name, "data.source=sums.csv")
    start(tmp_path / "runs/mine/c")
    *edited, shipped = last_column()
    assert len(set(edited)) == 2 and all(re.fullmatch(r'data.source="sums.csv@\w{8}"', e) for e in edited)
    assert shipped == 'data.source="arithmetic"'


def test_a_text_is_shown_whole_and_on_one_line(tmp_path):
    opening = "Solve the problem step by step, and put the answer last."
    for name in "ab":
        start(tmp_path / "runs/mine" / name, f'prompt.system="{opening}\\n{name}"')
    assert last_column() == [f'prompt.system="{opening}\\n{name}"' for name in "ab"]


def test_an_unreadable_record_hides_no_run(tmp_path):
    for seed in range(3):
        start(tmp_path / f"runs/mine/{seed}", f"seed={seed}")
    (tmp_path / "runs/mine/1/run.json").write_text("")
    assert last_column() == ["seed=0", "", "seed=2"]
