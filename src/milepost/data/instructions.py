"""The sentence that tells a model how to answer, which published sets word differently or leave out."""

import re

from milepost.data.problems import Messages
from milepost.recipe import Prompt

_BOX = r"\$?\\+boxed ?\{+ ?\}+\$?"
_STEPS = r"(?:(?:Please )?(?:reason|think)|Let['\u2019]s think) step[ -]by[ -]step[,.]? (?:and )?"
# Those of DAPO-Math, verl, Qwen and DeepSeek. Only whole known sentences go, so no problem loses a word.
_USUAL = re.compile(
    "|".join(
        [
            r"Solve the following math problem step by step\. The last line of your response should be of "
            r"the form Answer: \S+ (?:\(without quotes\) )?where \$Answer is the answer to the problem\.",
            r'Remember to put your answer on its own line after "Answer:"\.',
            rf"(?:{_STEPS})?(?:Please )?(?:put|output) (?:your|the) final answer "
            rf"(?:(?:within|in) {_BOX}|after [\"`]####[\"`])\.?(?=\s*$|\n)",
        ]
    ),
    re.IGNORECASE,
)
_MARKERS = {"math": r"boxed|Answer:|####", "deepscaler": r"boxed", "gsm8k": r"####"}


def statement(text: str) -> str:
    """Return a problem without the usual instructions."""
    return _USUAL.sub("", text).strip()


def pose(messages: Messages, prompt: Prompt) -> Messages:
    """Return the messages as the model gets them, with the recipe's system message and instruction."""
    messages = list(messages)
    if instruction := (prompt.instruction or "").strip():
        last = max(index for index, message in enumerate(messages) if message["role"] == "user")
        # In the middle of a line, the same words belong to the problem.
        words = r"\s+".join(map(re.escape, instruction.split()))
        own = re.compile(rf"(?<!\w){words} *$|\A{words}(?<=[.:!?])\s", re.MULTILINE)
        text = own.sub("", statement(own.sub("", messages[last]["content"]))).strip()
        asks_already = re.search(_BOX, instruction) and re.search(_BOX, text)
        messages[last] = messages[last] | {"content": text if asks_already else f"{text}\n{instruction}"}
    if prompt.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": prompt.system})
    return messages


def asks_for_marker(messages: Messages, reward: str) -> bool:
    """Say whether the prompt mentions the marker that the reward looks for, if it looks for one."""
    return any(re.search(_MARKERS.get(reward, ""), message["content"]) for message in messages)
