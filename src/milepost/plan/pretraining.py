"""What a recipe with a corpus must satisfy."""

from collections.abc import Iterator
from pathlib import Path

from milepost.models import Architecture
from milepost.plan.grids import Grids
from milepost.recipe import Pretraining
from milepost.recipe.blends import read_parts
from milepost.recipe.pretraining import BYTES, MOCK
from milepost.recipe.references import model_reference

_ONLY_RL = ("epochs", "updates", "eval_every", "offload")


def problems(recipe: Pretraining, model: Architecture | None, *, divides: bool) -> Iterator[str]:
    """Yield a pretraining recipe's problems. `divides` says whether the ranks form their grid."""
    corpus, train, parallel, source = recipe.corpus, recipe.train, recipe.parallel, model_reference(recipe)
    for key in _ONLY_RL:
        if getattr(train, key) != type(train).model_fields[key].default:
            yield f"train.{key} is for RL{' and SFT' * (key == 'epochs')}, and this recipe has a corpus; remove it."
    if recipe.model.fp8_source:
        yield "model.fp8_source is for RL's engines; remove it."
    if divides and train.micro_batch:
        dp, depth = Grids.of(recipe).dp, parallel.pp if parallel.vp > 1 else 1
        if corpus.batch % (unit := dp * train.micro_batch * depth):
            stages = f" × pp={depth} (virtual stages need whole rounds)" * (depth > 1)
            yield (
                f"corpus.batch={corpus.batch} is no multiple of DP {dp} × train.micro_batch={train.micro_batch}"
                f"{stages}; set corpus.batch ({-(-corpus.batch // unit) * unit} works)."
            )
    if model and corpus.length > model.context:
        yield f"corpus.length={corpus.length:,} is past the model's context; lower it ({model.context:,} works)."
    if corpus.dna and corpus.tokenizer != BYTES:
        yield f"corpus.dna reads tokens as letters; set corpus.tokenizer ({BYTES} works)."
    parts = [] if corpus.source == MOCK else read_parts(Path(corpus.source))
    if source.is_generated and corpus.tokenizer is None and not all(part.indexed for part in parts):
        yield f"The corpus is text, and a generated model has no tokenizer; set corpus.tokenizer ({BYTES} works)."


def suggestions(recipe: Pretraining, model: Architecture | None) -> Iterator[str]:
    if recipe.corpus.source == MOCK:
        yield "The corpus is mock data, so the model learns only to count. Set corpus.source."
    if model and model.experts:
        yield "The mixture has no balance loss, so from random weights its routing may collapse."
