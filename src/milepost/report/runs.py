"""A run as the report sees it. Only the run's folder is read, so a bundle serves as well."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, pairwise, takewhile
from pathlib import Path
from typing import Any, Self

from milepost.console import warn
from milepost.data.overlap import find_overlap
from milepost.data.problems import ProblemFile
from milepost.errors import UserError
from milepost.evaluation.intervals import Score
from milepost.evaluation.results import Evaluation
from milepost.recipe import AnyRecipe, Posttraining, Recipe, eval_key
from milepost.recipe.frozen import read_frozen
from milepost.recipe.problems import Published
from milepost.recipe.references import model_reference, pinned_hash, references, with_pins, with_settings
from milepost.report.results import Result, Selection, protocol_differences
from milepost.report.stages import earlier_stages
from milepost.store import MANIFEST, Manifest, RunFolder, manifest_path

BUNDLE = "bundle.json"
_INHERITED = ("model.source", "branch")


@dataclass(frozen=True)
class RunResults:
    folder: RunFolder
    name: str
    recipe: AnyRecipe
    keys: dict[str, str]
    """The folder of each evaluation set."""

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = RunFolder(path.resolve())
        recipe = read_frozen(folder)
        if (folder.path / BUNDLE).exists():
            packed = Manifest.read(folder.path / BUNDLE).details
            return cls(folder, packed["name"], recipe, packed["keys"])
        name = folder.path.parent.name if folder.path.parent.parent.name == "runs" else folder.path.name
        keys = (
            {each: _key(folder, recipe, each) for each in recipe.eval}
            if isinstance(recipe, Posttraining)
            else {}
        )
        return cls(folder, name, recipe, keys)

    def named(self, functions: dict[str, str]) -> AnyRecipe:
        """Return the recipe with file names in place of paths. `functions` has other names, by their hashes."""
        hashes = {
            each: digest for each in references(self.recipe) if (digest := pinned_hash(self.recipe, each))
        }
        moved = {each: functions.get(digest) or Path(each.value).name for each, digest in hashes.items()}
        recipe = with_pins(self.recipe, hashes, moved)
        return with_settings(recipe, {("judge", "url"): None}) if isinstance(recipe, Posttraining) else recipe

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return self.folder.read_metrics()

    def series(self, metric: str) -> dict[int, float]:
        """Return a metric's value at each step that has one."""
        return {row["step"]: row[metric] for row in self.metrics if row.get(metric) is not None}

    @cached_property
    def corpus(self) -> Manifest | None:
        return Manifest.read(self.folder.corpus) if self.folder.corpus.exists() else None

    def losses(self, split: str) -> dict[int, float]:
        """Return the losses of pretraining or SFT, by step. Step 0 is before it.

        A resumed run may validate on more or fewer batches. Only the losses over its last ones are comparable.
        """
        size = f"{split}_batches"
        rows = [row for row in self.metrics if row.get(size) == self.metrics[-1].get(size)]
        first = rows[0].get(f"starting_{split}_loss") if rows else None
        later = {row["step"]: row.get(f"{split}_loss") for row in rows}
        return {step: loss for step, loss in ({0: first} | later).items() if loss is not None}

    @property
    def depends_on_timing(self) -> bool:
        return isinstance(self.recipe, Recipe) and self.recipe.rollout.streams

    @property
    def device(self) -> str:
        """The kind that it was last trained on."""
        kind = self.attempts[-1].get("hardware", {}).get("device") if self.attempts else None
        return {"cuda": "GPU", "npu": "NPU"}.get(kind or "", "device")

    @property
    def unscored(self) -> list[str]:
        return [name for name in self.keys if name not in self.results]

    @property
    def reached(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def select_on(self) -> str | None:
        return self.recipe.select_on if isinstance(self.recipe, Posttraining) else None

    @cached_property
    def selection(self) -> Selection | None:
        """The choice of a snapshot. None without `select_on`, and until every candidate has its score."""
        if not self.select_on:
            return None
        last = self.recipe.train.last_step
        scores = {step: score for step, score in self.curve(self.select_on).items() if 0 < step <= last}
        kept = (*self.folder.snapshot_steps(), *self.folder.exported_steps(), last)
        return (
            Selection(self.select_on, scores)
            if all(step in scores for step in kept if step <= last)
            else None
        )

    @property
    def step(self) -> int:
        """The step whose model is the run's result."""
        return self.selection.step if self.selection else self.recipe.train.last_step

    @cached_property
    def results(self) -> dict[str, Result]:
        """The result on each set that was evaluated before training, after its last step, and at any chosen one."""
        results, steps = {}, (0, self.step, self.recipe.train.last_step)
        waits = self.select_on and not self.selection
        done = [name for name in self.keys if set(steps) <= self.evaluated(name).keys() and not waits]
        for name in done:
            folders = [self.folder.evaluation(self.keys[name], step) for step in dict.fromkeys(steps)]
            before, *later = map(Evaluation.read, folders)
            for folder, evaluation in zip(folders[1:], later, strict=True):
                if changed := protocol_differences(before, evaluation):
                    raise UserError(
                        f"{folders[0]} and {folder} differ in {', '.join(changed)}, so there is no gain. "
                        "Evaluate both alike, or, where only the reward differs, run `milepost regrade` on both."
                    )
            prepared = self.prepared.get(f"Evaluation: {name}")
            findings = prepared.details["findings"] if prepared else {}
            twins, stages = self._twins(before), self._stages(name, before, later[0])
            chosen = self.selection, self._selected_with(name, before), later[-1]
            published = self._published(name, has_start=bool(stages) or not self._is_chained)
            results[name] = Result(name, before, later[0], twins, findings, stages, published, *chosen)
        return results

    def _twins(self, evaluation: Evaluation) -> dict[str, str]:
        found: dict[str, str] = {}
        for file in self._trained_on:
            found = find_overlap(ProblemFile(file), evaluation.problems) | found
        return found

    @cached_property
    def _trained_on(self) -> list[Path]:
        """The prepared problems of this run, and of every run whose weights it has inherited."""
        try:
            earlier = [RunResults.read(each)._trained_on for each in self._parents()]
        except UserError as error:
            warn(f"The evaluation sets cannot be looked for in an earlier stage's data. {error}")
            earlier = []
        return [*filter(Path.exists, [self.folder.problems]), *chain.from_iterable(earlier)]

    def _parents(self) -> list[Path]:
        if (self.folder.path / BUNDLE).exists():
            return list(filter(Path.exists, (self.folder.path / "stages" / each for each in _INHERITED)))
        return [
            each.run.path for each in earlier_stages(self.recipe, self.folder) if each.setting in _INHERITED
        ]

    def start(self, name: str) -> tuple[Evaluation, Published | None] | None:
        """Return the starting model's evaluation of a set, if there is one, and the figures to hold it against."""
        if (folder := self.evaluated(name).get(0)) is None:
            return None
        return Evaluation.read(folder), self._published(name, has_start=not self._is_chained)

    @property
    def _is_chained(self) -> bool:
        return bool(model_reference(self.recipe).result_of)

    def _published(self, name: str, *, has_start: bool) -> Published | None:
        """Return the published figures. `before` is kept only if we scored the first stage's start."""
        assert isinstance(self.recipe, Posttraining)
        if (published := self.recipe.eval[name].published) is None or has_start:
            return published
        return None if published.value is None else published.model_copy(update={"before": None})

    def _selected_with(self, name: str, evaluation: Evaluation) -> int:
        """Count the problems that the snapshot was chosen on. Another set may hold the same ones."""
        if not self.selection or name == self.selection.set:
            return len(evaluation.problems) * bool(self.selection)
        validation = Evaluation.read(self.evaluated(self.selection.set)[self.step])
        return len(find_overlap(validation.problems, evaluation.problems))

    def earlier(self, name: str) -> list[tuple[str, Path]]:
        """Return each earlier stage's name and the evaluation of its starting model, the latest stage first."""
        manifests = self.folder.eval_problems(self.keys[name]).parent.glob(f"before*/{MANIFEST}")
        named = ((re.fullmatch(r"before(\d+)-(.+)", path.parent.name), path.parent) for path in manifests)
        found = {int(match[1]): (match[2], folder) for match, folder in named if match}
        return [found[back] for back in takewhile(found.__contains__, count(1))]

    def _stages(self, name: str, before: Evaluation, after: Evaluation) -> tuple[Result, ...]:
        names, points = [self.name], [before, after]
        for stage, folder in self.earlier(name):
            if changed := protocol_differences(start := Evaluation.read(folder), after):
                warn(
                    f"The stage {stage} is left out of the scores on {name}: it differs in {', '.join(changed)}."
                )
                break
            names, points = [stage, *names], [start, *points]
        stages = (Result(stage, *pair, {}, {}) for stage, pair in zip(names, pairwise(points), strict=True))
        return tuple(stages) if len(names) > 1 else ()

    def evaluated(self, name: str, kind: str = "step") -> dict[int, Path]:
        """Return the finished evaluations of a set: of exported models (`step`), or during training (`live`)."""
        manifests = self.folder.eval_problems(self.keys[name]).parent.glob(f"{kind}*/{MANIFEST}")
        steps = {path.parent.name.removeprefix(kind): path.parent for path in manifests}
        return dict(sorted((int(step), folder) for step, folder in steps.items() if step.isdecimal()))

    def scored_otherwise(self, name: str) -> set[int]:
        """Return the steps at which training scored this set while it had other problems or another protocol."""
        live = self.folder.path.glob(f"eval/{name}-{'[0-9a-f]' * 8}/live*/{MANIFEST}")
        steps = {path.parent.name.removeprefix("live") for path in live}
        return set(map(int, filter(str.isdecimal, steps))) - self.evaluated(name, "live").keys()

    def curve(self, name: str) -> dict[int, Score]:
        """Return the score of each exported model that was evaluated as the first was."""
        evaluations = {step: Evaluation.read(folder) for step, folder in self.evaluated(name).items()}
        first, scores = next(iter(evaluations.values()), None), {}
        for step, evaluation in evaluations.items():
            if first and (changed := protocol_differences(first, evaluation)):
                warn(f"Step {step} is left out of the curve of {name}: it differs in {', '.join(changed)}.")
            else:
                scores[step] = evaluation.score
        return scores

    @cached_property
    def prepared(self) -> dict[str, Manifest]:
        """The manifests of the training data and of each evaluation set."""
        files = {"Training": self.folder.problems}
        files |= {f"Evaluation: {name}": self.folder.eval_problems(key) for name, key in self.keys.items()}
        paths = {name: manifest_path(file) for name, file in files.items()}
        return {name: Manifest.read(path) for name, path in paths.items() if path.exists()}

    @cached_property
    def record(self) -> Manifest | None:
        return Manifest.read(self.folder.record) if self.folder.record.exists() else None

    @cached_property
    def attempts(self) -> list[dict[str, Any]]:
        attempts, file = [], self.folder.attempts
        for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else (), 1):
            try:
                attempts.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                warn(f"{file}, line {number} is damaged, so that start of training is lost to the report.")
        return attempts


def _key(folder: RunFolder, recipe: Posttraining, name: str) -> str:
    if all(
        pinned_hash(recipe, each)
        for each in references(recipe)
        if each.is_local and each.keys[:2] == ("eval", name)
    ):
        return eval_key(recipe, name)
    # The key is a hash of files that were not recorded and have gone, so only a set with one protocol can be told.
    found = list((folder.path / "eval").glob(f"{name}-{'[0-9a-f]' * 8}"))
    if len(found) != 1:
        raise UserError(
            f"The files of eval.{name} are missing, and are needed to tell which evaluation is current."
        )
    return found[0].name


Run = RunResults  # Its released name.
