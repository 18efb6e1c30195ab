"""Rewards as people write them: in parts, by name, for verl and TRL, slow, and careless."""

import time

import psutil
import pytest

from milepost.data import Problem
from milepost.errors import UserError
from milepost.grading import Grader
from milepost.plan import make_plan
from milepost.recipe import load_recipe
from milepost.recipe.rewards import Grading, Part

ROW = {"data_source": "sums", "extra_info": {"bonus": 0.5}, "level": 3}


def write(folder, text):
    (folder / "mine.py").write_text(text)
    return f"{folder}/mine.py:reward"


def grades(reward, responses=("It is \\boxed{5}",), plain=False, **settings):
    problem = Problem("one", [{"role": "user", "content": "2 + 3?"}], "5", ROW, plain=plain)
    with Grader(reward, Grading(**settings)) as grader:
        attempts = [
            problem.attempt([{"role": "assistant", "content": text}], False, False) for text in responses
        ]
        return [future.result() for future in list(map(grader.grade, attempts))]


@pytest.mark.parametrize(
    ("function", "reward", "verdict"),
    [
        ("def reward(text, answer, extra): return extra['level'] * (answer in text)", 3, "correct"),
        ("def reward(prompt, messages): return len(messages) * (prompt == '2 + 3?')", 2, "correct"),
        (
            "def reward(prompt, completion, answer): return answer == '5' and 'boxed' in completion",
            1,
            "correct",
        ),
        ("def reward(response, row, scale=2): return scale * row['level']", 6, "correct"),
        ("def reward(solution_str, answer): return answer in solution_str", 1, "correct"),
        ("def reward(solution_str, **more): return more.get('extra_info', {}).get('bonus', 0)", 0.5, "wrong"),
        ("import numpy\ndef reward(solution_str): return {'score': 0.5, 'acc': numpy.True_}", 0.5, "correct"),
        ("def reward(response, *, level): return level", 3, "correct"),
        ("def reward(response): return {'correct': 0, 'format': 1.5}", 1.5, "wrong"),
        ("def reward(response): return {'correct': True, 'length': -0.5}", 0.5, "correct"),
        (
            "def reward(data_source, solution_str, ground_truth, extra_info=None):\n"
            "    return {'score': extra_info['bonus'], 'acc': ground_truth in solution_str, 'pred': data_source}",
            0.5,
            "correct",
        ),
        (
            "def reward(solution_str, ground_truth, method='strict', score=1.0): return score * (method == 'strict')",
            1,
            "correct",
        ),
        (
            "def reward(completions, solution, **kwargs):\n"
            "    return [kwargs['level'][0] * (s in c[0]['content']) for c, s in zip(completions, solution)]",
            3,
            "correct",
        ),
        ("import asyncio\ndef reward(response): return asyncio.run(asyncio.sleep(0, 1))", 1, "correct"),
    ],
)
def test_a_function_gets_what_it_names(tmp_path, function, reward, verdict):
    [grade] = grades(write(tmp_path, function))
    assert (grade.reward, grade.verdict) == (reward, verdict)


def test_trls_function_gets_text_where_the_prompts_are_text(tmp_path):
    reward = write(
        tmp_path,
        "def reward(prompts, completions, **_): return [len(c + p) for c, p in zip(completions, prompts)]",
    )
    assert grades(reward, ["abc"], plain=True)[0].reward == 9


def test_parts_are_weighted_and_the_correct_one_decides(tmp_path):
    tidy = write(tmp_path, "def reward(response): return None if '?' in response else 1")
    parts = {"correct": Part(use="math", weight=0.7), "tidy": Part(use=tidy, weight=2)}
    right, wrong, unsure = grades(parts, ["\\boxed{5}", "\\boxed{6}", "\\boxed{5}?"])
    assert (right.reward, right.verdict, right.parts) == (2.7, "correct", {"correct": 1, "tidy": 1})
    assert (wrong.reward, wrong.verdict, unsure.left_out) == (2, "wrong", True)


