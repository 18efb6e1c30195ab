"""A recipe that learns to predict a corpus. It is told from one for RL by its `corpus` section."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from milepost.recipe.schema import Recipe, Training
from milepost.recipe.section import Count, NonNegative, Operational, Section, Whole
from milepost.recipe.sft import Sft

MOCK = "mock"
BYTES = "bytes"


def _three(value: Any) -> Any:
    """Read three shares, which Megatron's scripts write as "969,30,1"."""
    shares = re.split(r"[,/\s]+", value.strip()) if isinstance(value, str) else value
    return [*shares, *[0] * (3 - len(shares))] if isinstance(shares, list) else shares


def _some_training(shares: tuple[float, float, float]) -> tuple[float, float, float]:
    if not shares[0]:
        raise ValueError("should give the training split a share")
    return shares


class Corpus(Section):
    source: str
    """`mock`; text, JSON Lines or FASTA, as a file or a folder; the prefix of a `.bin/.idx` pair; or a blend file."""
    tokenizer: str | None = None
    """`bytes`, a sentencepiece model, or a Hugging Face `tokenizer.json` or folder. By default the model's."""
    column: str = "text"
    """The column of JSON Lines that holds a document."""
    split: Annotated[
        tuple[NonNegative, NonNegative, NonNegative], BeforeValidator(_three), AfterValidator(_some_training)
    ] = (969, 30, 1)
    """The shares of training, validation and test. A blend file states its own."""
    length: Count = 2048
    """Tokens in a sequence."""
    batch: Count = 8
    """The number of sequences in each step, over all ranks."""
    dna: bool = False
    """Whether to use Evo 2's loss. Letters become upper case, and taxonomy tags and bytes that are not bases do
    not count."""
    lowercase_weight: NonNegative = 0.1
    """With `dna`, what a lower-case base weighs in the loss."""
    index_maps: Annotated[str | None, Operational] = None
    """A folder for Megatron's index maps. By default they are kept with the run."""
    workers: Annotated[Count, Operational] = 2
    """Threads that read the next batch while this one trains."""


class Validation(Section):
    every: Count = 100
    """Steps between validations. There is also one before the first step and one after the last."""
    batches: Whole = 10
    """The number of batches in a validation. They are the same ones each time."""
    test_batches: Whole = 0
    """Batches of the test split, after the last step."""


class Pretraining(Training):
    """Pretraining, or fine-tuning on a corpus."""

    corpus: Corpus
    validation: Annotated[Validation, Operational] = Validation()


type AnyRecipe = Recipe | Sft | Pretraining


def kind_of(settings: dict[str, Any]) -> type[Recipe] | type[Sft] | type[Pretraining]:
    return Pretraining if "corpus" in settings else Sft if "chats" in settings else Recipe
