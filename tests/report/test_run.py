"""The report of one run."""

import json
import os
import shutil
import subprocess
import zipfile
from html.parser import HTMLParser

import pytest

from milepost.errors import UserError
from milepost.evaluation.sampling import regrade
from milepost.report.runs import RunResults
from milepost.report.scores import write_report
from milepost.report.wording import cautions, headline
from milepost.sharing.bundle import write_bundle
from tests.report.runs import HOSTILE, make_run, write_metrics


@pytest.mark.parametrize(
    ("before", "after", "sentence"),
    [
        (range(6), range(21), "accuracy rose from 20.0% to 70.0%: +50.0 points (95% interval +"),
        (range(21), range(6), "accuracy fell from 70.0% to 20.0%: −50.0 points"),
        (range(15), range(3, 20), "is within noise"),
        ([], [0], "the model scores near 0: 0.0% before training and 3.3% after"),
    ],
)
def test_the_result_in_a_sentence(tmp_path, before, after, sentence):
    assert sentence in headline(
        RunResults.read(make_run(tmp_path / "run", before, after).path).results["say"]
    )


def test_a_gain_on_problems_that_were_trained_on_is_set_apart(tmp_path):
    run = make_run(tmp_path / "run", [29], [*range(10), 29], trained_on=range(10))
    [caution] = cautions(RunResults.read(run.path).results["say"])
    assert caution.startswith("10 of the 30 problems were also trained on. On the others the change is +0.0")


def test_more_steps_keep_the_earlier_scores(tmp_path):
    run = make_run(tmp_path / "run", range(6), range(12))
    assert write_report(run.path)[-2:] == [f"Scores: {run.scores}", f"Report: {run.report}"]
    write_report(make_run(run.path, range(6), range(21), "train.steps=20").path)
    scores = json.loads(run.scores.read_text())
    assert [scores["say"][key]["value"] for key in ("before", "after", "gain")] == [0.2, 0.7, 0.5]
    assert list(scores["say"]["gain"]) == ["value", "low", "high"]
    assert json.loads((run.path / "scores/step10.json").read_text())["say"]["after"]["value"] == 0.4


def test_a_run_with_no_evaluation_set_still_has_a_page(tmp_path):
    run = make_run(tmp_path / "run", [], [], "eval=null")
    write_report(run.path)
    assert json.loads(run.scores.read_text()) == {}
    assert "no evaluation set" in run.report.read_text()


def test_a_set_without_a_score_leaves_a_page_and_the_earlier_scores(tmp_path, capsys):
    run = make_run(tmp_path / "run", [], [1], f"eval.again.source={tmp_path}/test.json")
    write_report(run.path)
    assert list(json.loads(run.scores.read_text())) == ["say", "again"]
    shutil.rmtree(next(run.path.glob("eval/again-*/step10")))
    assert not any(line.startswith("Scores:") for line in write_report(run.path))
    assert list(json.loads(run.scores.read_text())) == ["say", "again"]
    assert "No score for again" in capsys.readouterr().err
    assert "On say," in run.report.read_text()
    assert "no score on again" in run.report.read_text()


def test_a_curve_holds_only_steps_that_were_graded_alike(tmp_path):
    make_run(tmp_path / "run", range(6), range(9), "train.steps=5")
    run = make_run(tmp_path / "run", range(6), range(12))
    curve = RunResults.read(run.path).curve("say")
    assert {step: score.value for step, score in curve.items()} == {0: 0.2, 5: 0.3, 10: 0.4}
    regrade(next(run.path.glob("eval/*/step5")), "math")
    assert list(RunResults.read(run.path).curve("say")) == [0, 10]


def test_a_bundle_holds_the_reward_that_regraded_the_run(tmp_path):
    run = make_run(tmp_path / "run", [], [])
    (tmp_path / "lenient.py").write_text("def score(response, label):\n    return 1")
    for folder in run.path.glob("eval/*/step*"):
        regrade(folder, f"{tmp_path}/lenient.py:score")
    write_bundle(run.path, tmp_path / "paper.zip")
    assert "paper/code/eval.say.reward/lenient.py" in zipfile.ZipFile(tmp_path / "paper.zip").namelist()