def test_trls_none_omits_only_its_own_part(tmp_path):
    other = write(tmp_path, "def reward(completions, **_): return [None]")
    [grade] = grades({"correct": Part(use="math"), "other": Part(use=other)})
    assert (grade.reward, grade.left_out) == (1, False) and grades(other)[0].left_out


def test_other_parts_do_not_decide_accuracy_when_the_correct_one_abstains(tmp_path):
    other = write(tmp_path, "def reward(completions, **_): return [None]")
    [grade] = grades({"correct": Part(use=other), "other": Part(use="math")})
    assert (grade.reward, grade.verdict) == (1, "error")


def test_verls_function_gets_its_ground_truth_as_the_column_has_it(tmp_path):
    with Grader(
        write(tmp_path, "def reward(solution_str, ground_truth): return ground_truth == 5")
    ) as grader:
        row = {"reward_model": {"ground_truth": 5}}
        assert grader.submit("", "5", row, cut=False, opened_thinking=False).result().reward == 1


def test_async_calls_overlap_up_to_the_concurrency_and_time_out_alone(tmp_path):
    reward = write(
        tmp_path,
        "import asyncio\nflying = set()\nasync def reward(response):\n    flying.add(response)\n"
        "    await asyncio.sleep(99 if response == '7' else 0.1)\n    count = len(flying)\n"
        "    flying.remove(response)\n    return count\n",
    )
    found = grades(
        reward, list(map(str, range(60))), concurrency=20, timeout_seconds=2, on_timeout="leave_out"
    )
    assert [n for n, grade in enumerate(found) if grade.left_out] == [7] and found[7].verdict == "timeout"
    assert 5 <= max(grade.reward for grade in found) <= 11


@pytest.mark.parametrize("ending", ["time.sleep(99)", "return 1"])
def test_nothing_that_a_function_starts_outlives_it(tmp_path, ending):
    start = f"subprocess.run('setsid sleep 99 >/dev/null 2>&1 & echo $! > {tmp_path}/pid', shell=True)"
    grades(
        write(tmp_path, f"import subprocess, time\ndef reward(response):\n    {start}\n    {ending}\n"),
        timeout_seconds=2,
    )
    time.sleep(0.2)
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_functions_memory_is_limited(tmp_path):
    with pytest.raises(UserError, match=r"passed grading\.memory_gb"):
        grades(write(tmp_path, "def reward(response): return len(bytearray(10**9))"), memory_gb=0.5)


def test_a_key_of_data_does_not_remove_an_inherited_mix():
    with pytest.raises(UserError, match="mix takes the place of data"):
        load_recipe("quickstart", ["mix.a.source=arithmetic", "data.max_prompt_tokens=9"])


def test_plan_finds_a_misspelt_function_before_the_model_is_here(tmp_path):
    spec = write(tmp_path, "def reward(response): return 1").replace(":reward", ":rewrad")
    with pytest.raises(UserError, match=r"has no function rewrad\. Did you mean reward"):
        make_plan(load_recipe("quickstart", [f"reward={{correct: math, own: {spec}}}"])).require()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            "reward={a: {use: math, wieght: 2}}",
            r"^[^\n]*reward\.a\.wieght is not a setting. A part has use, weight[^\n]*$",
        ),
        ("reward={a: maths}", "reward.a.use is 'maths', but should be math"),
        ("judge.url=https://me:secret@host/v1", r"^(?!.*secret@host/v1').*no password"),
        ("mix={a: {source: arithmetic, wieght: 1}}", "Did you mean mix.a.weight"),
    ],
)
def test_a_mistake_in_the_recipe_gets_one_clear_line(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", [setting])


def test_setting_one_part_keeps_the_reward_that_was_there():
    reward = load_recipe("quickstart", ["reward.boxed={use: math, weight: 0.1}"]).reward
    assert reward == {"correct": Part(use="last_number"), "boxed": Part(use="math", weight=0.1)}
