"""Tools, environments and their data, as people write them."""

import json
from contextlib import nullcontext

import pytest

from milepost.data import Chat, read_problems
from milepost.data.prepare import prepare_training
from milepost.environments.player import Player
from milepost.errors import UserError
from milepost.evaluation.sampling import evaluate
from milepost.recipe import EvalSet, Prompt, load_recipe
from milepost.recipe.functions import copy_function, hash_function
from milepost.report.wording import describe_evaluation
from milepost.store import RunFolder
from tests.environments import habits
from tests.environments.templates import TOKENS, write_model
from tests.environments.test_episodes import (
    END,
    PROBLEM,
    REAL,
    Script,
    as_the_model_writes,
    assistant,
    call,
    play,
    recipe_with,
)
from tests.runs import tiny_settings, write_recipe


def using(*tools, environment=None):
    named = [f"environment={habits.__file__}:{environment}"] if environment else []
    return recipe_with(f"tools={json.dumps([f'{habits.__file__}:{name}' for name in tools])}", *named)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("qwen"), "qwen2_5")


@pytest.fixture(scope="module")
def qwen(folder):
    return Chat(folder, Prompt())


@pytest.mark.parametrize("name", REAL)
def test_every_kind_of_argument_is_shown_to_the_model_and_read_back(tmp_path, name):
    plain = Chat(write_model(tmp_path, name), Prompt())
    chat = Player(using("book"), plain, None).chat
    shown = chat.render(PROBLEM.prompt)
    assert all(word in shown for word in ("roof", "inside", "How long to stay.")) and "$ref" not in shown
    given = {"floor": "1", "place": {"title": "Inn"}, "guests": [1, 2], "code": "12", "view": None}
    [turn] = as_the_model_writes(chat, [*PROBLEM.prompt, assistant("", ("book", given))])
    ending = "<|observation|>" * name.startswith("glm")
    episode = play(plain, using("book"), turn + ending, "42" + TOKENS[name][0][0])
    place = {"title": "Inn", "inside": None}
    expected = {"floor": "1", "place": place, "guests": [1, 2], "code": "12", "nights": 3}
    assert episode.messages[2]["content"] == json.dumps(expected)


@pytest.mark.parametrize(("word", "answer"), [("a", "a"), ("c", "StopIteration")])
def test_a_tool_may_be_a_decorated_function_with_bound_arguments(qwen, word, answer):
    episode = play(qwen, using("look"), call("look", word=word) + END, f"42{END}")
    assert answer in episode.messages[2]["content"] and "table" not in qwen.decode(episode.prompt)


def test_llama_may_answer_in_json(tmp_path):
    chat = Chat(write_model(tmp_path, "llama3_2"), Prompt())
    episode = play(chat, using("peek"), '{"name": "peek"}<|eom_id|>', '{"name": "Ada", "age": 42}<|eot_id|>')
    assert (episode.tool_calls, episode.tool_errors, episode.reward) == (1, 0, 1)


def test_half_a_surrogate_pair_in_a_result_can_be_written_to_a_file(qwen):
    episode = play(qwen, recipe_with(), call("repeat", text="\ud800") + END, f"42{END}")
    assert episode.messages[2]["content"] == "??"


def test_a_plain_tool_sees_its_episodes_context(qwen):
    assert play(qwen, using("peek", environment="game"), call("peek") + END).messages[2]["content"] == "42"


def test_a_fault_of_the_run_is_not_told_to_the_model(qwen):
    with pytest.raises(UserError, match="lists a folder"):
        play(qwen, using("misplaced"), call("misplaced") + END, f"42{END}")


def test_a_reply_may_be_awaited_in_a_task(qwen):
    assert play(qwen, using(environment="patient"), f"42{END}").reward == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("impatient", "was cancelled"), ("interrupting", r"line \d+.*under way"), ("quitting", "SystemExit")],
)
def test_half_a_turn_is_never_scored(qwen, name, message):
    with pytest.raises(UserError, match=message):
        play(qwen, using(environment=name), f"41{END}", f"42{END}")


