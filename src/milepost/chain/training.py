"""The `train` step. Whatever it needs and does not find, it makes first."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from milepost.chain.epochs import is_uncounted, with_steps
from milepost.chain.exporting import export_step
from milepost.chain.folders import Models
from milepost.chain.freeze import check_unchanged, freeze
from milepost.chain.inputs import make_inputs, make_model
from milepost.chain.pins import pin, with_added_template
from milepost.chain.repair import repair
from milepost.chain.steps import RunSteps
from milepost.chain.stopping import StopSignals
from milepost.cluster.here import here
from milepost.cluster.placement import Placement
from milepost.cluster.session import open_nodes
from milepost.cluster.workers import Nodes
from milepost.console import say, warn
from milepost.data.prepare import prepare_training
from milepost.devices.kinds import accelerator
from milepost.devices.tuning import share_heap
from milepost.errors import Interrupted, UserError
from milepost.loop.loop import Job, Start, run_job
from milepost.plan import make_plan
from milepost.recipe import AnyRecipe, Posttraining, Pretraining, Recipe, Sft
from milepost.recipe.identity import pin_contents
from milepost.store import MANIFEST, Manifest, RunFolder, locked, manifest_path
from milepost.store.damage import find_damage
from milepost.store.trained import mark_trained


def train(
    recipe: AnyRecipe,
    folder: Path,
    results: Path | None = None,
    *,
    then_export: bool = True,
    ray: bool | None = True,
) -> None:
    """Train or resume in `folder`. Models that runs share live in `results`, by default inside `folder`.

    Without `ray` everything runs in this process, which has room for one rank. None uses Ray where it is of use.
    """
    run = RunFolder(folder.absolute())
    results = (results or folder / "inputs").absolute()
    if recipe.sweep:
        raise UserError("The recipe is a sweep. Use its Snakemake target, or train one cell, as RECIPE.CELL.")
    recipe = pin_contents(recipe)
    hf = Models.of(pin(recipe, results, ask_hub=False), results).base.hf
    make_plan(recipe, None if find_damage(hf / MANIFEST) else hf).require()
    recipe = pin(recipe, results)
    if find_damage(run.record) or "prompt.template_file" in Manifest.read(run.record).inputs:
        recipe = with_added_template(recipe, results)
    with locked(run.path):
        recipe = freeze(with_steps(recipe, run), run)
        check_unchanged(recipe, run)
        repair(RunSteps.of(recipe, run, results))
        if is_uncounted(recipe, run):
            make_inputs(RunSteps.of(recipe, run, results))
            recipe = freeze(with_steps(recipe, run), run)
        if not _reached(run, steps := recipe.train.last_step):
            _train_to_the_end(RunSteps.of(recipe, run, results), ray)
        elif isinstance(recipe, Posttraining) and not manifest_path(run.problems).exists():
            make_model((models := Models.of(recipe, results)).base)
            prepare_training(recipe, run, models.base.hf)
        if not run.trained(steps).exists():
            mark_trained(run, steps, Models.of(recipe, results).base.hf)
        if then_export:
            if recipe.lora and not (run.export(steps) / MANIFEST).exists():
                make_model(Models.of(recipe, results).base)  # The adapter is merged into it.
            export_step(run, steps)
            say(f"The model is in {run.model}.")


def _train_to_the_end(run: RunSteps, ray: bool | None) -> None:
    folder, steps = run.folder, run.recipe.train.last_step
    if folder.exported_steps() and not folder.saved_steps():
        warn(f"{folder.path} has no checkpoint left, so its training begins again.")
    if ray is None:
        ray = needs_ray(run.recipe)
    if not ray:
        share_heap()
    make_inputs(run)
    job, stop = _job(run.recipe), StopSignals(folder)
    try:
        with _nodes(run.recipe, folder, ray) as nodes, stop.saving_on_interrupt():
            reached = run_job(job, run.recipe, folder, _start(run), nodes, stop)
    except (KeyboardInterrupt, SystemExit):
        say(f"Interrupted. The same command goes on after step {max(folder.saved_steps(), default=0)}.")
        raise
    if reached < steps:
        raise Interrupted(f"Stopped as asked after step {reached} of {steps}, which is saved.")


def _reached(run: RunFolder, steps: int) -> bool:
    """Say whether training got that far. The newest checkpoint counts only once `run.trained` vouches for it."""
    newest = max(run.saved_steps(), default=0)
    if (run.export(steps) / MANIFEST).exists() or (newest == steps and run.trained(steps).exists()):
        return True
    if newest > steps and steps not in (*run.saved_steps(), *run.snapshot_steps()):
        raise UserError(
            f"train.steps is {steps}, but {run.path} is at step {newest} and has not kept step {steps}. "
            f"Set train.steps to {newest} or more, or move that folder away to train again."
        )
    return newest > steps


def _job(recipe: AnyRecipe) -> Callable[..., Job[Any]]:
    """Import the job of this kind of recipe alone, as RL's brings the engines and the graders with it."""
    if isinstance(recipe, Pretraining):
        from milepost.pretrain.run import PretrainingJob

        return PretrainingJob
    if isinstance(recipe, Sft):
        from milepost.sft.run import SftJob

        return SftJob
    from milepost.rl.run import RlJob

    return RlJob


def _start(run: RunSteps) -> Start:
    models = run.models
    return Start(
        hf=models.base.hf,
        engine=models.engine,
        converted=models.converted,
        optimizer=models.base.checkpoint if run.recipe.keep_optimizer else None,
        teacher=models.teacher.hf if models.teacher else None,
        teacher_converted=models.teacher_converted,
        tokenized=run.corpus.path if run.corpus else None,
    )


def needs_ray(recipe: AnyRecipe) -> bool:
    """Say whether the job needs Ray. Only a lone CPU rank, taking turns with at most one local engine, does not.

    Tools and environments need it too, as a CPU rank changes torch for its whole process, where they would run.
    """
    placement, device = Placement.of_training(recipe), recipe.cluster.device
    if "RAY_ADDRESS" in os.environ or placement.nodes * placement.devices > 1:
        return True
    if isinstance(recipe, Recipe):
        plays = any(recipe.tools_of(task) or recipe.environment_of(task) for task in recipe.tasks)
        at_once = recipe.rollout.ahead or recipe.grading.spread
        if plays or at_once or recipe.teacher or recipe.rollout.engine != "local":
            return True
    return device != "cpu" and (device != "auto" or accelerator(device).count() > 0)


def _nodes(recipe: AnyRecipe, run: RunFolder, ray: bool) -> AbstractContextManager[Nodes]:
    placement = Placement.of_training(recipe)
    if ray:
        return open_nodes(placement, recipe.cluster.device, run.logs)
    if placement.nodes * placement.devices > 1:
        raise UserError(
            f"Without Ray there is one device, and the recipe has {placement.nodes * placement.devices}."
        )
    return here(recipe.cluster.device)
