"""Evaluating a model that is on disk: a Hugging Face folder, or a Megatron checkpoint."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from milepost.console import warn
from milepost.data import Chat, Problem, read_problems
from milepost.data.prepare import prepare_for
from milepost.data.tokenizer import require_same_vocabulary
from milepost.errors import UserError
from milepost.evaluation.results import ORIGIN, Evaluation
from milepost.evaluation.sampling import evaluate
from milepost.models import read_config
from milepost.models.positions import usable_context
from milepost.recipe import EvalSet, Posttraining
from milepost.rollout.engine import Engine
from milepost.store import Manifest, hash_file, manifest_path
from milepost.store.contents import Unchanged, hash_contents


def evaluate_model(
    model: Path,
    folder: Path,
    recipe: Posttraining,
    protocol: EvalSet,
    prepared: Path | None = None,
    tokenizer: Path | None = None,
    others: Sequence[Path] = (),
) -> Evaluation:
    """Score a model. Without `prepared` problems, those of the protocol's source are prepared in `folder`.

    `tokenizer` is another model, whose prompts this one is given. `others` are evaluations that may be the same.
    """
    with _hugging_face(model, folder) as hf_dir:
        reading = Unchanged(hf_dir)

        @contextmanager
        def start() -> Iterator[Engine]:
            from milepost.rollout.start import start_engine

            with start_engine(recipe, hf_dir.resolve(), folder / "logs") as engine:
                yield engine

        chat = Chat(tokenizer or hf_dir, recipe.prompt)
        if tokenizer:
            require_same_vocabulary(hf_dir, tokenizer)
            chat.context = usable_context(read_config(hf_dir))
        if prepared is None:
            prepared = folder / "prepared" / "problems.jsonl"
            prepare_for(recipe, protocol, protocol, prepared, tokenizer or hf_dir, "test")
        problems = read_problems(prepared)
        recipe, protocol = _as_prepared(recipe, protocol, prepared)
        _warn_of_context(chat, problems, protocol.max_tokens or recipe.rollout.max_tokens)
        return evaluate(
            start, chat, problems, protocol, recipe, folder, hash_contents(hf_dir), reading.check, others
        )


def is_prepared(path: Path) -> bool:
    """Say whether a manifest names this file. The source aime.csv has that of aime.jsonl beside it."""
    manifest = manifest_path(path) if path.is_file() else None
    return bool(manifest and manifest.is_file() and path.name in Manifest.read(manifest).outputs)


def _as_prepared(recipe: Posttraining, protocol: EvalSet, prepared: Path) -> tuple[Posttraining, EvalSet]:
    """Return the recipe and protocol with the origin and prompt that the problems were prepared with."""
    manifest = Manifest.read(manifest_path(prepared))
    if manifest.outputs.get(prepared.name) != hash_file(prepared):
        raise UserError(
            f"{prepared} has changed since it was prepared. Edit its source, and prepare it again."
        )
    made_with = manifest.settings
    prompt = recipe.prompt.model_copy(update={key: made_with[key] for key in ("instruction", "system")})
    origin = {key: made_with[key] for key in ORIGIN}
    return recipe.model_copy(update={"prompt": prompt}), protocol.model_copy(update=origin | {"prompt": None})


def _warn_of_context(chat: Chat, problems: Sequence[Problem], max_tokens: int) -> None:
    longest = max(len(chat.encode(problem)) for problem in problems)
    if chat.context and longest + max_tokens > chat.context:
        warn(
            f"The longest prompt has {longest:,} tokens and max_tokens is {max_tokens:,}, but the model's "
            f"context is {chat.context:,}. A response ends there."
        )


@contextmanager
def _hugging_face(model: Path, folder: Path) -> Iterator[Path]:
    """Yield the model as a Hugging Face folder.

    A checkpoint is exported beside the results, since a node's own disk may be too small for it.
    """
    if not model.is_dir():
        raise UserError(f"There is no folder {model}. Fetch a hub model with `milepost download` first.")
    if (model / "config.json").exists():
        yield model
        return
    from milepost.weights.export import export

    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        export(model, Path(scratch) / "model")
        yield Path(scratch) / "model"
