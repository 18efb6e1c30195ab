"""A recipe for supervised fine-tuning. It is told from the others by its `chats` section."""

from typing import Annotated, Any

from pydantic import Field

from milepost.recipe.schema import Posttraining, Recipe
from milepost.recipe.section import Count, Operational, Section, Whole

ONLY_RL = {
    "train": ("updates", "offload", "eval_every"),
    "rollout": ("prompts", "samples", "fp8", "routing_replay", "ahead", "temperature", "top_p", "top_k"),
    "model": ("fp8_source", "fp8_revision"),
}
"""The keys of shared sections that mean nothing in SFT."""


class Chats(Section):
    source: str
    """A file, a folder or a hub data set of messages, ShareGPT, Alpaca or prompts with completions."""
    revision: str = "main"
    """The branch, tag or commit of a hub data set."""
    config: str | None = None
    """The configuration of a data set that has several. By default its default one, or `main`."""
    split: str | None = None
    """By default `train`, or else the only split there is."""
    prompt_column: str | None = None
    """The column with the messages or the prompt. The usual ones are found without it."""
    completion_column: str | None = None
    """The column with the answer to a prompt. The usual ones are found without it."""
    batch: Count = 32
    """The number of chats in each step, over all ranks."""
    length: Count = 4096
    """The longest chat, in tokens. A longer one is dropped and listed."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The share of the chats that is kept for the validation loss. They are chosen by their first prompt."""


class ChatValidation(Section):
    every: Count = 100
    """Steps between validations. There is also one before the first step and one after the last."""
    batches: Whole = 10
    """The most batches in a validation. They are the same ones each time."""


class Sft(Posttraining):
    """Supervised fine-tuning on chats."""

    chats: Chats
    validation: Annotated[ChatValidation, Operational] = ChatValidation()


def without_other_kind(inherited: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a recipe keeps when it is SFT and extends one for RL, or the other way round."""
    if changes.get("chats") and "chats" not in inherited:
        only_rl = Recipe.model_fields.keys() - Sft.model_fields.keys()
        if inherited.get("reward") is None:  # A teacher's recipe may have none, and evaluation needs one.
            only_rl.add("reward")
        kept = {key: value for key, value in inherited.items() if key not in only_rl}
        for name in (name for name in ONLY_RL if isinstance(kept.get(name), dict)):
            kept[name] = {key: value for key, value in kept[name].items() if key not in ONLY_RL[name]}
        return kept
    is_rl = changes.get("mix") or (isinstance(data := changes.get("data"), dict) and "source" in data)
    return {key: value for key, value in inherited.items() if not (is_rl and key in Sft.__annotations__)}
