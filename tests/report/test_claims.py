"""What a score may be taken for: published figures, a chosen snapshot, and the parts of a gain."""

import json
import shutil
from unittest.mock import patch

import pytest

from milepost.chain.steps import RunSteps
from milepost.errors import UserError
from milepost.evaluation.gains import split_gain
from milepost.evaluation.responses import Response
from milepost.evaluation.results import Evaluation
from milepost.grading import Verdict
from milepost.recipe import eval_key, load_recipe, run_id
from milepost.report.comparison import compare
from milepost.report.runs import RunResults
from milepost.report.scores import write_report
from milepost.store import MANIFEST, Manifest, RunFolder
from tests.report.runs import make_run, write_metrics

PUBLISHED = "eval.say.published={before: 0.6, value: 0.65, by: <b>Lab</b>}"


@pytest.fixture(autouse=True)
def _without_charts():
    with patch("milepost.report.page.charts", lambda _: []):
        yield


def test_published_figures_stand_beside_our_intervals(tmp_path):
    run = make_run(tmp_path / "run", range(6), range(21), PUBLISHED)
    printed = "\n".join(write_report(run.path))
    assert "The published 60.0% (<b>Lab</b>) lies outside that. Check the protocol." in printed
    assert "After training we measure 70.0%" in printed and "65.0% (<b>Lab</b>) lies inside" in printed
    assert "&lt;b&gt;Lab" in run.report.read_text()
    assert json.loads(run.scores.read_text())["say"]["published"]["value"] == 0.65


def test_the_starting_model_is_held_against_its_figure_while_training_goes_on(tmp_path):
    run = make_run(tmp_path / "run", range(15), [], PUBLISHED, "train.steps=20")
    shutil.rmtree(next(run.path.glob("eval/*/step20")))
    write_metrics(run)
    progress, start, _ = write_report(run.path)
    assert progress == "Training is at step 10 of 20. At step 5 the score on say was 0.400."
    assert "we measure 50.0%" in start and "60.0% (<b>Lab</b>) lies inside" in start
    assert progress in run.report.read_text() and not run.scores.exists()


def test_neither_a_figure_nor_a_choice_names_another_run_or_evaluation():
    plain = load_recipe("quickstart")
    stated = load_recipe("quickstart", [PUBLISHED.replace("say", "arithmetic"), "select_on=arithmetic"])
    assert (run_id(stated), eval_key(stated, "arithmetic")) == (run_id(plain), eval_key(plain, "arithmetic"))
    assert load_recipe("dr_grpo", ["eval.aime-2024.source=aime-2025"]).eval["aime-2024"].published is None
    with pytest.raises(UserError, match=r"published\.value is 43\.1"):
        load_recipe("quickstart", ["eval.arithmetic.published={value: 43.1, by: Lab}"])
    with pytest.raises(UserError, match="select_on is dev, which is no set"):
        load_recipe("quickstart", ["select_on=dev"])


def test_the_snapshot_is_chosen_on_one_set_and_reported_on_another(tmp_path):
    """The validation set has the problems 40 to 49. Step 4 is best there, and step 8 on the reported set."""
    (tmp_path / "dev.json").write_text(
        json.dumps([{"problem": f"Say {n}", "answer": n} for n in range(40, 50)])
    )
    settings = [
        f"eval.dev.source={tmp_path}/dev.json",
        f"eval.twin.source={tmp_path}/dev.json",
        "select_on=dev",
    ]
    solved = {4: [*range(12), *range(40, 48)], 8: [*range(27), 40], 10: [*range(18), 40, 41]}
    for step in solved:
        run = make_run(tmp_path / "run", range(3), solved[step], *settings, f"train.steps={step}")
    Manifest(step="export").write(run.export(4) / MANIFEST)
    printed = "\n".join(write_report(run.path))
    scores = json.loads(run.scores.read_text())
    assert (scores["say"]["after"]["value"], scores["say"]["selected"]["last"]["value"]) == (0.4, 0.6)
    assert [scores[name]["selected"]["shared_problems"] for name in ("say", "dev", "twin")] == [0, 10, 10]
    assert printed.count("chosen on this set") == 2 and "step 4, the best of 3 on dev" in printed
    assert run.best.resolve() == run.export(4)
    say, dev, _ = compare([str(run.path)], None)
    assert (say.after, say.flags) == (0.4, ["the best snapshot on dev"]) and "too high" in dev.flags[0]

    Manifest(step="checkpoint").write(run.snapshot(6) / MANIFEST)
    assert RunResults.read(run.path).unscored == ["say", "dev", "twin"]


def test_the_workflow_scores_the_snapshots_that_there_are_or_will_be(tmp_path):
    recipe = load_recipe("quickstart", ["select_on=arithmetic", "train.snapshot_every=3"])
    run = RunSteps.of(recipe, folder := RunFolder(tmp_path / "run"), tmp_path)

    def candidates():
        return [int(path.parent.name.removeprefix("step")) for path in run.before_selection()]

    assert candidates() == [0, 3, 6, 9, 10] and run.before_export(3) == [folder.trained(10)]
    for made in (folder.checkpoint(5), folder.snapshot(4)):  # It began with another snapshot_every.
        Manifest(step="checkpoint").write(made / MANIFEST)
    assert candidates() == [0, 4, 6, 9, 10] and run.before_export(4) == []


def evaluation(tmp_path, *problems):
    known = RunResults.read(make_run(tmp_path / "run", [], []).path).results["say"].before
    responses = [
        Response(problem.id, index, "", "", 1, False, False, Verdict(verdict), float(verdict == "correct"))
        for problem, verdicts in zip(known.problems, problems, strict=False)
        for index, verdict in enumerate(verdicts.split())
    ]
    return Evaluation(known.manifest, known.problems[: len(problems)], responses)


def test_the_parts_of_a_gain_are_those_worked_by_hand(tmp_path):
    before = evaluation(tmp_path, "cut_off cut_off", "no_answer wrong", "correct correct", "cut_off correct")
    after = evaluation(tmp_path, "correct wrong", "correct correct", "correct timeout", "correct wrong")
    parts = {name: part.gain.value for name, part in split_gain(before, after).items()}
    assert parts == {"in_time": 0.75 / 4, "in_form": 0.5 / 4, "right": 0.25 / 4, "graded": -0.5 / 4}
    assert sum(parts.values()) == after.score.value - before.score.value
