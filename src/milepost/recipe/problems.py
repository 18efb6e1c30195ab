"""The sections of a recipe that say which problems are posed, and how."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from milepost.recipe.rewards import REWARDS as REWARDS
from milepost.recipe.rewards import Rewards
from milepost.recipe.section import (
    AnyCase,
    Count,
    Function,
    NonNegative,
    Operational,
    Positive,
    Section,
    Share,
)
from milepost.store import hash_file

GENERATED = ("arithmetic", "products")
"""Sources that are made here and not read."""

SHORT_NAMES = {
    "dapo-math-17k": "zhuzilin/dapo-math-17k",
    "gsm8k": "openai/gsm8k",
    "aime-2024": "zhuzilin/aime-2024",
    "aime-2025": "math-ai/aime25",
    "math-500": "HuggingFaceH4/MATH-500",
}

MIX = "mix"
"""What `data.source` is in a recipe with a mix."""
TOOLS = {"calculator": "milepost.tools.calculator:calculator", "python": "milepost.tools.python:python"}


def tools_by_name(tools: Any) -> Any:
    """Turn a list of tools into a mapping, in which each goes by its function's name."""
    listed = [tools] if isinstance(tools, str) else tools
    if not (isinstance(listed, list) and all(isinstance(spec, str) for spec in listed)):
        return tools
    named = {spec.rpartition(":")[2] if ":" in spec else spec.lower(): spec for spec in listed}
    if len(named) < len(listed):
        raise ValueError("should have each name once, or be a mapping from names to functions")
    return named


ToolName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*$")]
Tools = Annotated[
    dict[ToolName, str], BeforeValidator(tools_by_name, json_schema_input_type=list[str] | dict[str, str])
]
TooLong = Annotated[Literal["drop", "error"], AnyCase]


class Data(Section):
    source: str
    """A file, a folder, a hub data set, a short name such as `gsm8k`, or the generated `arithmetic`."""
    revision: str = "main"
    """The branch, tag or commit of a hub data set."""
    config: str | None = None
    """The configuration of a data set that has several. By default its default one, or `main`."""
    split: str | None = None
    """By default `train` for training and `test` for evaluation, or else the only split there is."""
    prompt_column: str | None = None
    """The column with the problem, as text or chat messages. The usual ones are found without it."""
    label_column: str | None = None
    """The column with the answer. A dot reaches into a column, as in `reward_model.ground_truth`."""
    max_prompt_tokens: Count | None = None
    """The longest prompt, in tokens after the chat template. By default what the model's context holds."""
    too_long: TooLong = "drop"
    """Whether a longer prompt is dropped and listed, or is an error."""


class Wording(Section):
    instruction: str | None = None
    """Replaces the recipe's `prompt.instruction`. An empty one removes it."""
    system: str | None = None
    """Replaces the recipe's `prompt.system`."""


class Task(Data):
    """Problems that may be posed, played and rewarded in their own way."""

    reward: Rewards | None = None
    """How responses are graded. By default the recipe's reward."""
    tools: Tools | None = None
    """By default the recipe's tools. `[]` takes them away."""
    environment: Function | Literal[False] | None = None
    """By default the recipe's environment. `false` takes it away."""
    prompt: Wording | None = None
    max_tokens: Count | None = None
    """The longest response. By default `rollout.max_tokens`."""


class Source(Task):
    weight: Positive = 1.0
    """Its share of the prompts, relative to the other sources'."""


class Published(Section):
    by: Annotated[str, Field(min_length=1)]
    """Who published the figures, and where."""
    value: Annotated[NonNegative, Field(le=1)] | None = None
    """Their score after training, as a fraction."""
    before: Annotated[NonNegative, Field(le=1)] | None = None
    """Their score of the model that training, or its first stage, starts from."""

    @model_validator(mode="after")
    def _has_a_figure(self) -> Self:
        if self.value is None and self.before is None:
            raise ValueError("should have a value, a before, or both")
        return self


class EvalSet(Task):
    too_long: TooLong = "error"
    """Whether a longer prompt is an error, or is dropped, which makes the set another benchmark."""
    samples: Count = 1
    """The number of responses to each problem."""
    temperature: NonNegative = 1.0
    """The sampling temperature. 0 takes the likeliest token."""
    top_p: Share = 1.0
    """Sample among the likeliest tokens that hold this share of the probability."""
    top_k: Count | None = None
    """Sample among this many likeliest tokens."""
    published: Annotated[Published | None, Operational] = None


class Prompt(Section):
    instruction: str | None = None
    """Text that is added to the end of every problem. It replaces the usual instruction of a published set."""
    system: str | None = None
    """The system message, for problems that bring none."""
    template: dict[str, Any] = Field(default={})
    """Options of the chat template, such as Qwen3's `enable_thinking`."""
    template_file: str | None = None
    """A Jinja chat template, or `plain`, `chatml` or `deepseek`, in place of the model's own. The export has it too."""

    def as_settings(self) -> dict[str, Any]:
        """Return these settings as a manifest holds them, with the template's hash in place of its path."""
        own = {"template_file": hash_file(Path(self.template_file))} if self.template_file else {}
        return self.model_dump(mode="json", exclude={"template_file"}) | own
