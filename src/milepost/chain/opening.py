"""From a recipe's name to its runs, each planned, pinned, locked and frozen before any job starts."""

import shlex
from pathlib import Path
from typing import Any

from milepost.chain.controller import take_charge
from milepost.chain.corpora import CorpusFolder
from milepost.chain.epochs import with_steps
from milepost.chain.folders import ModelFolder
from milepost.chain.freeze import freeze
from milepost.chain.jobs import Jobs
from milepost.chain.mending import mend
from milepost.chain.pins import pin, with_added_template
from milepost.chain.rehearsal import shrink
from milepost.chain.steps import Run
from milepost.console import say, warn
from milepost.plan import make_plan
from milepost.plan.layouts import Sweep
from milepost.recipe import AnyRecipe, load_cells, load_recipe, run_id
from milepost.recipe.references import model_reference
from milepost.store import MANIFEST, RunFolder, hash_json, hash_source, link

REHEARSAL = ".rehearsal"
"""After a recipe's name."""


class OpenRuns:
    """The runs that one Snakemake knows of, and the folders that they share."""

    def __init__(
        self, workflow: Any, jobs: Jobs, results: Path, folders: list[Path], overrides: list[str]
    ) -> None:
        self.workflow, self.jobs, self.results = workflow, jobs, results
        self.folders, self.overrides = folders, overrides
        self.runs: dict[Path, Run] = {}
        self.models: dict[str, ModelFolder] = {}
        self.corpora: dict[str, CorpusFolder] = {}
        self.noted: set[str] = set()
        self.charged: set[Path] = set()
        self.targets: dict[tuple[str, bool], list[Run]] = {}

    @property
    def writes(self) -> bool:
        return self.workflow.is_main_process and not self.workflow.dryrun

    def runs_of(self, name: str, rehearse: bool = False) -> list[Run]:
        if (name, rehearse) not in self.targets:
            cells = load_cells(name, self.overrides, self.folders)
            sweep = Sweep.of(load_recipe(name, self.overrides, self.folders), cells)
            for cell, recipe in cells.items():
                self._planned(recipe, rehearse, sweep, cell if sweep.keys else None)
            if rehearse:
                cells = self._rehearsals(cells)
            self.targets[name, rehearse] = [self._open(cell, recipe) for cell, recipe in cells.items()]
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

    def _rehearsals(self, cells: dict[str, AnyRecipe]) -> dict[str, AnyRecipe]:
        """A run's ID leaves out its layout, site and code. Those are what a rehearsal is to try, so they make
        its seed. A sweep's cells share that, and can be compared.
        """
        recipes = [recipe.model_dump(mode="json") for recipe in cells.values()]
        tried = hash_json([*recipes, self.jobs.site.model_dump(), hash_source(), self.jobs.submits])
        small = {}
        for cell, recipe in cells.items():
            name, rehearsal = cell + REHEARSAL, shrink(recipe, on_gpu=self.jobs.has_gpus(recipe))
            small[name] = rehearsal.recipe.model_copy(update={"seed": int(tried[:7], 16)})
            make_plan(small[name], site=self.jobs.site_for(small[name])).require()
            if self.workflow.is_main_process:
                say("\n- ".join([f"In {name}:", *rehearsal.replaced]))
        return small

    def _open(self, name: str, recipe: AnyRecipe) -> Run:
        """A dry run asks no hub and writes nothing, so its IDs are provisional until the revisions are pinned."""
        earlier = model_reference(recipe).result_of if recipe.model.revision == "main" else None
        recipe = pin(recipe, self.results, ask_hub=self.writes, folders=self.folders)
        recipe = with_added_template(recipe, self.results)
        folder = RunFolder(self.results / "runs" / name / run_id(recipe))
        run = self._add(with_steps(recipe, folder), folder)
        if self.writes and folder.path not in self.charged:
            self.charged.add(folder.path)
            take_charge(run.folder, run.shared, ask_slurm=self.jobs.submits)
            run = self._add(freeze(run.recipe, folder), folder)
            mend(run)
            if run.corpus and not (run.corpus.path / MANIFEST).exists():
                run.corpus.freeze()
            link(run.folder.path.parent / "latest", run.folder.path)
            if (run.last_model / MANIFEST).exists():
                link(run.folder.model, run.last_model)
        if earlier and not run.downloaded.exists():  # The overrides are meant for the target alone.
            self._open(earlier, self._planned(load_recipe(earlier, (), self.folders), False))
        return run

    def _add(self, recipe: AnyRecipe, folder: RunFolder) -> Run:
        run = self.runs[folder.path] = Run.of(recipe, folder, self.results)
        if run.corpus:
            self.corpora[run.corpus.path.name] = run.corpus
        for model in filter(None, (run.models.base, run.models.published_fp8)):
            self.models[model.path.name] = model
        return run
