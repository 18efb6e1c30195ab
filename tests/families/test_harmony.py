"""Rewards read gpt-oss's final channel, as they read what follows another model's thinking."""

import numpy as np
import pytest

from milepost.data import Chat
from milepost.grading.answers import final_answer
from milepost.recipe import Prompt
from tests.environments.templates import write_model

THOUGHT = "<|channel|>analysis<|message|>Perhaps \\boxed{41}."
NEXT = "<|end|><|start|>assistant"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(write_model(tmp_path_factory.mktemp("gptoss"), "gptoss"), Prompt())


def test_what_the_template_writes_is_read_as_thinking_and_an_answer(chat):
    asked = [{"role": "user", "content": "What is 6 * 7?"}]
    answered = chat.render([*asked, {"role": "assistant", "thinking": "Hm. " * 99, "content": "42"}], False)
    written = answered.removeprefix(chat.render(asked))
    assert chat.decode(chat.tokens_of(written)) == f"<think>{'Hm. ' * 99}</think>42"


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        (f"{THOUGHT}{NEXT}<|channel|>final<|message|>\\boxed{{42}}<|return|>", "42"),
        ("<|channel|>final<|message|>\\boxed{42}<|return|>", "42"),
        (f"{THOUGHT}{NEXT}<|channel|>final<|message|>I cannot tell.<|return|>", None),
        (f"{THOUGHT}<|return|>", None),
        (f"{THOUGHT}</think>\\boxed{{42}}<|return|>", None),
        (f"{THOUGHT}{NEXT}<|channel|>fin", None),
        (f"{THOUGHT}{NEXT} to=functions.final<|channel|>commentary<|message|>\\boxed{{42}}<|call|>", None),
        ("\\boxed{42}<|return|>", None),
        (" to=functions.x<|message|>\\boxed{42}<|call|>", None),
        ("<|message|>Hm.</think>\\boxed{42}", None),
        ("<|channel|>final<|message|>No idea.<|end|><|channel|>analysis<|message|>\\boxed{42}", None),
        ("<|channel|>final<|constrain|>json<|message|>\\boxed{42}<|return|>", "42"),
        ("<|channel|>final<|message|>\\boxed{42}<|end|><|return|>", "42"),
    ],
)
@pytest.mark.parametrize("reward", ["math", "deepscaler"])
def test_only_the_final_channel_can_answer(chat, reward, written, answer):
    response = chat.decode(chat.tokens_of(written))
    assert chat.decode(np.array(chat.tokens_of(written))) == response
    assert final_answer(reward, response, cut=False, opened_thinking=chat.opens_thinking) == answer
