"""The sections of a recipe that say how responses are rewarded."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from milepost.recipe.section import AnyCase, Count, Name, Operational, Positive, Section

MATHEMATICAL = ("math", "last_number", "deepscaler", "gsm8k")
REWARDS = (*MATHEMATICAL, "choice", "code", "judge")
UNGRADED = "none"
"""The reward of training problems that have only a teacher."""
CORRECT = "correct"
"""The part of a reward that decides accuracy."""


class Part(Section):
    use: str
    """A built-in reward, or your own function."""
    weight: float = 1.0
    """What the part is multiplied by in the sum."""
    rubric: str | None = None
    """For `judge`, in place of `judge.rubric`."""


def _whole(part: Any) -> Any:
    return {"use": part} if isinstance(part, str) else part


Parts = dict[Name, Annotated[Part, BeforeValidator(_whole, json_schema_input_type=str | Part)]]
Rewards = str | Annotated[Parts, Field(min_length=1)]


class Grading(Section):
    concurrency: Annotated[Count | None, Operational] = None
    """How many calls of a reward run at once. The default is 512 for an async function and 32 for a judge.
    Otherwise it follows the number of cores."""
    spread: Annotated[bool, Operational] = False
    """Whether every node of the job grades in training, each with that concurrency."""
    timeout_seconds: Annotated[Positive | None, Operational] = None
    """How long one call may take. By default 60 for your own function, and 600 for a judge."""
    on_timeout: Annotated[Literal["zero", "leave_out"], AnyCase] = "zero"
    """Whether a sample whose reward took too long scores 0, or is left out of its group."""
    memory_gb: Annotated[Positive | None, Operational] = 16
    """The memory that each process of your own function may take."""
    code_seconds: Count = 5
    """The processor time that a model's program may take, for each input or for all the calls of its tests."""
    sandbox: Annotated[bool, Operational] = True
    """With false, a model's code runs with all your rights."""


class Judging(Section):
    url: Annotated[Annotated[str, Field(pattern=r"^https?://[^@?\s]+$")] | None, Operational] = None
    """An OpenAI-style address, such as `http://judge:8000/v1`."""
    model: str | None = None
    """The name of the judge's model at that address."""
    rubric: str | None = None
    """Tells the judge what makes a response good."""
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$"), Operational] = "JUDGE_API_KEY"
    """The environment variable that holds the key, if one is needed."""
    options: dict[str, Any] = {}
    """Further fields of each request, such as `max_tokens`."""


def parts_of(reward: Rewards) -> dict[str, Part]:
    return {CORRECT: Part(use=reward)} if isinstance(reward, str) else reward


def uses(reward: Rewards) -> list[str]:
    """Return what the parts use, that of `correct` first."""
    parts = parts_of(reward)
    return [parts[name].use for name in sorted(parts, key=lambda name: (name != CORRECT, name))]


def task_of(reward: Rewards) -> str:
    """Return the reward that decides how a source's rows are read: the first built-in one that needs a label."""
    return next((use for use in uses(reward) if use in REWARDS and use != "judge"), uses(reward)[0])
