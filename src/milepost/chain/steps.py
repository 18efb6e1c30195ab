"""The graph of a run's steps, which the workflow and `milepost train` both follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from milepost.chain.corpora import CorpusFolder
from milepost.chain.folders import ModelFolder, Models
from milepost.recipe import AnyRecipe, Posttraining, Pretraining, eval_key
from milepost.recipe.frozen import read_frozen
from milepost.recipe.references import training_data
from milepost.store import MANIFEST, Manifest, RunFolder, hash_json, manifest_path


@dataclass(frozen=True)
class EvalSet:
    name: str
    source: str
    problems: Path


@dataclass(frozen=True)
class RunSteps:
    """The steps of one run: the file that marks each as finished, and the files that each needs."""

    recipe: AnyRecipe
    folder: RunFolder
    models: Models
    corpus: CorpusFolder | None = None
    stages: dict[str, ModelFolder] = field(default_factory=dict)
    """The model that each earlier stage began with, by the name of its evaluations' folders."""

    @classmethod
    def of(
        cls,
        recipe: AnyRecipe,
        folder: RunFolder,
        results: Path,
        opened: Mapping[Path, AnyRecipe] | None = None,
    ) -> Self:
        """Find the run's folders. `opened` has the recipes of runs that may not be frozen, as in a dry run."""
        models = Models.of(recipe, results)
        corpus = CorpusFolder.of(recipe, models, results) if isinstance(recipe, Pretraining) else None
        stages: dict[str, ModelFolder] = {}
        start, opened = models.base, opened or {}
        while (earlier := start.run) and (earlier.path in opened or earlier.recipe.exists()):
            start = Models.of(opened.get(earlier.path) or read_frozen(earlier), results).base
            stages[f"before{len(stages) + 1}-{earlier.path.parent.name}"] = start
        return cls(recipe, folder, models, corpus, stages)

    @cached_property
    def eval_names(self) -> dict[str, str]:
        """The name of each evaluation set, by its key."""
        recipe = self.recipe
        return (
            {eval_key(recipe, name): name for name in recipe.eval} if isinstance(recipe, Posttraining) else {}
        )

    @property
    def shared(self) -> list[Path]:
        """The folders that it shares with other runs."""
        return [each.path for each in (*self.models.all, self.corpus) if each]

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

    @property
    def source(self) -> str:
        assert isinstance(self.recipe, Posttraining)
        return training_data(self.recipe).source

    @property
    def prepared(self) -> Path:
        """The manifest of the training data."""
        return (
            self.folder.corpus
            if isinstance(self.recipe, Pretraining)
            else manifest_path(self.folder.problems)
        )

    def before_planning(self) -> list[Path]:
        return [each.hf / MANIFEST for each in (self.models.base, self.models.teacher) if each]

    def plan_options(self) -> list[str]:
        return [f"--teacher={self.models.teacher.hf}"] if self.models.teacher else []

    def training_inputs(self) -> dict[Path, str]:
        """Return each file that training needs, with the rule that makes it, in an order in which they can be made.

        Snakemake runs those rules, and `milepost train` does their work itself, in `chain/inputs.py`.
        """
        models = self.models
        inputs = {each.hf / MANIFEST: "download" for each in models.all} | {self.checked: "plan"}
        if self.corpus:
            inputs[self.corpus.path / MANIFEST] = "tokenize"
        inputs[self.prepared] = "index_corpus" if isinstance(self.recipe, Pretraining) else "prepare"
        # The evaluation sets are prepared now, while their sources are as they were when the run was named.
        inputs |= {self.eval_problems(key): "prepare_evaluation_set" for key in self.eval_names}
        inputs.setdefault(models.engine / MANIFEST, "quantize")
        converted = filter(None, (models.converted, models.teacher_converted))
        return inputs | {folder / MANIFEST: "convert" for folder in converted}

    def before_training(self) -> list[Path]:
        return _unless_made(self.folder.trained(self.recipe.train.last_step), list(self.training_inputs()))

    def before_indexing(self) -> list[Path]:
        needed = [self.downloaded, self.checked, *([self.corpus.path / MANIFEST] if self.corpus else [])]
        return _unless_made(self.folder.corpus, needed)

    def before_export(self, step: int) -> list[Path]:
        kept = step in self.folder.snapshot_steps() and step != self.recipe.train.last_step
        base = (
            _unless_made(self.folder.export(step) / MANIFEST, [self.downloaded]) if self.recipe.lora else []
        )
        if step in self._coming_snapshots():
            return [self.folder.trained(self.recipe.train.last_step), *base]
        return base if kept else [self.folder.trained(step), *base]

    def before_evaluation(self, key: str, step: int | str) -> list[Path]:
        """Return what an evaluation needs. `step` may also be the name of an evaluation's folder."""
        point = step if isinstance(step, str) else f"step{step}"
        needed = [self.evaluated(point) / MANIFEST, self.checked, self.eval_problems(key)]
        needed += [self.downloaded] * (point in self.stages)
        return _unless_made(self.folder.eval_problems(key).with_name(point) / MANIFEST, needed)

    def evaluated(self, point: str) -> Path:
        return self.stages[point].hf if point in self.stages else self.model(int(point.removeprefix("step")))

    def evaluation_options(self, point: str) -> list[str]:
        """Have an earlier stage's model prompted as this run's is, even if it has no chat template."""
        return [f"--tokenizer={self.models.base.hf}"] * (point in self.stages)

    def before_report(self, further_steps: Sequence[int] = ()) -> list[Path]:
        steps = sorted({0, self.recipe.train.last_step, *further_steps})
        missing = [
            each for each in (self.prepared, *map(self.eval_problems, self.eval_names)) if not each.exists()
        ]
        earlier = [
            self.folder.eval_problems(key).with_name(stage) / MANIFEST
            for key in self.eval_names
            for stage in self.stages
        ]
        return [
            self.last_model / MANIFEST,
            *self.evaluations(steps),
            *earlier,
            *missing,
            *self.before_selection(),
        ]

    def eval_set(self, key: str) -> EvalSet:
        assert isinstance(self.recipe, Posttraining)
        name = self.eval_names[key]
        return EvalSet(name, self.recipe.eval[name].source, self.folder.eval_problems(key))

    def model(self, step: int) -> Path:
        return self.folder.export(step) if step else self.models.base.hf

    def evaluations(self, steps: Sequence[int]) -> list[Path]:
        return [self.folder.evaluation(key, step) / MANIFEST for key in self.eval_names for step in steps]

    def kept_steps(self) -> list[int]:
        """Return the steps whose weights stay: snapshots, and earlier last steps."""
        kept = {0, *self.folder.snapshot_steps(), *self.folder.exported_steps()}
        return sorted(kept.difference(self._coming_snapshots()))

    @property
    def selection_key(self) -> str | None:
        """The key of the set that `select_on` names."""
        name = self.recipe.select_on if isinstance(self.recipe, Posttraining) else None
        return next((key for key in self.eval_names if self.eval_names[key] == name), None)

    def before_selection(self) -> list[Path]:
        """Return that set's evaluation of each candidate."""
        if not (key := self.selection_key):
            return []
        last = self.recipe.train.last_step
        steps = sorted({*self.kept_steps(), *self._coming_snapshots(), last})
        return [self.folder.evaluation(key, step) / MANIFEST for step in steps if step <= last]

    def _coming_snapshots(self) -> list[int]:
        """Return the snapshots that training has still to make, or will make again, for `select_on`."""
        train, branch = self.recipe.train, self.recipe.branch
        if not (self.selection_key and train.snapshot_every) or self.folder.trained(train.last_step).exists():
            return []
        saved = self.folder.saved_steps()
        start = (
            saved[-1] if saved else Manifest.read(Path(branch) / MANIFEST).details["step"] if branch else 0
        )
        return [step for step in range(start + 1, train.last_step) if step % train.snapshot_every == 0]


def _unless_made(output: Path, inputs: list[Path]) -> list[Path]:
    """Drop a finished step's inputs, or Snakemake would run it again when one of them is remade."""
    return [] if output.exists() else inputs


Run = RunSteps  # Its released name.
