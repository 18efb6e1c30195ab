"""What is dropped, what is reported, and what a recipe adds."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from milepost.data import Chat, Problem, read_problems
from milepost.data.overlap import find_overlap
from milepost.data.prepare import prepare, prepare_evaluation, prepare_training
from milepost.errors import UserError
from milepost.recipe import Data, Prompt, eval_key, load_recipe
from milepost.store import RunFolder
from tests.data.tokenizer import END, STOP, write_tokenizer

BOX = r"Put the result in \boxed{}."
STORY = (
    r"A train leaves at noon and runs at $\frac{1}{2}$ of a mile a minute. A second one follows it an hour "
    "later, twice as fast. After how many minutes does the second train catch the first?"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("model"))


def rows(*pairs):
    return [{"problem": problem, "answer": answer} for problem, answer in pairs]


def lines(findings):
    return {kind: [row["line"] for row in finding["rows"]] for kind, finding in findings.items()}


def problem(text, label="60"):
    return Problem(text, [{"role": "user", "content": text}], label)


def test_each_fault_is_counted_and_listed(prepared, write):
    path = write(
        "a.jsonl",
        rows(
            ("Twice  told?", "25"),
            ("Disputed?", 1),
            ("Twice told? ", "025"),
            ("Disputed?", 2),
            ("", 3),
            ("Unlabelled?", None),
            ("Is it \frac{1}{2}?", 0),
            ("Two \times three?", 6),
            ("Who?", "Nobody"),
            ("Twice  told?", "25"),
        ),
    )
    problems, findings = prepared(path)
    assert [problem.label for problem in problems] == ["25", "0", "6", "Nobody"]
    assert lines(findings) == {
        "duplicate": [3, 10],
        "conflict": [2],
        "empty": [5, 6],
        "corrupt": [7, 8],
        "unreadable_label": [9],
    }
    assert findings["conflict"]["rows"][0]["note"] == "1, but 2 at line 4"


def test_a_hundredfold_set_is_counted_whole_and_listed_in_part(prepared, write):
    problems, findings = prepared(write("a.jsonl", rows(*[(f"Problem {n}", n) for n in range(20)]) * 100))
    assert (len(problems), findings["duplicate"]["count"]) == (20, 1980)
    assert len(findings["duplicate"]["rows"]) == 1000


def test_a_label_that_math_cannot_parse_is_reported(prepared, write):
    labels = [r"\sqrt{2}", r"\frac{1}{", "see the figure (b)) +", "Monday"]
    _, findings = prepared(
        write("a.jsonl", rows(*((f"{n}? {BOX}", x) for n, x in enumerate(labels)))), reward="math"
    )
    assert lines(findings) == {"unreadable_label": [2, 3]}


def test_length_is_measured_in_tokens_after_the_template(prepared, write, model):
    # [user] and [assistant] are 17 tokens, and <|end|> is one.
    listed = [{"prompt": [{"role": "user", "content": "x" * size}], "label": 1} for size in (12, 13, 182)]
    path = write("a.jsonl", listed)
    problems, findings = prepared(path, model=model, max_prompt_tokens=30)
    assert [len(problem.text) for problem in problems] == [12]
    assert findings["too_long"]["rows"][0] == {"file": "a.jsonl", "line": 2, "note": "31 tokens"}
    assert lines(prepared(path, model=model)[1]) == {"too_long": [3]}
    with pytest.raises(UserError, match="line 2: the prompt has 31 tokens, and the limit is 30"):
        prepared(path, model=model, max_prompt_tokens=30, too_long="error")
    with pytest.raises(UserError, match="needs a tokenizer"):
        prepared(path, max_prompt_tokens=30)


def test_the_instruction_and_the_system_message_are_added_once(prepared, write):
    own_system = [{"role": "system", "content": "Own."}, {"role": "user", "content": "D?"}]
    prompts = ["A?", f"{BOX} B?", r"C? Answer like \boxed{}, please.", own_system]
    path = write("a.jsonl", rows(*product(prompts, [1])))
    problems, _ = prepared(path, prompt=Prompt(instruction=BOX, system="Be brief."))
    assert [[message["content"] for message in problem.prompt] for problem in problems] == [
        ["Be brief.", f"A?\n{BOX}"],
        ["Be brief.", f"B?\n{BOX}"],
        ["Be brief.", prompts[2]],
        ["Own.", f"D?\n{BOX}"],
    ]
    assert lines(prepared(path, reward="deepscaler")[1]) == {"no_instruction": [1, 4]}


def test_the_built_in_problems_need_a_marker_only_where_the_reward_does(prepared):
    assert "no_instruction" not in prepared("products", reward="math", split="test")[1]
    assert "no_instruction" in prepared("products", reward="gsm8k", split="test")[1]


def test_chat(model):
    plain, thinking = Chat(model, Prompt()), Chat(model, Prompt(template={"enable_thinking": True}))
    assert plain.stop_tokens == (END, STOP)
    assert (plain.opens_thinking, thinking.opens_thinking, plain.can_think) == (False, True, True)
    assert thinking.decode(thinking.encode(problem("é , </think>"))) == "[user]é , </think>[assistant]<think>"
    with pytest.raises(UserError, match="enable_thinkng would do nothing"):
        Chat(model, Prompt(template={"enable_thinkng": False}))


@pytest.mark.parametrize(
    ("text", "label", "found"),
    [
        (STORY.replace(" ", "  ").replace(r"\frac", r"\dfrac").upper().replace("DFRAC", "dfrac"), "61", True),
        (f"Think hard and then reply with a whole number only.\n\n{STORY}\nGood luck!", "060", True),
        (STORY.replace("twice", "thrice"), "30", False),
        ("How many minutes does an hour have?", "60", False),
    ],
)
def test_overlap(text, label, found):
    assert find_overlap([problem(STORY)], [problem(text, label)]) == ({text: STORY} if found else {})


def test_a_shared_instruction_is_no_overlap():
    lead = "You are a careful mathematician who checks every step twice before giving the final answer. "
    training, evaluation = (
        [problem(f"{lead}What is {n} + {60 - n}?") for n in range(k, 40, 2)] for k in (0, 1)
    )
    assert not find_overlap(training, evaluation)


def test_arithmetic_holds_out_both_orders(prepared):
    def pairs(split):
        problems, findings = prepared("arithmetic", split=split)
        assert not findings
        found = {tuple(int(word.rstrip("?")) for word in p.text.split()[2::2]): p.label for p in problems}
        assert all(str(a + b) == label for (a, b), label in found.items())
        return set(found)

    training, held_out = pairs("train"), pairs("test")
    assert len(held_out) >= 200
    assert training | held_out == set(product(range(2, 31), repeat=2))
    assert not training & {*held_out, *((b, a) for a, b in held_out)}


@pytest.mark.parametrize("order", [1, -1])
def test_overlap_is_said_and_changes_no_training_problem(write, tmp_path, model, capsys, order):
    path = write("a.jsonl", rows(("What is 2 + 2?", 4), ("What is 99 + 1?", 100)))
    recipe, run = load_recipe("quickstart", [f"eval.mine.source={path}"]), RunFolder(tmp_path / "run")
    steps = [
        lambda: prepare_training(recipe, run, model),
        lambda: prepare_evaluation(recipe, "mine", run, model),
    ]
    for step in steps[::order]:
        step()
    assert "1 of the 2 problems of mine are also in the training data" in capsys.readouterr().err
    assert "What is 2 + 2?" in [problem.text for problem in read_problems(run.problems)]
    assert len(read_problems(run.eval_problems(eval_key(recipe, "mine")))) == 2


def test_work_is_repeated_only_when_something_changed(write, tmp_path):
    source, out = write("a.jsonl", rows(("A?", 1))), tmp_path / "out.jsonl"

    def worked(prompt=None, to=out):
        return prepare(Data(source=str(source)), to, prompt or Prompt(), "last_number", None)

    assert (worked(), worked()) == (True, False)
    write("a.jsonl", rows(("A?", 2)))
    assert worked()
    out.write_text("")
    assert worked()
    assert worked(Prompt(system="Hi."))
    with pytest.raises(UserError, match="is the source"):
        worked(to=source)


def test_short_names_stand_for_hub_ids():
    recipe = load_recipe("quickstart", ["data.source=GSM8K", "eval.aime.source=aime-2024"])
    assert (recipe.data.source, recipe.eval["aime"].source) == ("openai/gsm8k", "zhuzilin/aime-2024")


def test_the_instructions_words_within_a_problem_stay(prepared, write):
    path = write("a.jsonl", rows(("Is Answer: 6 better? Answer:", 1)))
    [posed], _ = prepared(path, prompt=Prompt(instruction="Answer:"))
    assert posed.text == "Is Answer: 6 better?\nAnswer:"


@given(st.lists(st.integers(0, 270), max_size=30))
def test_a_response_is_decoded_as_transformers_decodes_it(byte_level, tokens):
    """Broken UTF-8, special tokens and tokens past the vocabulary included."""
    chat, tokenizer = byte_level
    for response in (tokens, tokens * 256):  # A long one is decoded in another way.
        shown = [token for token in response if token not in (END, STOP)]
        assert chat.decode(response) == tokenizer.decode(shown, clean_up_tokenization_spaces=False)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return Chat(folder, Prompt()), AutoTokenizer.from_pretrained(folder)
