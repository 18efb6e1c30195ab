"""Sets of choices and of programs, and the other forms in which rows come."""

import csv
import json
import os
import shutil

import pytest

from milepost.data import read_problems
from milepost.data.prepare import prepare
from milepost.errors import UserError
from milepost.recipe import Data, Prompt
from milepost.recipe.rewards import Grading, Part
from milepost.store import Manifest, manifest_path

needs_sandbox = pytest.mark.skipif(
    not (shutil.which("bwrap") or "CI" in os.environ), reason="needs bubblewrap"
)
CITIES = ["Rome", "Paris", "Oslo"]


def prepared(folder, rows, reward, kind="jsonl"):
    source = rows
    if isinstance(rows, list):
        with (source := folder / f"rows.{kind}").open("w", newline="") as file:
            if kind == "csv":
                file.write("My export\n")
                csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows), []])
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
    prepare(Data(source=str(source)), folder / "out.jsonl", Prompt(), reward, None, grading=Grading())
    return read_problems(folder / "out.jsonl")


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "columns",
    [
        {"choices": CITIES, "answer": 1},
        {"options": CITIES, "answer": "B", "answer_index": 1},
        {"passage": None, "options": ["(A)Rome", "(B)Paris", "(C)Oslo"], "label": "B", "answer": None},
        {"choices": {"text": CITIES, "label": list("ABC")}, "answerKey": "B"},
        {"A": "Rome", "B": "Paris", "C": "Oslo", "Answer": "b"},
        {"choices": CITIES, "answer": "Paris"},
    ],
)
def test_every_layout_of_choices_gives_one_problem(tmp_path, columns, kind):
    [problem] = prepared(tmp_path, [{"Question": "The capital of France?"} | columns], "choice", kind)
    assert (
        problem.text.startswith("The capital of France?\n\n(A) Rome\n(B) Paris\n(C) Oslo\n\n")
        and problem.label == "B"
    )


def test_the_default_reward_letters_them_too(tmp_path):
    [problem] = prepared(tmp_path, [{"question": "France?", "choices": CITIES, "answer": 1}], "math")
    assert "(B) Paris" in problem.text and "boxed" in problem.text and problem.label == "B"


def test_labels_counted_from_1_are_refused(tmp_path):
    with pytest.raises(UserError, match="counted from 0"):
        prepared(tmp_path, [{"question": "Norway?", "choices": CITIES, "answer": 3}], "choice")


@pytest.mark.parametrize(
    "columns",
    [
        {"Correct Answer": "yes"} | {f"Incorrect Answer {n}": f"no {n}" for n in (1, 2, 3)},
        {"choices": ["yes", "a", "b", "c"], "answer": 0},
    ],
)
def test_options_are_shuffled_where_the_right_one_always_comes_first(tmp_path, columns):
    problems = prepared(tmp_path, [{"question": f"Is it {n}?"} | columns for n in range(40)], "choice")
    assert {each.label for each in problems} == set("ABCD") and all(
        f"({each.label}) yes" in each.text for each in problems
    )


@pytest.mark.parametrize(("name", "count"), [("aqua_rat", 250), ("mmlu_pro_responses", 200)])
def test_published_choices_need_no_settings(shared, tmp_path, name, count):
    problems = prepared(tmp_path, shared / "data" / "choice" / f"{name}.jsonl", "choice")
    assert len(problems) >= count and all(each.text.count(f"\n({each.label}) ") == 1 for each in problems)


@needs_sandbox
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_program_is_asked_for_by_name_and_a_failing_solution_is_listed(tmp_path, kind):
    rows = [
        {"text": f"Add {n}.", "code": "def add(x): return x + 1", "test_list": [f"assert add(1) == {n + 1}"]}
        for n in (1, 2)
    ]
    assert "assert add(1) == 2" in prepared(tmp_path, rows, "code", kind)[0].text
    assert (
        Manifest.read(manifest_path(tmp_path / "out.jsonl")).details["findings"]["failing_solution"]["count"]
        == 1
    )