def test_a_message_that_the_template_would_drop_is_refused(tmp_path):
    chat = Chat(write_model(tmp_path, "gptoss"), Prompt())
    with pytest.raises(UserError, match=r"habits\.py, line \d+.*leaves out a system message"):
        play(chat, using(environment="instructing"), "41<|return|>", "42<|return|>")


@pytest.mark.parametrize(
    ("table", "labels"),
    [
        ("prompt,answer\nGuess,007\nGuess,12\nGuess,12\nGuess,\n", ["007", "12"]),
        ("prompt,seed\nGuess,1\nGuess,2\nGuess,2\n", ["", ""]),
    ],
)
def test_games_may_share_a_prompt_and_need_no_label(folder, tmp_path, table, labels):
    (source := tmp_path / "games.csv").write_text(table)
    settings, run = [f"data.source={source}", f"environment={habits.__file__}:game"], RunFolder(tmp_path)
    prepare_training(recipe_with(*settings), run, folder)
    problems = read_problems(run.problems)
    assert [each.label for each in problems] == labels and problems[0].id != problems[1].id
    with pytest.raises(UserError, match=r"no usable problem|no column holds the label"):
        prepare_training(recipe_with(settings[0]), run, folder)


def test_problems_are_measured_again_when_the_tools_change(folder, tmp_path):
    prepare_training(recipe_with("tools=[]", "data.max_prompt_tokens=400"), RunFolder(tmp_path), folder)
    with pytest.raises(UserError, match="over the length limit"):
        prepare_training(recipe_with("data.max_prompt_tokens=400"), RunFolder(tmp_path), folder)


def test_an_environments_scores_are_not_kept_under_another_reward(qwen, tmp_path):
    def run(reward):
        protocol, start = EvalSet(source="arithmetic", reward=reward), nullcontext(Script(qwen, f"42{END}"))
        evaluate(lambda: start, qwen, [PROBLEM], protocol, using(environment="patient"), tmp_path)

    run("last_number")
    with pytest.raises(UserError, match="differ in: environment_reward"):
        run("gsm8k")


def test_an_environments_score_says_how_it_came_about(qwen, tmp_path):
    class Twice:
        def generate(self, requests, sampling):
            for index, request in enumerate(requests):
                yield index, next(Script(qwen, f"42{END}").generate([request], sampling))[1]

    recipe, protocol = using("peek", environment="patient"), EvalSet(source="arithmetic", samples=2)
    said = "\n".join(
        describe_evaluation(
            evaluate(lambda: nullcontext(Twice()), qwen, [PROBLEM], protocol, recipe, tmp_path)
        )
    )
    assert "2,000 tokens and 8 turns, tools peek, scored by an environment" in said and "majority" not in said


def test_an_environment_is_not_blamed_for_reading_the_models_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "brief.py").write_text(
        "async def play(problem, chat):\n    await chat.reply()\n    return 1\n"
    )
    copy = copy_function("brief.py:play", tmp_path / "code", hash_function("brief.py:play"))
    (write_model(tmp_path / "model", "qwen2_5") / "config.json").write_text("{}")
    play(Chat(tmp_path / "model", Prompt()), recipe_with(f"environment={copy}"), f"42{END}")
    assert "no part of the run" not in capsys.readouterr().err


def test_a_list_of_tools_replaces_and_a_mapping_adds(tmp_path, monkeypatch):
    for place in (tmp_path, tmp_path / "base"):
        place.mkdir(exist_ok=True)
        (place / "my.py").touch()
    monkeypatch.chdir(tmp_path)

    def tools(written, override):
        file = write_recipe(tmp_path / "base" / "recipe.yaml", tiny_settings() | {"tools": written})
        return load_recipe(file, [override]).tools

    assert tools({"look": "my.py:look"}, "tools=[my.py:look]") == {"look": f"{tmp_path}/my.py:look"}
    (tmp_path / "my.py").unlink()
    assert tools(["my.py:look"], "tools.sums=calculator") == {
        "look": f"{tmp_path}/base/my.py:look",
        "sums": "calculator",
    }
