"""`milepost status`: where each run stands."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from milepost.chain.differences import differences
from milepost.chain.failures import read_cause
from milepost.chain.verifying import verify as verify
from milepost.cluster import slurm
from milepost.console import warn
from milepost.errors import MilepostError, UserError
from milepost.recipe.frozen import read_frozen
from milepost.store import MANIFEST, RunFolder, is_locked
from milepost.store.damage import describe, find_damage

_STEPS = ("plan-", "prepare", "index-corpus", "export-", "evaluate-", "report")


@dataclass(frozen=True)
class Status:
    run: str
    stage: str
    step: int
    steps: int
    reward: float | None
    job: str | None
    failure: str | None
    loss: float | None = None
    differences: dict[str, Any] = field(default_factory=dict)
    """This run's value of each setting in which its recipe's runs differ."""


def statuses(results: Path) -> list[Status]:
    jobs, found = live_jobs(strict=False), []
    for _, group in groupby(run_folders(results), key=lambda run: run.path.parent):
        runs = list(group)
        for run, settings in zip(runs, differences(runs), strict=True):
            try:
                found.append(_status(run, [job for job in jobs if run.path.name in job.comment], settings))
            except (UserError, OSError) as error:
                found.append(Status(_name(run), "damaged", 0, 0, None, None, str(error)))
    return found


def run_folders(results: Path) -> list[RunFolder]:
    folders = {
        file.parent for name in ("run.json", "recipe.yaml") for file in results.glob(f"runs/*/*/{name}")
    }
    return [RunFolder(folder) for folder in sorted(folders) if not folder.name.startswith("latest")]


def live_jobs(*, strict: bool) -> list[slurm.Job]:
    """None where Snakemake has never used Slurm."""
    try:
        return slurm.live_jobs() if (Path(".snakemake") / "slurm_logs").exists() else []
    except MilepostError as error:
        if strict:
            raise
        warn(f"Jobs are not shown. {error}")
        return []


def _status(run: RunFolder, jobs: list[slurm.Job], settings: dict[str, Any]) -> Status:
    steps, rows, progress = read_frozen(run).train.last_step, run.read_metrics(), run.read_progress()
    model, failure = run.export(steps) / MANIFEST, None
    if model.exists() and (damage := find_damage(model, read=False)):
        stage, failure = (
            "damaged",
            f"{describe(damage)}. The command that began the run makes it again if it can.",
        )
    elif (run.path / "scores" / f"step{steps}.json").exists() and run.report.exists():
        stage = "finished"
    elif (run.export(steps) / MANIFEST).exists():
        stage = "exported"
    elif run.trained(steps).exists():
        stage = "trained"
    elif is_locked(run.path):
        stage = f"training ({progress.get('phase', 'start')})"
    elif any(job.comment.startswith("rule_train") for job in jobs):
        stage = "queued"
    else:
        failure = progress.get("failure")
        stage = "failed" if failure else "interrupted" if progress else "not started"
    if stage != "finished" and not (failure or jobs or stage.startswith("training")):
        failure = _failed_step(run)
        stage = "failed" if failure else stage
    last = rows[-1] if rows else {}
    job = ", ".join(f"{job.id} ({job.state.lower()})" for job in jobs) or None
    return Status(
        _name(run),
        stage,
        last.get("step", 0),
        steps,
        last.get("reward"),
        job,
        failure,
        last.get("loss"),
        settings,
    )


def _name(run: RunFolder) -> str:
    return f"{run.path.parent.name}/{run.path.name}"


def _failed_step(run: RunFolder) -> str | None:
    """Of the steps besides training. Snakemake removes such a step's log when it starts it again."""
    for log in sorted(run.logs.glob("*.log"), key=lambda log: -log.stat().st_mtime):
        if log.name.startswith(_STEPS) and (cause := read_cause(log)):
            return f"{log.stem}: {cause}" if log.stat().st_mtime >= run.recipe.stat().st_mtime else None
    return None
