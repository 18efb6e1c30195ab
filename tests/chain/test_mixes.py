"""Mixes and rewards in parts through whole runs, on stand-in ranks and engines."""

import json
from collections import Counter

import pytest

from milepost.data import Problem
from milepost.data.mix import Order
from milepost.evaluation.results import Evaluation
from milepost.evaluation.sampling import regrade
from milepost.maintenance.verifying import verify
from milepost.report.scores import write_report
from tests.report.runs import make_run
from tests.runs import column, untimed
from tests.standin import Killed, Tiny

MIX = {
    "a": {"source": "sums.jsonl", "weight": 3},
    "b": {"source": "held.jsonl", "reward": "math", "max_tokens": 2},
}


def test_each_stretch_of_draws_has_nearly_the_weights_shares():
    weights = {"a": 0.5, "b": 0.3, "c": 0.2}
    order = Order(
        [Problem(str(n), [], "", source=name) for name in weights for n in range(7)], weights, 0, None
    )
    drawn = [order.draw(place) for place in range(700)]
    for start in range(690):
        assert Counter(each.source for each in drawn[start : start + 10]) == {"a": 5, "b": 3, "c": 2}
    assert sorted([each.id for each in drawn if each.source == "c"][:7]) == list("0123456")


def test_a_problem_that_is_always_solved_is_retired():
    order, drawn = Order([Problem(str(n), [], "") for n in range(4)], {}, 0, 2), []
    for place in range(40):
        drawn.append((problem := order.draw(place)).id)
        order.record([(problem, problem.id == "0" or (problem.id == "1" and drawn.count("1") % 2))])
    assert (drawn.count("0"), order.retired) == (2, 1) and drawn.count("1") > 10


def test_a_mix_of_one_equals_data(tmp_path):
    (project := Tiny(tmp_path)).recipe("mixed", data=None, mix={"only": {"source": "sums.jsonl"}})
    mixed = [
        {k: v for k, v in row.items() if not k.startswith("source/")}
        for row in untimed(project.go(recipe="mixed"))
    ]
    assert mixed == untimed(project.go())


def test_a_mix_that_retires_problems_resumes_as_it_would_have_gone_on(tmp_path):
    def project(name):
        (made := Tiny(tmp_path / name)).write(
            "easy.py", "def score(text, label, row): return float(row['n'] < 2 or len(set(text)) > 3)"
        )
        rollout = {"prompts": 4, "samples": 2, "max_tokens": 4}
        made.recipe(
            data=None, mix=MIX, reward="easy.py:score", rollout=rollout, algorithm={"retire_after": 1}
        )
        return made

    def kill(phase):
        if phase == "eval":
            raise Killed

    with pytest.raises(Killed):
        (killed := project("killed")).go(reach=kill)
    run = killed.go()
    assert untimed(run) == untimed(project("whole").go()) and verify(run)[1] == []
    assert column(run, "source/a/share") == [0.75] * 4 and column(run, "retired")[1] > 1


def test_a_sample_without_a_reward_is_left_out_of_its_group(tmp_path):
    (project := Tiny(tmp_path)).write(
        "some.py", "def score(text): return None if max(text) < 'X' else len(set(text))"
    )
    run = project.go(
        "reward=" + str(tmp_path / "some.py:score"), "logging.rollouts=true", "rollout.prompts=4"
    )
    episodes = [json.loads(line) for line in run.rollout(1).read_text().splitlines()]
    scored = [each["reward"] for each in episodes if not each["left_out"]]
    [first, *_] = run.read_metrics()
    assert 0 < first["left_out"] == 16 - len(scored) and first["reward"] == pytest.approx(
        sum(scored) / len(scored)
    )


PARTS = "def right(response, label): return response.endswith(' ' + label)\ndef tidy(response): return 1\n"


@pytest.mark.slow
@pytest.mark.parametrize("weights", [(1, 1), (0.7, 0.2)])
def test_accuracy_is_that_of_the_correct_part_whatever_the_weights(tmp_path, weights):
    (file := tmp_path / "parts.py").write_text(PARTS)
    parts = {"correct": f"{file}:right", "tidy": f"{file}:tidy"}
    parts = {name: {"use": use, "weight": w} for (name, use), w in zip(parts.items(), weights, strict=True)}
    reward = f"reward={json.dumps(parts)}"
    run = make_run(tmp_path / "run", range(6), range(21), reward)
    assert "accuracy rose from 20.0% to 70.0%" in "\n".join(write_report(run.path))
    file.unlink()
    [folder] = run.path.glob("eval/*/step0")
    before = Evaluation.read(folder).manifest
    assert regrade(folder).manifest == before


def test_without_a_correct_part_there_is_a_mean_reward_and_no_accuracy(tmp_path):
    (file := tmp_path / "parts.py").write_text(PARTS)
    run = make_run(tmp_path / "run", range(6), range(21), f"reward={{a: '{file}:right', b: '{file}:tidy'}}")
    printed = "\n".join(write_report(run.path))
    assert "the mean reward went from 1.2 to 1.7. The change is +0.5 (95% interval +0.31 to +0.69)" in printed
    assert "accuracy rose" not in printed and "Accuracy<" not in run.report.read_text()
