"""From a sweep's name to the table and the figures of a paper."""

import csv
import json
import os
import shutil

import pytest
from typer.testing import CliRunner

from milepost.cli import app
from milepost.errors import UserError
from milepost.report import latex
from milepost.report.comparison import compare
from milepost.report.names import find_run
from tests.report.runs import make_run

GSPO = "algorithm.name=gspo"
CELLS = {"a0": (6, "seed=0"), "a1": (12, "seed=1"), "b0": (21, "seed=0", GSPO), "b1": (27, "seed=1", GSPO)}
FAILED = {"b2": (3, "seed=2", GSPO), "b3": (3, "seed=3", GSPO)}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    results = tmp_path_factory.mktemp("project") / "results"
    for cell, (solved, *overrides) in (CELLS | FAILED).items():
        published = "eval.say.published={value: 0.75, by: 'Müller & 李 (100%)'}"
        run = make_run(results / f"runs/abl.{cell}/id", range(3), range(solved), published, *overrides)
        steps = range(1, 5 if cell in FAILED else 11)
        run.metrics.write_text("".join(json.dumps({"step": n, "reward": n * solved}) + "\n" for n in steps))
        if cell in FAILED:
            shutil.rmtree(next(run.path.glob("eval/*/step10")))
    run.progress.write_text(json.dumps({"failure": "/home/me is full"}))
    return results


@pytest.fixture(scope="module")
def printed(results):
    done = CliRunner().invoke(app, ["report", "abl", f"--results={results}"], catch_exceptions=False)
    return done.stdout


def rows_of(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_a_name_is_enough_and_what_has_not_finished_is_left_out(results, printed):
    table = rows_of(results / "comparisons/abl/comparison.csv")
    assert [(row["arm"], row["seeds"], float(row["after"])) for row in table] == [
        ("GRPO", "2", pytest.approx(0.3)),
        ("GSPO", "2", pytest.approx(0.8)),
    ]
    assert "Left out: abl.b2/id is unfinished, at step 4 of 10." in printed
    assert "Left out: abl.b3/id failed after step 4 of 10. /home/me is full" in printed
    source = (results / "comparisons/abl/comparison.tex").read_text()
    assert "abl.b3/id failed" in source and "/home/me" not in source
    assert r"Published on say: 75.0\% after (Müller \& (U+674E) (100\%))" in source


def test_each_curve_has_a_band_over_the_seeds(results, printed):
    folder = results / "comparisons/abl/curves"
    [last] = (row for row in rows_of(folder / "reward.csv") if (row["arm"], row["step"]) == ("GSPO", "10"))
    assert [float(last[key]) for key in ("seeds", "min", "mean", "max")] == [2, 210, 240, 270]
    scores = [
        (row["step"], float(row["min"]), float(row["max"])) for row in rows_of(folder / "score-say.csv")
    ]
    assert scores[:2] == [("0", 0.1, 0.1), ("10", 0.2, 0.4)]
    assert 'width="234pt"' in (folder / "score-say.svg").read_text()
    assert b"Type3" not in (pdf := (folder / "reward.pdf").read_bytes()) and b"MediaBox [ 0 0 234 " in pdf


def test_the_table_and_the_figures_compile_whatever_the_names(results, printed, tmp_path):
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pdflatex is not on the PATH")
    assert (results / "comparisons/abl/comparison_preview.pdf").read_bytes().startswith(b"%PDF")
    name = "".join(map(chr, range(0x180))) + r"\input{nowhere} 李 \\[1"
    (tmp_path / "comparison.tex").write_text(latex.table(["a"] * 7, [([name] * 7, [name])], [name]))
    (source := tmp_path / "paper.tex").write_text(latex.document(True, []))
    assert latex.compile_document(source) == tmp_path / "paper.pdf"
    (tmp_path / "comparison.tex").write_text(r"\unknown")
    assert latex.compile_document(source) is None and not (tmp_path / "paper.pdf").exists()


@pytest.mark.parametrize("baseline", ["gspo", "b1", "abl.b0", GSPO, f"abl {GSPO}"])
def test_the_baseline_by_any_of_its_names(results, baseline):
    assert compare([str(results / f"runs/abl.{cell}/id") for cell in CELLS], baseline)[0].arm == "GSPO"


def test_the_baseline_by_its_name_in_a_sweep_over_seeds(tmp_path):
    cells = {"old_long_seed-0": [], "old_seed-0": [GSPO]}
    runs = [make_run(tmp_path / f"runs/abl.{cell}/id", [], [1], *more) for cell, more in cells.items()]
    assert compare([str(run.path) for run in runs], "old")[0].arm == "GSPO"


def test_arms_that_came_out_the_same_are_flagged(tmp_path):
    runs = [make_run(tmp_path / f"runs/same.{n}/id", [], [1], *more) for n, more in enumerate([[], [GSPO]])]
    assert "the same responses as the baseline" in compare([str(run.path) for run in runs], None)[1].flags


def test_names_that_lead_to_no_one_run(results):
    assert find_run("abl.a1", results) == results / "runs/abl.a1/id"
    with pytest.raises(UserError, match=r"Name a cell: abl\.a0, abl\.a1"):
        find_run("abl", results)
    with pytest.raises(UserError, match="None of these runs has finished"):
        compare([str(results / f"runs/abl.{cell}/id") for cell in FAILED], None)
