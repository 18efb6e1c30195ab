"""Whatever is edited during a run, it finishes as it began or is refused."""

import json
import re
import shutil
from datetime import datetime
from unittest.mock import patch

import pytest

from milepost.chain.steps import RunSteps
from milepost.data import Chat, Problem
from milepost.errors import UserError
from milepost.maintenance.verifying import verify
from milepost.recipe import Prompt, load_recipe
from milepost.report.scores import write_report
from milepost.store import MANIFEST, Manifest, RunFolder, manifest_path, shipped
from milepost.store.contents import hash_contents
from milepost.weights.generate import generate_model
from tests.models.tiny import tiny_config
from tests.runs import untimed
from tests.standin import WEIGHTS, Killed, Tiny, fail_at, outcome


@pytest.mark.parametrize("name", ["part.py", "chat.jinja", "sums.jsonl", "held.jsonl"])
def test_an_edit_while_the_trainer_starts_is_harmless_and_makes_a_new_run(tiny, undisturbed, name):
    run = tiny.go(reach=lambda phase: phase == "start" and tiny.edit(name, 1))
    assert outcome(run) == undisturbed and verify(run)[1] == []
    assert (tiny.name()[1] == run) == (name == "held.jsonl")


@pytest.mark.parametrize("name", ["part.py", "chat.jinja", "sums.jsonl", "held.jsonl"])
def test_an_edit_before_a_file_is_read_is_refused_and_leaves_nothing_of_itself(tiny, undisturbed, name):
    with pytest.raises(UserError, match="changed since the run was named"):
        tiny.go(reach=lambda phase: phase == "named" and tiny.edit(name, 1))
    tiny.edit(name, 0)
    assert outcome(tiny.go()) == undisturbed


def test_an_edit_that_is_taken_back_while_the_data_is_read_is_refused(tiny):
    def clean(*_):
        tiny.edit("sums.jsonl", 1), tiny.edit("sums.jsonl", 0)

    with (
        patch("milepost.data.prepare.clean", clean),
        pytest.raises(UserError, match="while it was being read"),
    ):
        tiny.go()


def test_verify_finds_problems_that_were_prepared_from_other_contents(tiny):
    manifest = Manifest.read(path := manifest_path((run := tiny.go()).problems))
    manifest.inputs["source"] = "0" * 64
    manifest.write(path)
    assert "other contents of data.source" in verify(run)[1][0]


def test_a_model_that_takes_the_place_of_the_runs_own_is_never_used(tiny, undisturbed):
    with pytest.raises(Killed):
        tiny.go(reach=fail_at("score"))
    (tiny.path / "moved").mkdir()
    (tiny.path / "base").rename(tiny.path / "moved" / "base")
    generate_model(tiny_config("qwen3", num_hidden_layers=1), tiny.path / "base", 1)
    run = tiny.go(f"model.source={tiny.path}/moved/base")
    assert outcome(run) == undisturbed
    [before] = run.path.glob(f"eval/*/step0/{MANIFEST}")
    assert Manifest.read(before).inputs["model"] == hash_contents(tiny.path / "moved" / "base")


def test_a_model_that_is_replaced_while_the_trainer_loads_it_is_refused(tiny):
    def replace(phase):
        if phase == "start":
            generate_model(tiny_config("qwen3", num_hidden_layers=1), tiny.path / "other", 1)
            (tiny.path / "other" / WEIGHTS).replace(tiny.path / "base" / WEIGHTS)

    with pytest.raises(UserError, match="while it was being read"):
        tiny.go(reach=replace)


def test_a_moved_project_goes_on(tiny, undisturbed, tmp_path):
    with pytest.raises(Killed):
        tiny.go(reach=fail_at("train", 3))
    run = Tiny(tiny.path.rename(tmp_path / "moved")).go()
    assert outcome(run) == undisturbed and len(run.attempts.read_text().splitlines()) == 2


