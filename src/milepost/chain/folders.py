"""Where a model's downloaded, quantised and converted copies live. All runs of that model share them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from milepost.errors import UserError, changed_since_named
from milepost.models.positions import with_rope
from milepost.recipe import AnyRecipe, Pretraining, Recipe
from milepost.recipe.identity import ID_LENGTH, fingerprint, hash_tokenizer_files
from milepost.recipe.references import Reference, references, setting
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, hash_json, write_atomically, write_json
from milepost.store.contents import DAMAGED


@dataclass(frozen=True)
class Scratch:
    """What decides the model that pretraining starts from, besides its sizes."""

    seed: int
    tokenizer: str | None
    sha256: str | None = None
    """What the tokenizer's files must hold."""


@dataclass(frozen=True)
class ModelFolder:
    source: str
    revision: str
    path: Path
    sizes: dict[str, Any] | None
    """Of a model that is generated and not downloaded."""
    scratch: Scratch | None = None
    checkpoint: Path | None = None
    """The checkpoint that has these weights: `source` itself, or the one that it was exported from."""
    chained: bool = False
    """Whether `source` is another run's export, which may not be there yet."""
    sha256: str | None = None
    """What a local `source` must hold."""
    rope: dict[str, Any] | None = None
    """The recipe's `model.rope_scaling`, which this folder's config has."""

    @classmethod
    def of(cls, recipe: AnyRecipe, reference: Reference, results: Path) -> Self:
        source, revision = reference.value, setting(recipe, reference.revision_keys)
        key, scratch, checkpoint = fingerprint(recipe, reference), None, None
        if reference.is_generated and isinstance(recipe, Pretraining):
            pin = recipe.pins.get("corpus.tokenizer")
            scratch = Scratch(recipe.seed, recipe.corpus.tokenizer, pin.sha256 if pin else None)
            key = hash_json([key, recipe.seed, tokenizer_key(recipe)])
        name = re.sub(r"[^\w.-]", "_", reference.result_of or Path(source).name)
        if reference.result_of:
            if not (pinned := re.fullmatch(r"([0-9a-f]+)/step(\d+)", revision)):
                raise UserError(
                    f"{reference.keys[0]}.revision is {revision}, but should name a run of {name}, as ID/step20."
                )
            run, step = RunFolder(results / "runs" / reference.result_of / pinned[1]), int(pinned[2])
            source, revision, checkpoint = str(run.export(step)), "main", run.checkpoint(step)
        elif reference.is_checkpoint:
            checkpoint = Path(source)
        section = recipe.model_dump()[reference.keys[0]]
        expected, rope = key if reference.is_local else None, section.get("rope_scaling")
        sizes = with_rope(section["sizes"], rope) if reference.is_generated and section["sizes"] else None
        if rope is not None:
            key = hash_json([key, rope])
        path = results / "models" / f"{name}-{key[:ID_LENGTH]}"
        return cls(
            source, revision, path, sizes, scratch, checkpoint, bool(reference.result_of), expected, rope
        )

    @property
    def on_hub(self) -> bool:
        return not (self.sizes or self.chained or self.sha256)

    @property
    def run(self) -> RunFolder | None:
        """The run whose result this is."""
        return RunFolder(Path(self.source).parents[1]) if self.chained else None

    def needs(self) -> list[Path]:
        return [Path(self.source) / MANIFEST] if self.chained else []

    def command(self) -> list[str]:
        """Return the arguments of `milepost` that make `hf`."""
        if self.sizes:
            scratch = [f"--scratch={json.dumps(vars(self.scratch))}"] if self.scratch else []
            return ["generate", json.dumps(self.sizes), str(self.hf), *scratch]
        expect = [f"--expect={self.sha256}"] if self.sha256 else []
        rope = [] if self.rope is None else [f"--rope={json.dumps(self.rope)}"]
        if self.checkpoint and not self.chained:
            return ["export-checked", self.source, str(self.hf), *expect, *rope]
        return ["download", self.source, str(self.hf), f"--revision={self.revision}", *expect, *rope]

    @property
    def hf(self) -> Path:
        return self.path / "hf"

    @property
    def fp8(self) -> Path:
        return self.path / "fp8"

    @property
    def converted(self) -> Path:
        return self.path / "torch_dist"


@dataclass(frozen=True)
class Models:
    base: ModelFolder
    published_fp8: ModelFolder | None
    engine: Path
    """What the engines start from."""
    converted: Path | None
    teacher: ModelFolder | None = None

    @classmethod
    def of(cls, recipe: AnyRecipe, results: Path) -> Self:
        folders = {
            reference.setting: ModelFolder.of(recipe, reference, results)
            for reference in references(recipe)
            if reference.kind == "model"
        }
        fp8 = isinstance(recipe, Recipe) and recipe.rollout.fp8
        base, published = folders["model.source"], folders.get("model.fp8_source") if fp8 else None
        engine = published.hf if published else base.fp8 if fp8 else base.hf
        converted = base.converted if recipe.model.load == "torch_dist" else None
        return cls(base, published, engine, converted, folders.get("teacher.source"))

    @property
    def all(self) -> list[ModelFolder]:
        return list(filter(None, (self.base, self.published_fp8, self.teacher)))

    @property
    def teacher_converted(self) -> Path | None:
        """The teacher is loaded in the same way as the model."""
        return self.teacher.converted if self.teacher and self.converted else None


def tokenizer_key(recipe: Pretraining) -> str | None:
    """Return a hash of the tokenizer's files, or else what the recipe says."""
    files = (reference for reference in references(recipe) if reference.kind == "tokenizer")
    return next((fingerprint(recipe, reference) for reference in files), recipe.corpus.tokenizer)


def generate(sizes: dict[str, Any], folder: Path, scratch: Scratch | None = None) -> None:
    """Write a model with random weights. This stands for `download` where the source is `generated`."""
    from milepost.corpus.tokenizers import load_tokenizer
    from milepost.weights.generate import generate_model

    settings: dict[str, Any] = {"sizes": sizes}
    if scratch is None:
        generate_model(sizes, folder)
    else:
        settings["seed"] = scratch.seed
        tokenizer = load_tokenizer(scratch.tokenizer) if scratch.tokenizer else None
        if scratch.sha256 and hash_tokenizer_files(Path(str(scratch.tokenizer))) != scratch.sha256:
            raise UserError(changed_since_named(scratch.tokenizer))
        generate_model(sizes, folder, scratch.seed, pretraining=True)
        if tokenizer:
            write_json(folder / "generation_config.json", {"eos_token_id": tokenizer.end})
            for name, content in tokenizer.files.items():
                write_atomically(folder / name, content)
    outputs = {
        path.name: hash_file(path)
        for path in sorted(folder.iterdir())
        if path.name != MANIFEST and path.is_file() and not path.name.startswith(DAMAGED)
    }
    Manifest(step="generate", settings=settings, outputs=outputs).write(folder / MANIFEST)
