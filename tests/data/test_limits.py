"""Inputs that once took minutes or gigabytes. `bench/limits.py` times them."""

import gzip
import random
import time
from unittest.mock import patch

import pytest

from bench.limits import TEMPLATES
from milepost.data import Chat, Problem, rows
from milepost.data.overlap import find_overlap
from milepost.errors import UserError
from milepost.recipe import Prompt
from milepost.recipe.document import parse_value
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config


def test_a_key_of_aliases_is_refused():
    with pytest.raises(UserError, match="a key should be a name"):
        parse_value("a: &a [x, x]\nb: &b [*a, *a]\n? *b\n: 1", "recipe")


def test_a_table_may_be_wide(tmp_path):
    (path := tmp_path / "wide.csv").write_text(
        ",".join(f"c{n}" for n in range(60_000)) + "\n" + "1," * 59_999 + "2\n"
    )
    began = time.process_time()
    [row] = rows.read_rows(path, lambda names: "c0" in names)
    assert row.cells["c59999"] == "2" and time.process_time() - began < 5


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", "x"), ("a.csv", "x"), ("a.json", "[\n")])
def test_an_endless_line_or_value_is_refused(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(rows, "MAX_TEXT", 1 << 20)
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode() * (3 << 20)))
    with pytest.raises(UserError, match="over 1,048,576 characters"):
        list(rows.read_rows(path, bool))


def test_a_huge_prompt_is_counted_only_until_it_is_too_long(tmp_path):
    generate_model(tiny_config("qwen3", num_hidden_layers=1), tmp_path)
    chat, huge = Chat(tmp_path, Prompt()), Problem("p", [{"role": "user", "content": "ab " * 100_000}], "1")
    with patch.object(chat.tokenizer, "encode", wraps=chat.tokenizer.encode) as encode:
        assert 1000 < chat.count(huge, 1000) < 300_000 and encode.call_count == 1
    assert chat.count(huge, 10**6) == len(chat.encode(huge))


def test_problems_of_one_template_are_twins_only_with_the_same_label():
    def problem(name, number, label):
        text = f"A train leaves the old station at dawn and runs for {number} hours. How many bridges does it cross?"
        return Problem(name, [{"role": "user", "content": text}], label)

    training = [problem("first", 3, "1"), problem("second", 4, "1")]
    assert find_overlap(training, [problem("alike", 5, "1"), problem("other", 6, "2")]) == {"alike": "first"}


def test_many_problems_of_few_templates_are_compared_quickly():
    draw = random.Random(0)
    texts = (draw.choice(TEMPLATES).format(*draw.sample(range(10**6), 2)) for _ in range(22_000))
    problems = [Problem(text, [{"role": "user", "content": text}], str(draw.randrange(2))) for text in texts]
    began = time.process_time()
    find_overlap(problems[:20_000], problems[20_000:])
    assert time.process_time() - began < 5
