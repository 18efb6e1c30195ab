"""From a recipe's name to its runs, each planned, pinned, locked and frozen before any job starts."""

import shlex
from pathlib import Path
from typing import Any

from milepost.chain.corpora import CorpusFolder
from milepost.chain.epochs import is_uncounted, with_steps
from milepost.chain.folders import ModelFolder
from milepost.chain.freeze import freeze
from milepost.chain.pins import Uncounted, pin, with_added_template
from milepost.chain.repair import repair
from milepost.chain.steps import RunSteps
from milepost.console import say, warn
from milepost.plan import make_plan
from milepost.plan.layouts import Sweep
from milepost.recipe import AnyRecipe, load_cells, load_recipe, run_id
from milepost.recipe.references import model_reference, unpinned_results, with_settings
from milepost.rehearsal.stages import REHEARSAL as REHEARSAL
from milepost.rehearsal.stages import shrink_stages, stages_of
from milepost.store import MANIFEST, RunFolder, hash_json, hash_source, link
from milepost.workflow.jobs import Jobs
from milepost.workflow.locking import lock_run


class OpenRuns:
    """The runs that one Snakemake knows of, and the folders that they share."""

    def __init__(
        self, workflow: Any, jobs: Jobs, results: Path, folders: list[Path], overrides: list[str]
    ) -> None:
        self.workflow, self.jobs, self.results = workflow, jobs, results
        self.folders, self.overrides = folders, overrides
        self.runs: dict[Path, RunSteps] = {}
        self.models: dict[str, ModelFolder] = {}
        self.corpora: dict[str, CorpusFolder] = {}
        self.noted: set[str] = set()
        self.locked: set[Path] = set()
        self.checkpoints: Any = None
        self.rehearsed: dict[str, list[RunSteps]] = {}
        """Every stage of a recipe's rehearsal."""
        self.targets: dict[tuple[str, bool], list[RunSteps]] = {}

    @property
    def writes(self) -> bool:
        return self.workflow.is_main_process and not self.workflow.dryrun

    def runs_of(self, name: str, rehearse: bool = False) -> list[RunSteps]:
        if (name, rehearse) not in self.targets:
            cells = load_cells(name, self.overrides, self.folders)
            sweep = Sweep.of(load_recipe(name, self.overrides, self.folders), cells)
            for cell, recipe in cells.items():
                self._planned(recipe, rehearse, sweep, cell if sweep.keys else None)
            self.targets[name, rehearse] = (
                self._rehearse(name, cells) if rehearse else [self._open(*each) for each in cells.items()]
            )
        return self.targets[name, rehearse]

    def _planned(
        self, recipe: AnyRecipe, rehearse: bool, sweep: Sweep | None = None, cell: str | None = None
    ) -> AnyRecipe:
        plan = make_plan(recipe, None, None if rehearse else self.jobs.site_for(recipe), sweep)
        plan.require(self._as_config, cell)
        if not rehearse:
            self.jobs.check(recipe, plan.placement)
        for note in (*plan.suggestions, *self.jobs.doubts()) if self.workflow.is_main_process else ():
            if note not in self.noted:
                self.noted.add(note)
                warn(note)
        return recipe

    def _as_config(self, remedy: str) -> str:
        """Return one whole `--config`, as a second one would replace the first."""
        given = self.workflow.config_settings.config | {"set": shlex.join([*self.overrides, *remedy.split()])}
        return " ".join(["--config", *(f"{key}={shlex.quote(str(value))}" for key, value in given.items())])

    def count_steps(self, run: RunSteps) -> RunSteps:
        """Turn `train.epochs` into steps. Snakemake first prepares the problems, and then asks again."""
        if not (run.recipe.train.epochs and self.writes):
            return run
        if is_uncounted(run.recipe, run.folder):
            run.folder.problems.with_name("counted").unlink(missing_ok=True)
            self.checkpoints.count_steps.get(recipe=run.folder.path.parent.name, id=run.folder.path.name)
        return self._add(freeze(with_steps(run.recipe, run.folder), run.folder), run.folder)

    def _rehearse(self, name: str, cells: dict[str, AnyRecipe]) -> list[RunSteps]:
        """Open the rehearsals of a recipe's cells.

        A run's ID leaves out its layout, site and code. Those are what a rehearsal is to try, so they make its seed.
        A sweep's cells share that, and can be compared.
        """
        chains = [stages_of(cell, recipe, self.folders) for cell, recipe in cells.items()]
        for chain in chains:  # It grows by the stages of each teacher that is a recipe.
            for reference, other in (
                item for each in chain.values() for item in unpinned_results(each).items()
            ):
                if reference.keys[0] == "teacher" and not any(other in each for each in chains):
                    chains.append(stages_of(other, load_recipe(other, (), self.folders), self.folders))
        recipes = {stage: recipe for chain in chains for stage, recipe in chain.items()}
        for stage in sorted(recipes.keys() - cells.keys()):
            self._planned(recipes[stage], True, cell=stage)
        dumped = [recipe.model_dump(mode="json") for recipe in recipes.values()]
        seed = int(
            hash_json([*dumped, self.jobs.site.model_dump(), hash_source(), self.jobs.submits])[:7], 16
        )
        runs = [self._open_rehearsals(chain, seed) for chain in chains]
        self.rehearsed[name] = list({run.folder.path: run for chain in runs for run in chain}.values())
        return [chain[-1] for chain in runs[: len(cells)]]

    def _open_rehearsals(self, stages: dict[str, AnyRecipe], seed: int) -> list[RunSteps]:
        runs: list[RunSteps] = []
        for name, rehearsal in shrink_stages(stages, all(map(self.jobs.has_gpus, stages.values()))).items():
            recipe = rehearsal.recipe.model_copy(update={"seed": seed})
            if model_reference(recipe).result_of:
                revision = f"{runs[-1].folder.path.name}/step{runs[-1].recipe.train.last_step}"
                recipe = with_settings(recipe, {("model", "revision"): revision})
            make_plan(recipe, site=self.jobs.site_for(recipe)).require()
            if self.workflow.is_main_process and name not in self.noted:
                self.noted.add(name)
                say("\n- ".join([f"In {name}:", *rehearsal.replaced]))
            runs.append(self._open(name, recipe))
        return runs

    def _open_earlier(self, name: str) -> RunSteps:
        """Open an earlier stage, without the overrides, which are meant for the target alone."""
        return self.count_steps(self._open(name, self._planned(load_recipe(name, (), self.folders), False)))

    def _pinned(self, recipe: AnyRecipe) -> AnyRecipe:
        try:
            return pin(recipe, self.results, ask_hub=self.writes, folders=self.folders)
        except Uncounted as earlier:
            self._open_earlier(earlier.name)
            raise

    def _open(self, name: str, recipe: AnyRecipe) -> RunSteps:
        """Pin, lock, freeze and repair a run. A dry run asks no hub and writes nothing, so its IDs may change."""
        earlier, recipe = unpinned_results(recipe), self._pinned(recipe)
        recipe = with_added_template(recipe, self.results)
        folder = RunFolder(self.results / "runs" / name / run_id(recipe))
        run = self._add(with_steps(recipe, folder), folder)
        if self.writes and folder.path not in self.locked:
            self.locked.add(folder.path)
            lock_run(run.folder, run.shared, ask_slurm=self.jobs.submits)
            run = self._add(freeze(run.recipe, folder), folder)
            repair(run)
            if run.corpus and not (run.corpus.path / MANIFEST).exists():
                run.corpus.freeze()
            link(run.folder.path.parent / "latest", run.folder.path)
            if (run.last_model / MANIFEST).exists():
                link(run.folder.model, run.last_model)
        for reference, stage in earlier.items():
            model = run.models.base if reference.keys[0] == "model" else run.models.teacher
            if model and not (model.hf / MANIFEST).exists():
                self._open_earlier(stage)
        return self._add(run.recipe, folder)

    def _add(self, recipe: AnyRecipe, folder: RunFolder) -> RunSteps:
        opened = {path: each.recipe for path, each in self.runs.items()}
        run = self.runs[folder.path] = RunSteps.of(recipe, folder, self.results, opened)
        if run.corpus:
            self.corpora[run.corpus.path.name] = run.corpus
        for model in (*run.models.all, *run.stages.values()):
            self.models[model.path.name] = model
        return run
