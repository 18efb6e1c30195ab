"""One run as the workflow sees it: the manifests of its steps, and which step needs which."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from milepost.chain.corpora import CorpusFolder
from milepost.chain.folders import Models
from milepost.recipe import AnyRecipe, Pretraining, Recipe, eval_key
from milepost.store import MANIFEST, RunFolder, hash_json, manifest_path


@dataclass(frozen=True)
class EvalSet:
    name: str
    source: str
    problems: Path


@dataclass(frozen=True)
class Run:
    recipe: AnyRecipe
    folder: RunFolder
    models: Models
    corpus: CorpusFolder | None = None

    @classmethod
    def of(cls, recipe: AnyRecipe, folder: RunFolder, results: Path) -> Self:
        models = Models.of(recipe, results)
        corpus = CorpusFolder.of(recipe, models, results) if isinstance(recipe, Pretraining) else None
        return cls(recipe, folder, models, corpus)

    @cached_property
    def eval_names(self) -> dict[str, str]:
        """By key."""
        recipe = self.recipe
        return {eval_key(recipe, name): name for name in recipe.eval} if isinstance(recipe, Recipe) else {}

    @property
    def shared(self) -> list[Path]:
        """The folders that it shares with other runs."""
        return [each.path for each in (self.models.base, self.models.published_fp8, self.corpus) if each]

    @property
    def checked(self) -> Path:
        return self.folder.path / "plans" / f"{hash_json(self.recipe.model_dump(mode='json'))[:8]}.txt"

    @property
    def downloaded(self) -> Path:
        return self.models.base.hf / MANIFEST

    @property
    def last_model(self) -> Path:
        return self.model(self.recipe.train.last_step)

    def eval_problems(self, key: str) -> Path:
        return manifest_path(self.folder.eval_problems(key))

    def before_training(self) -> list[Path]:
        folders = dict.fromkeys(
            filter(None, (self.models.base.hf, self.models.engine, self.models.converted))
        )
        data = manifest_path(self.folder.problems) if isinstance(self.recipe, Recipe) else self.folder.corpus
        needed = [
            *(folder / MANIFEST for folder in folders),
            self.checked,
            data,
            *map(self.eval_problems, self.eval_names),  # Now, while their sources are as they were named.
        ]
        return _unless_made(self.folder.trained(self.recipe.train.last_step), needed)

    def before_indexing(self) -> list[Path]:
        needed = [self.downloaded, self.checked, *([self.corpus.path / MANIFEST] if self.corpus else [])]
        return _unless_made(self.folder.corpus, needed)

    def before_export(self, step: int) -> list[Path]:
        return (
            []
            if step in self.folder.snapshot_steps() and step != self.recipe.train.last_step
            else [self.folder.trained(step)]
        )

    def before_evaluation(self, key: str, step: int) -> list[Path]:
        needed = [self.model(step) / MANIFEST, self.checked, self.eval_problems(key)]
        return _unless_made(self.folder.evaluation(key, step) / MANIFEST, needed)

    def before_report(self, further_steps: Sequence[int] = ()) -> list[Path]:
        steps = sorted({0, self.recipe.train.last_step, *further_steps})
        data = manifest_path(self.folder.problems) if isinstance(self.recipe, Recipe) else self.folder.corpus
        missing = [each for each in (data, *map(self.eval_problems, self.eval_names)) if not each.exists()]
        return [self.last_model / MANIFEST, *self.evaluations(steps), *missing]

    def eval_set(self, key: str) -> EvalSet:
        assert isinstance(self.recipe, Recipe)
        name = self.eval_names[key]
        return EvalSet(name, self.recipe.eval[name].source, self.folder.eval_problems(key))

    def model(self, step: int) -> Path:
        return self.folder.export(step) if step else self.models.base.hf

    def evaluations(self, steps: Sequence[int]) -> list[Path]:
        return [self.folder.evaluation(key, step) / MANIFEST for key in self.eval_names for step in steps]

    def kept_steps(self) -> list[int]:
        """Those whose weights stay: snapshots, and earlier last steps."""
        return sorted({0, *self.folder.snapshot_steps(), *self.folder.exported_steps()})


def _unless_made(output: Path, inputs: list[Path]) -> list[Path]:
    """Snakemake would queue a finished step again whenever another step made one of its inputs."""
    return [] if output.exists() else inputs
