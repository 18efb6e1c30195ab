"""The processes that do algebra and run a user's function."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from milepost.errors import UserError
from milepost.grading import Grader, Verdict, pool


def grade(grader, response, label="4", row=None):
    return grader.submit(response, label, row or {}, cut=False, opened_thinking=False).result()


def workers(parent=None):
    return [
        child for child in psutil.Process(parent).children() if "milepost.grading.worker" in child.cmdline()
    ]


@pytest.fixture
def reward(tmp_path):
    def write(code):
        (tmp_path / "my_reward.py").write_text(code)
        return f"{tmp_path / 'my_reward.py'}:score"

    return write


def test_workers_start_when_needed_serve_any_thread_and_stop():
    with Grader("math") as grader, ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade, grader, r"\boxed{4}").result().verdict == Verdict.correct
        assert not workers()
        assert thread.submit(grade, grader, r"\boxed{2^2}").result().verdict == Verdict.correct
        [worker] = workers()
        if sys.platform == "linux":
            assert not any("torch" in mapped.path for mapped in worker.memory_maps())
        worker.kill()
        assert grade(grader, r"\boxed{2^2}").verdict == Verdict.error
    assert not workers()


@pytest.mark.slow
def test_endless_algebra_is_a_timeout_and_grading_goes_on():
    with Grader("math") as grader:
        assert grade(grader, r"\boxed{9^{9^{9^9}}}", "8^{8^{8^8}}").verdict == Verdict.timeout
        assert grade(grader, r"\boxed{2^2}").verdict == Verdict.correct


@pytest.mark.slow
def test_nothing_but_a_models_numerals_reaches_python():
    """sympy makes a number by compiling Integer(...) or Float('...'). Nothing else may be compiled."""
    check = r"""
import sys
from milepost.grading.algebra import is_equal
compiled = []
sys.addaudithook(lambda event, args: event == "compile" and compiled.append(str(args[0])))
for text in ["print(73737)", r"\text{print(73737)}", "73737.real", "73737_2", "73737E2", "2**73737",
             r"\begin{pmatrix} print(73737) & 1 \end{pmatrix}", r"\operatorname{print}(73737)", "73,737 + 1",
             r"\variable{print}(73737)", r"\{73737, \text{exit()}\}", r"73737\% + 1", "073737 + 1"]:
    assert not is_equal(text, "x + 1")
print(*(source for source in compiled if "73737" in source), sep="\n")
"""
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for source in result.stdout.splitlines():
        assert re.fullmatch(r"""b.(Integer|Float) \('?[\d.E]+'? \).""", source)


def test_a_users_function_gets_the_row_only_if_it_takes_one(reward):
    with Grader(
        reward("def score(response, label, row):\n    print('hi')\n    return row['worth']")
    ) as grader:
        assert grade(grader, "a", row={"worth": 0.25}).reward == 0.25
        assert grade(grader, "a", row={"worth": 1}).verdict == Verdict.correct
    with Grader(reward("def score(response, label):\n    return response == label")) as grader:
        assert [grade(grader, response).reward for response in "45"] == [1, 0]


def test_a_users_function_that_fails_never_scores(reward):
    code = "import os\ndef score(response, label):\n    return eval(response)"
    faults = {
        "1 / 0": "ZeroDivisionError on line 3",
        "{}": "returned {}",
        "float('nan')": "returned nan",
        "'1'": "returned '1'",
        "os._exit(7)": "status 7",
    }
    with Grader(reward(code)) as grader:
        for response, message in faults.items():
            with pytest.raises(UserError, match=message):
                grade(grader, response)


def test_a_function_that_cannot_be_loaded(reward):
    with Grader(reward("import not_installed")) as grader, pytest.raises(UserError, match="not_installed"):
        grade(grader, "4")
    with pytest.raises(UserError, match="no reward 'maths'"):
        Grader("maths")


def test_a_function_that_hangs_is_a_timeout(reward, monkeypatch):
    monkeypatch.setattr(pool, "WALL_SECONDS", 0.2)
    with Grader(reward("import time\ndef score(response, label):\n    time.sleep(600)")) as grader:
        assert grade(grader, "4").verdict == Verdict.timeout


def test_a_busy_worker_dies_with_its_parent(reward):
    spec = reward("def score(response, label):\n    print('busy', flush=True)\n    while True: pass")
    script = (
        "from milepost.grading import Grader\n"
        f"Grader({spec!r}).submit('', '', {{}}, cut=False, opened_thinking=False).result()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as parent:
        assert parent.stderr.readline() == "busy\n"
        assert len(workers(parent.pid)) == 1
        parent.kill()
        parent.communicate(timeout=60)  # The pipe ends only when the worker, which shares it, is gone.
