"""The page on the Python interface: its names exist, and its examples print what it says."""

import re
from importlib import import_module
from math import prod

import yaml
from safetensors import safe_open

from milepost.weights.generate import generate_model
from tests.docs.pages import blocks
from tests.models.tiny import tiny_config
from tests.standin import Tiny
from tests.workflow.project import ROOT

PAGE = "docs/python.md"


def test_the_names_are_exported():
    rows = re.findall(r"^\| `(milepost\.\w+)` \|(.*?)\|", (ROOT / PAGE).read_text(), re.MULTILINE)
    assert len(rows) == 10
    for package, names in rows:
        assert set(re.findall(r"\w+", names)) <= set(import_module(package).__all__)


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    """A run on stand-in ranks takes the quickstart's place."""
    (project := Tiny(tmp_path / "tiny")).recipe(eval={"arithmetic": {"source": "held.jsonl"}})
    run = project.go()
    run.model.unlink(missing_ok=True)
    generate_model(tiny_config("llama"), run.model)
    (latest := tmp_path / "results/runs/quickstart/latest").parent.mkdir(parents=True)
    latest.symlink_to(run.path)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    printed = []
    for example in blocks(PAGE, "python"):
        exec(example, {})
        printed.append(capsys.readouterr().out)
    check, read, grade, inspect, translated = printed
    assert [check, grade] == blocks(PAGE, "text")
    assert re.fullmatch(r"4 steps on \d+ problems\nAccuracy is between \d+% and \d+%\n", read)
    with safe_open(next(run.model.glob("*.safetensors")), "np") as file:
        count = sum(prod(file.get_slice(name).get_shape()) for name in file.offset_keys())
    assert inspect.split() == [str(count)] * 2
    assert yaml.safe_load(translated)["rollout"]["samples"] == 16
