"""`milepost status`: where each run stands."""

import json
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from milepost.console import duration, printable, warn
from milepost.errors import MilepostError, UserError
from milepost.launch import slurm
from milepost.maintenance.differences import differences
from milepost.maintenance.failures import read_cause
from milepost.maintenance.verifying import verify as verify
from milepost.recipe.frozen import read_frozen
from milepost.store import MANIFEST, RunFolder, is_locked
from milepost.store.damage import describe, find_damage

RECENT = 10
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
    recent_reward: float | None = None
    """The mean of the last `RECENT` steps."""
    seconds_left: float | None = None
    """Of training, at the pace of those steps."""
    active: bool = False
    """Whether a Snakemake, a command or a job is at work on it, or waits to be."""


def statuses(results: Path) -> list[Status]:
    """Return the state of every run in the results, or of one run if that is its folder."""
    jobs, found, alone = live_jobs(strict=False), [], RunFolder(results.resolve())
    for _, group in groupby(
        [alone] if alone.recipe.exists() else run_folders(results), key=lambda run: run.path.parent
    ):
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
    """Return the jobs that wait or run. Slurm is asked only where Snakemake has used it."""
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
    job = ", ".join(map(_describe, jobs)) or None
    rewards = [row["reward"] for row in rows[-RECENT:] if row.get("reward") is not None]
    seconds = [row["seconds"] for row in rows[-RECENT:] if row.get("seconds")]
    steps_left = steps - last.get("step", 0)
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
        fmean(rewards) if rewards else None,
        steps_left * fmean(seconds) if seconds and steps_left > 0 else None,
        bool(jobs) or is_locked(run.path) or is_locked(run.path / ".controller"),
    )


def _describe(job: slurm.Job) -> str:
    waits = job.state == "PENDING" and job.reason != "None"
    limited = job.state == "RUNNING" and job.time_left[:1].isdigit()
    return (
        f"{job.id} ({job.state.lower()})"
        + f" for {job.reason}" * waits
        + f" for up to {job.time_left}" * limited
    )


def as_table(runs: list[Status]) -> str:
    """Return a line a run, and then the cause of each failure."""
    differ = "Differs in" * any(run.differences for run in runs)
    rows = [("Run", "Stage", "Step", "Reward", "Loss", "Left", "Job", differ)]
    for r in runs:
        reward, loss = ("-" if value is None else f"{value:.3f}" for value in (r.recent_reward, r.loss))
        left = "-" if r.seconds_left is None else duration(r.seconds_left)
        settings = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in r.differences.items())
        rows.append((r.run, r.stage, f"{r.step}/{r.steps}", reward, loss, left, r.job or "-", settings))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return printable("\n".join([*lines, *(f"\n{run.run}: {run.failure}" for run in runs if run.failure)]))


def _name(run: RunFolder) -> str:
    return f"{run.path.parent.name}/{run.path.name}"


def _failed_step(run: RunFolder) -> str | None:
    """Say why a step other than training failed. Snakemake removes its log when it starts it again."""
    for log in sorted(run.logs.glob("*.log"), key=lambda log: -log.stat().st_mtime):
        if log.name.startswith(_STEPS) and (cause := read_cause(log)):
            return f"{log.stem}: {cause}" if log.stat().st_mtime >= run.recipe.stat().st_mtime else None
    return None
