"""How Snakemake ends: signals reach the steps, and the last lines say the result, or the cause and what to do."""

import atexit
import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from milepost.chain.steps import RunSteps
from milepost.console import console, printable, say
from milepost.errors import UserError
from milepost.maintenance.failures import explain, slurm_log
from milepost.store import Manifest
from milepost.workflow import slurm_plugins
from milepost.workflow.jobs import Jobs


class Shutdown:
    def __init__(self, workflow: Any, jobs: Jobs) -> None:
        self.workflow, self.jobs = workflow, jobs
        self.targets: dict[tuple[str, str], tuple[list[RunSteps], list[Path]]] = {}
        self.interrupted = False

    def expect(self, kind: str, name: str, runs: list[RunSteps], files: list[Path]) -> None:
        self.targets[kind, name] = runs, files

    def install(self) -> None:
        """Call this while the workflow is parsed. Later, asyncio has a handler of its own in place."""
        from snakemake.scheduling.job_scheduler import JobScheduler

        atexit.register(self._close)
        # By itself Snakemake answers TERM by waiting for its jobs, however long they train.
        JobScheduler.exit_gracefully = lambda *_: self._terminate()
        with suppress(ValueError):  # Not the main thread.
            signal.signal(signal.SIGTERM, lambda *_: self._terminate())
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, lambda *_: self._interrupt())

    def _interrupt(self) -> None:
        """Pass the first signal to Snakemake. A second is for the steps, for which it goes on waiting."""
        again, self.interrupted = self.interrupted, True
        if not again or self.jobs.submits:
            raise KeyboardInterrupt

    def _terminate(self) -> None:
        _signal_steps(psutil.Process())
        if self.jobs.submits:  # A login node's reaper must not cancel a job that waited days in the queue.
            say(f"Stopped. Its Slurm jobs go on, and `{_command()}` takes them up again.")
            os._exit(128 + signal.SIGTERM)
        self._interrupt()

    def _close(self) -> None:
        failed = getattr(self.workflow.scheduler, "failed", ())
        if self.interrupted:
            for run in (run for runs, _ in self.targets.values() for run in runs):
                if (saved := run.folder.saved_steps()) and not run.folder.scores.exists():
                    say(f"{run.folder.path} is saved after step {saved[-1]}.")
            console.print(f"Interrupted. To go on: {_command()}", style="yellow")
        elif failed:
            for job in failed:
                console.print(f"\n{self._cause(job)}", style="red")
            say(f"Nothing that was finished is done again. To go on: {_command()}")
            for name in (
                name for (kind, name), (runs, _) in self.targets.items() if kind == "train" and runs[1:]
            ):
                say(f"To compare the runs that have finished: milepost report {name}")
        elif all(file.exists() for _, files in self.targets.values() for file in files):
            for (kind, name), (runs, files) in self.targets.items():
                say("\n".join(["", *_result(kind, name, runs, files)]))

    def _cause(self, job: Any) -> str:
        """Say why a job failed. A Slurm job's output never reaches the console, and a local one's is lost there."""
        if ending := slurm_plugins.endings.get(job):
            return f"{job.name} stopped: {ending}."
        slurms = slurm_log(job.name, job.wildcards) if self.jobs.submits and not job.is_local else None
        return " ".join([f"{job.name} failed.", *(explain(Path(log), slurms) for log in job.log)])


def _result(kind: str, name: str, runs: list[RunSteps], files: list[Path]) -> list[str]:
    if kind == "prepare":
        return [f"{name} is prepared. Train it with the target train_{name}."]
    if len(runs) > 1:
        lines = [f"{run.folder.path.parent.name}: {_summary(run)[0]}" for run in runs]
        for folder in (file.parent for file in files if file.name == "comparison.csv"):
            log = folder / "compare.log"
            lines += [*(log.read_text().splitlines() if log.exists() else ()), f"Comparison: {folder}"]
    else:
        lines = _summary(runs[0])
    return lines + [f"The rehearsal of {name} passed."] * (kind == "rehearse")


def _summary(run: RunSteps) -> list[str]:
    folder = run.folder
    if not (folder.report.exists() and folder.trained(run.recipe.train.last_step).exists()):
        from milepost.report import runs, wording

        scored = runs.RunResults.read(folder.path)
        starts = [printable(line) for name in scored.keys for line in wording.start_lines(scored, name)]
        return [*starts, f"Responses and scores: {folder.path / 'eval'}"]
    try:
        lines = Manifest.read(folder.reported).details["summary"]
    except UserError:
        lines = []
    return [*lines, *[f"Scores: {folder.scores}"] * bool(run.eval_names), f"Report: {folder.report}"]


def _signal_steps(parent: psutil.Process) -> None:
    """Pass TERM to each step's own process, which ends what it started."""
    for child in parent.children():
        with suppress(psutil.Error):
            child.terminate() if child.cmdline()[1:4] == ["-P", "-m", "milepost"] else _signal_steps(child)


def _command() -> str:
    return shlex.join(["snakemake", *sys.argv[1:]])