@needs_sandbox
def test_programs_on_standard_input_need_no_settings(shared, tmp_path):
    problems = prepared(tmp_path, shared / "data" / "code" / "stdin_stdout.jsonl", "code")
    assert len(problems) == 5 and all(each.row["tests"]["cases"] for each in problems)


def test_two_equal_columns_are_one_prompt_as_long_as_they_are_equal(tmp_path):
    rows = [{"problem": text, "question": text, "answer": 1} for text in ("One?", "Uno?")]
    assert len(prepared(tmp_path, rows, "math")) == 2
    with pytest.raises(UserError, match="line 3: the prompt could be problem or question"):
        prepared(tmp_path, [*rows, rows[0] | {"question": "Two?"}], "math")


def test_text_parts_are_read_and_templated_prompts_refused(shared, tmp_path):
    content = [{"type": "text", "text": "What is "}, {"type": "text", "text": "1?"}]
    assert (
        prepared(tmp_path, [{"prompt": [{"role": "user", "content": content}], "label": 1}], "math")[0].text
        == "What is 1?"
    )
    with pytest.raises(UserError, match="through it twice"):
        prepared(tmp_path, shared / "cases" / "templated.jsonl", "math")


def test_a_users_reward_keeps_what_only_it_can_tell_apart_and_is_called_once(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def fine(response, row): return row['tests']\ndef faulty(response, row): return row['x']\n"
    )
    rows = [
        {"id": n, "prompt": text, "tests": tests}
        for n, (text, tests) in enumerate([("a\n b", 1), ("a\nb", 1), ("a\nb", 2), ("a\nb", 2)])
    ]
    problems = prepared(tmp_path, rows, f"{tmp_path}/mine.py:fine")
    assert len({each.id for each in problems}) == len(problems) == 3
    assert problems[0].id == prepared(tmp_path, [rows[0] | {"label": 1}], "math")[0].id
    with pytest.raises(UserError, match="KeyError on line 2"):
        prepared(tmp_path, rows, f"{tmp_path}/mine.py:faulty")


@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([{"choices": {"text": CITIES, "label": ["1", "2", "3"]}, "answerKey": key} for key in "13"], "AC"),
        ([{"choices": [2, 1, 12], "answer": value} for value in (2, 12)], "AC"),
        ([{"choices": [2, 1, 0], "answer": index} for index in (2, 0)], "CA"),
    ],
)
def test_a_number_is_the_options_own_label_or_text_where_the_set_shows_that(tmp_path, rows, labels):
    rows = [{"question": f"Question {n}?"} | row for n, row in enumerate(rows)]
    assert "".join(problem.label for problem in prepared(tmp_path, rows, "choice")) == labels


def test_operands_called_a_and_b_are_no_options(tmp_path):
    [problem] = prepared(tmp_path, [{"question": "3 - 2?", "a": 3, "b": 2, "answer": 1}], "math")
    assert (problem.text, problem.label) == ("3 - 2?", "1")


def test_a_chat_that_lists_its_options_keeps_them_once(tmp_path):
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "France? A. Rome B. Paris"},
    ]
    [problem] = prepared(tmp_path, [{"prompt": chat, "options": CITIES[:2], "answer": "B"}], "choice")
    assert problem.prompt[0] == chat[0] and problem.text.startswith("France? A. Rome B. Paris\n\nChoose")


@pytest.mark.parametrize(
    ("reward", "columns"),
    [
        ("choice", {"choices": CITIES, "answer": 1}),
        pytest.param("code", {"test_list": ["assert f() == 1"]}, marks=needs_sandbox),
    ],
)
def test_a_prepared_file_is_a_source_again(tmp_path, reward, columns):
    first = prepared(tmp_path, [{"question": "Which?"} | columns], reward)
    assert prepared(tmp_path, (tmp_path / "out.jsonl").rename(tmp_path / "again.jsonl"), reward) == first


def test_a_part_written_for_trl_knows_that_prompts_are_text(tmp_path):
    (tmp_path / "own.py").write_text("def f(completions, **_): return [len(completions[0].split())]")
    parts = {"correct": Part(use="math"), "words": Part(use=f"{tmp_path}/own.py:f")}
    assert prepared(tmp_path, [{"prompt": "2 + 3?", "answer": 5}], parts)[0].plain