def test_a_template_beside_the_downloaded_model_is_part_of_the_run(tiny):
    tiny.recipe(prompt={})
    plain = tiny.go()
    [hf] = tiny.results.glob("models/*/hf")
    if "chat_template.jinja" in Manifest.read(hf / MANIFEST).outputs:
        pytest.fail("the tiny model should keep its template in tokenizer_config.json")
    runs = []
    for text in ("A {{ messages[0].content }}", "B {{ messages[0].content }}"):
        (hf / "chat_template.jinja").write_text(text)
        runs.append(tiny.go())
        assert runs[-1].template.read_text() == (runs[-1].model / "chat_template.jinja").read_text() == text
    assert len({plain, *runs}) == 3 and untimed(runs[0]) != untimed(runs[1])


def test_a_prompt_does_not_depend_on_the_day(tiny):
    tiny.write("chat.jinja", "{{ strftime_now('%d %b %Y') }}")
    chat = Chat(tiny.path / "base", Prompt(template_file=str(tiny.path / "chat.jinja")))
    text = chat.decode(chat.encode(Problem("p", [{"role": "user", "content": "?"}], "1")))
    assert text == "26 Jul 2024" != datetime.now().strftime("%d %b %Y")


def test_a_branch_takes_its_parents_next_rollout_only_if_it_would_have_sampled_it(tiny):
    ahead = ["rollout.ahead=true", "rollout.nodes=1", "logging.rollouts=true"]
    parent = tiny.go(*ahead)
    same = tiny.go(*ahead, f"branch={parent.checkpoint(2)}")
    assert outcome(same) == outcome(parent)
    tiny.write("part.py", "def grade(text, n):\n    return 7.0\n")
    assert tiny.go(*ahead, f"branch={parent.checkpoint(2)}").read_metrics()[2]["reward"] == 7
    tiny.edit("part.py", 0)
    tiny.edit("sums.jsonl", 100)
    other = tiny.go(*ahead, f"branch={parent.checkpoint(2)}")
    own = {json.loads(line)["id"] for line in other.problems.read_text().splitlines()}
    assert {json.loads(line)["problem"] for line in other.rollout(3).read_text().splitlines()} <= own


def test_a_finished_run_needs_none_of_the_users_files(tiny, tmp_path):
    tiny.write("strict.py", "def score(text, label):\n    return text < 'M'\n")
    run = tiny.go(f"eval.held.reward={tiny.path}/strict.py:score")
    scores = run.scores.read_text()
    for name, added in (("strict.py", "# A comment.\n"), ("held.jsonl", '{"question": "?", "answer": 1}\n')):
        tiny.write(name, (tiny.path / name).read_text() + added)
    write_report(run.path)
    assert run.scores.read_text() == scores
    results = tiny.results.rename(tmp_path / "kept")
    shutil.rmtree(tiny.path)
    moved = type(run)(results / run.path.relative_to(tiny.results))
    write_report(moved.path)
    assert moved.scores.read_text() == scores and verify(moved)[1] == []


def test_training_needs_only_what_a_rule_of_the_workflow_makes(tmp_path):
    """`milepost train` and Snakemake take one list of inputs, so each must lie where its rule writes."""
    text = "".join(file.read_text() for file in (shipped.ROOT / "workflow" / "rules").glob("*.smk"))
    outputs = dict(re.findall(r'^rule (\w+):(?:\n .*)*?\n +output:\s+f"\{\w+\}(.+?)"', text, re.M))
    rules = set()
    (tmp_path / "book.txt").write_text("Once upon a time.")
    for name, overrides in (
        ("qwen3_235b", ["model.fp8_source=null"]),
        ("llama3_small", [f"corpus.source={tmp_path}/book.txt"]),
    ):
        run = RunSteps.of(load_recipe(name, overrides), RunFolder(tmp_path / name), tmp_path)
        for file, rule in run.training_inputs().items():
            assert file.match(re.sub(r"\{+\w+\}+", "*", outputs[rule]).lstrip("/"))
            rules.add(rule)
    assert len(rules) == 8