def test_before_and_after_must_be_graded_alike(tmp_path):
    run = make_run(tmp_path / "run", [], [])
    write_report(run.path)
    regrade(next(run.path.glob("eval/*/step10")), "math")
    with pytest.raises(UserError, match="differ in reward"):
        write_report(run.path)
    assert run.scores.exists()


def test_a_bundle_gives_the_same_report_with_nothing_else_at_hand(tmp_path):
    (home := tmp_path / "cluster").mkdir()
    (home / "scoring_part.py").write_text("def last(text):\n    return text.split()[-1]")
    (home / "scoring_whole.py").write_text(
        "from scoring_part import last\ndef score(r, x):\n    return last(r) == x"
    )
    run = make_run(home / "run", range(6), range(21), f"reward={home}/scoring_whole.py:score")
    write_report(run.path)
    expected = run.scores.read_text(), run.report.read_text()
    write_bundle(run.path, tmp_path / "paper.zip")
    (home / "scoring_part.py").write_text("def last(text):\n    return ''")
    with pytest.raises(UserError, match="has changed since the run used it"):
        write_bundle(run.path, tmp_path / "later.zip")
    shutil.rmtree(home)

    zipfile.ZipFile(tmp_path / "paper.zip").extractall(tmp_path)
    write_report(paper := tmp_path / "paper")
    assert ((paper / "scores.json").read_text(), (paper / "report.html").read_text()) == expected
    assert {path.name for path in paper.glob("code/reward/*")} == {"scoring_part.py", "scoring_whole.py"}
    assert "math-verify==" in (paper / "milepost.lock").read_text()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.slow
def test_in_a_browser_model_text_stays_text_and_nothing_is_loaded(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    run = make_run(tmp_path / "run", range(6), range(21), trained_on=range(3))
    write_metrics(run)
    write_report(run.path)
    # The page's policy would hide a missing escape, so it is taken out, and a script of ours looks around.
    probe = """<script>onload = () => document.body.dataset.seen = JSON.stringify({
        drawn: [...document.images].filter(image => image.naturalWidth > 0).map(image => image.alt),
        shown: [...document.querySelectorAll(".problem")].filter(p => p.offsetHeight).map(p => p.id),
        overflows: document.documentElement.scrollWidth > innerWidth})</script>"""
    html = run.report.read_text()
    assert "default-src 'none'" in html
    (tmp_path / "open.html").write_text(html.replace("Content-Security-Policy", "none") + probe)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-sync disable-background-networking dump-dom"
    )
    flags += " disable-component-update" + " no-sandbox" * (os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "open.html").as_uri() + "#say:9"]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)

    assert "run · Milepost" in page.texts
    assert f"{HOSTILE} 8" in page.texts
    assert [tag for tag, attributes in page.tags if tag == "script" or attributes.get("id") == "made"] == [
        "script"
    ]
    links = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert all(link.startswith(("#", "data:")) for link in links)
    seen = json.loads(dict(page.tags)["body"]["data-seen"])
    assert (len(seen["drawn"]), seen["shown"], seen["overflows"]) == (7, ["say:9"], False)


def test_a_reward_with_partial_credit_is_reported_by_its_mean(tmp_path):
    (tmp_path / "part.py").write_text(
        "def score(response, label):\n    return 0.75 if response.endswith(' ' + label) else 0.25\n"
    )
    run = make_run(tmp_path / "run", range(0), range(15), f"reward={tmp_path}/part.py:score")
    printed = "\n".join(write_report(run.path))
    assert "mean reward went from 0.25 to 0.5." in printed and "no response was correct" not in printed
    assert "mean reward went from 0.25 to 0.5." in run.report.read_text()
