"""What the Snakefile asks: which files a target needs, and what the job that makes a file needs to know.

A run's files are found by its ID. Jobs parse the workflow again when they start, so they are told of the
run by its frozen recipe, and never by the file that its user may be editing.
"""

import functools
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeGuard

from milepost.chain.corpora import CorpusFolder
from milepost.chain.folders import ModelFolder
from milepost.chain.steps import RunSteps
from milepost.cluster.placement import Placement
from milepost.console import console, warn
from milepost.errors import MilepostError, UserError
from milepost.plan.sweeps import sweep_notes
from milepost.recipe import AnyRecipe, Posttraining, Recipe, list_recipes, load_cells, load_recipe
from milepost.recipe.frozen import read_frozen
from milepost.rollout.vllm.requirements import find_python
from milepost.store import MANIFEST, RunFolder, hash_json
from milepost.workflow import slurm_plugins
from milepost.workflow.jobs import RESOURCES, Jobs
from milepost.workflow.opening import REHEARSAL, OpenRuns
from milepost.workflow.shutdown import Shutdown

_CONFIG = ("recipes", "results", "set", "site", "hostfile")
_BRACES = re.compile("[{}]")


def reported[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Print a function's error and exit. Snakemake would bury the message in a traceback."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except (MilepostError, OSError) as error:
            console.print(f"Error: {error}", style="red")
            sys.stdout.flush()
            os._exit(getattr(error, "exit_status", 2))

    return wrapper


class Graph(OpenRuns):
    @reported
    def __init__(self, config: dict[str, Any], workflow: Any, checkpoints: Any = None) -> None:
        if unknown := [key for key in config if key not in _CONFIG]:
            raise UserError(
                f"--config {unknown[0]} is not a setting of the workflow, which has {', '.join(_CONFIG)}. "
                'Change a recipe with --config set="train.lr=2e-5 seed=1".'
            )
        folders = [Path(str(folder)) for folder in _listed(config.get("recipes"), split=False)]
        if missing := [folder for folder in folders if not folder.is_dir()]:
            raise UserError(f"--config recipes={missing[0]}: there is no such folder.")
        results = Path(str(config.get("results") or "results"))
        if _BRACES.search(str(results)):
            raise UserError(
                f"--config results={results}: Snakemake reads braces as wildcards. Use another name."
            )
        overrides = _listed(config.get("set"), split=True)
        super().__init__(workflow, Jobs(config, workflow), results, folders, overrides)
        self.checkpoints = checkpoints
        slurm_plugins.install()
        self.shutdown = Shutdown(workflow, self.jobs)
        if self.writes:
            self.shutdown.install()
        self.scored: dict[Path, list[int]] = {}

    def recipe_names(self) -> list[str]:
        recipes = list_recipes(self.folders)
        for name in filter(_BRACES.search, recipes) if self.workflow.is_main_process else ():
            warn(f"{recipes[name]} has no targets, as Snakemake reads braces as wildcards. Rename it.")
        return [name for name in recipes if not _BRACES.search(name)]

    @reported
    def target(self, kind: str, name: str) -> list[str]:
        """Return the files that `train_NAME`, `prepare_NAME`, `evaluate_NAME` or `rehearse_NAME` stands for."""
        files: list[Path] = []
        runs = self.runs_of(name, rehearse=kind == "rehearse")
        for run in runs if self.writes and kind != "prepare" else ():
            needs_engines = kind == "evaluate" or not run.folder.scores.exists()
            if needs_engines and _has_engines(run.recipe) and run.recipe.rollout.engine == "vllm":
                find_python(run.recipe, run.recipe.cluster.device)  # Before the download and the queue.
        if self.workflow.is_main_process and len(runs) > 1 and name not in self.noted:
            self.noted.add(name)
            given = name, self.overrides, self.folders
            for note in sweep_notes(load_recipe(*given), load_cells(*given)):
                warn(note)
        runs[:] = map(self.count_steps, runs)
        for run in runs:
            trained = run.folder.trained(run.recipe.train.last_step).exists()
            if kind == "prepare":
                files += [*run.before_training(), *map(run.eval_problems, run.eval_names)]
            elif kind == "evaluate":
                if not run.eval_names:
                    raise UserError(f"{name} has no evaluation set. Add one under eval.")
                self.scored[run.folder.path] = run.kept_steps()
                files += run.evaluations(run.kept_steps())
            if kind in ("train", "rehearse") or (kind == "evaluate" and trained):
                # Snakemake does not make the missing inputs of a report that exists, so they are named too.
                files += [*run.before_report(), *_chosen(run), run.folder.report, run.folder.scores]
            if kind == "rehearse" and _uses_fp8(load_recipe(name, self.overrides, self.folders)):
                files.append(run.models.base.fp8 / MANIFEST)
        files += [run.last_model / MANIFEST for run in self.rehearsed[name]] if kind == "rehearse" else []
        if kind in ("train", "rehearse") and len(runs) > 1:
            files.append(self.comparison(name + REHEARSAL * (kind == "rehearse")))
        if self.writes:
            self.shutdown.expect(kind, name, runs, files)
        return list(map(str, files))

    def result(self, name: str, file: str) -> Callable[[Any], list[str]]:
        """Return an input for a user's rule: `report.html`, `scores.json` or `model` of each of a recipe's runs."""

        @reported
        def files(_: Any) -> list[str]:
            if file not in ("report.html", "scores.json", "model"):
                raise UserError(f"graph.result gives report.html, scores.json or model, and not {file}.")
            self.target("train", name)
            return [
                str(run.last_model / MANIFEST if file == "model" else run.folder.path / file)
                for run in self.runs_of(name)
            ]

        return files

    @reported
    def rehearsals(self, name: str) -> list[str]:
        """Return the folder of every stage of a recipe's rehearsal."""
        self.runs_of(name, rehearse=True)
        return [str(run.folder.path) for run in self.rehearsed[name]]

    def compared(self, name: str) -> list[RunSteps]:
        return self.runs_of(name.removesuffix(REHEARSAL), rehearse=name.endswith(REHEARSAL))

    def arms(self, name: str) -> list[str]:
        """Return a sweep's runs as `milepost report` takes them.

        Shrunken cells may be alike, so they are told apart by name.
        """
        paths = [run.folder.path for run in self.compared(name)]
        return [f"{path.parent.name}={path}" if name.endswith(REHEARSAL) else str(path) for path in paths]

    def comparison(self, name: str) -> Path:
        """Return the table that compares a sweep's cells. Other cells get another table."""
        ids = hash_json([run.folder.path.name for run in self.compared(name)])[:12]
        return self.results / "comparisons" / name / ids / "comparison.csv"

    @reported
    def run(self, wildcards: Any) -> RunSteps:
        path = self.results / "runs" / wildcards.recipe / wildcards.id
        if path not in self.runs:
            self._add(read_frozen(RunFolder(path)), RunFolder(path))
        return self.runs[path]

    def model(self, wildcards: Any) -> ModelFolder:
        return self.models[wildcards.model]

    def download(self, wildcards: Any) -> tuple[list[Path], list[str]]:
        """Return what making a model needs, and the arguments of `milepost` that make it.

        A job that quantises, converts or tokenises has been told of no model. Snakemake asks all the same,
        although the download is there by then.
        """
        model = self.models.get(wildcards.model)
        return (model.needs(), model.command()) if model else ([], [])

    def corpus(self, wildcards: Any) -> CorpusFolder:
        """Return a corpus. A job that parses the workflow anew knows no run, and reads the folder's settings."""
        return self.corpora.get(wildcards.corpus) or CorpusFolder.read(
            self.results / "corpora" / wildcards.corpus
        )

    def resources(self, place: Callable[[Any], Placement]) -> dict[str, Callable[[Any], Any]]:
        def resource(name: str) -> Callable[[Any], Any]:
            return lambda w: self.jobs.resources(self.run(w).recipe, place(self.run(w).recipe))[name]

        return {name: resource(name) for name in RESOURCES}

    def launcher(self, wildcards: Any, place: Callable[[Any], Placement], folder: str) -> str:
        run = self.run(wildcards)
        return self.jobs.launcher(run.recipe, place(run.recipe), run.folder.path / folder)

    @reported
    def report_inputs(self, wildcards: Any) -> list[str]:
        """Return what a report needs. A changed recipe is rewritten, and so makes the report out of date."""
        run = self.run(wildcards)
        frozen = [run.folder.recipe] if run.folder.recipe.exists() else []
        if (key := run.selection_key) and not all(map(Path.exists, run.before_selection())):
            # Snakemake scores the candidates first, and then asks again.
            last, place = run.recipe.train.last_step, run.folder.eval_problems(key)
            if self.writes:
                place.with_name(f"candidates{last}").unlink(missing_ok=True)
            self.checkpoints.score_candidates.get(
                recipe=wildcards.recipe, id=wildcards.id, key=key, step=last
            )
        further = self.scored.get(run.folder.path, ())
        return list(map(str, [*run.before_report(further), *_chosen(run), *frozen]))

    def explain_failures(self) -> None:
        """Do nothing. A workflow may call this in `onerror`, and `Shutdown` explains failures after that."""


def _chosen(run: RunSteps) -> list[Path]:
    """Return every set's evaluation of the best snapshot, once it is known which that is."""
    if not (run.selection_key and all(map(Path.exists, run.before_selection()))):
        return []
    from milepost.report import runs

    return run.evaluations([runs.RunResults.read(run.folder.path).step])


def _has_engines(recipe: AnyRecipe) -> TypeGuard[Posttraining]:
    return isinstance(recipe, Posttraining) and bool(recipe.tasks)


def _uses_fp8(recipe: AnyRecipe) -> bool:
    return isinstance(recipe, Recipe) and recipe.rollout.fp8


def _listed(value: Any, *, split: bool) -> list[str]:
    if isinstance(value, list):
        return list(map(str, value))
    return [] if value is None else shlex.split(str(value)) if split else [str(value)]
