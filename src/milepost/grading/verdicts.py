"""What grading one response can conclude."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from milepost.recipe.rewards import CORRECT as CORRECT


class Verdict(StrEnum):
    correct = "correct"
    wrong = "wrong"
    no_answer = "no_answer"
    """The response ended by itself, without an answer where the reward looks for one."""
    cut_off = "cut_off"
    """The length limit ended the response before it gave the right answer."""
    timeout = "timeout"
    """The grader ran out of time, so the answer may have been right."""
    error = "error"
    """The grader failed or could not read the label, so the answer may have been right."""


@dataclass(frozen=True)
class Grade:
    reward: float
    verdict: Verdict
    answer: str | None = None
    """The final answer that a built-in reward found."""
    parts: dict[str, float] = field(default_factory=dict)
    """Each before its weight."""
    left_out: bool = False
    """Whether there is no reward, so that the sample must not count in its group."""
    abstains: bool = False
    """Whether, as one part of several, it is only missing from the sum."""


@dataclass(frozen=True)
class Attempt:
    """All that a reward may look at."""

    response: str
    label: str
    row: dict[str, Any]
    cut: bool
    opened_thinking: bool
    messages: list[dict[str, Any]]
    """The whole conversation, which ends with the response."""
    given: int = 0
    """How many of these messages are the prompt."""
    plain: bool = False
    """Whether the source has the prompt as text, in a column of that name."""

    @property
    def question(self) -> str:
        return next(
            (each["content"] for each in reversed(self.messages[: self.given]) if each["role"] == "user"), ""
        )


def graded(
    reward: float, cut: bool, answer: str | None = None, parts: dict[str, float] | None = None
) -> Grade:
    """Return a reward's grade. It is correct from 1 on or, with a part of that name, if that is."""
    failure = Verdict.cut_off if cut else Verdict.wrong
    return Grade(
        reward, Verdict.correct if (parts or {}).get(CORRECT, reward) >= 1 else failure, answer, parts or {}
    )


_NO_ANSWER = {
    "deepscaler": "deepscaler reads only a box after </think>. For a model that does not write </think>, "
    "set reward: math.",
    "gsm8k": "gsm8k reads only a number after ####. Ask for that in prompt.instruction, or set reward: math.",
    "math": "Ask for the answer in \\boxed{} in prompt.instruction.",
    "choice": 'Ask for "The answer is (X)" in prompt.instruction.',
    "code": "Ask for the program in a ```python block in prompt.instruction.",
    "last_number": "They hold no number. Check the prompts and the model's chat template.",
}


def explain_zero(
    reward: str,
    verdict_counts: Mapping[str, int] | Mapping[Verdict, int],
    limits: Sequence[str] = ("max_tokens",),
) -> str:
    """Return the likeliest reason why every reward is 0, from how often each verdict was given.

    `limits` are the settings that can cut a response off.
    """
    counts = {Verdict(verdict): count for verdict, count in verdict_counts.items()}
    if not (total := sum(counts.values())):
        return "No response was graded."
    verdict = max(counts, key=counts.__getitem__)
    share = f"{counts[verdict]:,} of {total:,} responses"
    match verdict:
        case Verdict.no_answer:
            return f"{share} gave no answer. {_NO_ANSWER.get(reward, '')}".strip()
        case Verdict.cut_off:
            closing = " and to close its thinking with </think>, as deepscaler needs" * (
                reward == "deepscaler"
            )
            raised = " or ".join(limits)
            return f"{share} were cut off. Raise {raised}, so that the model has room to answer{closing}."
        case Verdict.timeout:
            return f"Grading timed out on {share}. Look for very long answers or a slow reward function."
        case Verdict.error:
            return f"Grading failed on {share}. Check that {reward} can read the labels: prepare lists them."
        case Verdict.wrong:
            return f"{share} were wrong. The problems may be too hard for the model, or the labels wrong."
    return f"{share} were correct, so the rewards are not all 0."
