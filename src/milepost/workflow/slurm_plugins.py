"""Patches to Snakemake's two Slurm plugins, at the versions in `envs/`."""

import functools
import os
import shlex
import subprocess
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from milepost.errors import MilepostError
from milepost.launch import slurm

_CONFIGURATION = ("SLURM_CONF", "SLURM_CONF_SERVER")
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted, and Slurm did not requeue it",
    "NODE_FAIL": "lost a node, and Slurm did not requeue it",
}
_replace: Callable[[Any, str, Any], None] = setattr

endings: dict[Any, str] = {}
"""By Snakemake's job: what ended it, if that was Slurm or a person."""


@functools.cache
def install() -> None:
    """Call this while the workflow is parsed, before Snakemake makes its executor."""
    import snakemake_executor_plugin_slurm as submitter
    import snakemake_executor_plugin_slurm_jobstep as jobstep

    # Both plugins remove every SLURM_ variable, and with these the way to the cluster.
    kept = {name: os.environ[name] for name in _CONFIGURATION if name in os.environ}
    forget = submitter.delete_slurm_environment

    def forget_the_job() -> None:
        forget()
        os.environ.update(kept)

    def start_step(*arguments: Any, **options: Any) -> Any:
        options["env"] = (options.get("env") or os.environ) | kept
        return subprocess.Popen(*arguments, **options)

    _replace(submitter, "delete_slurm_environment", forget_the_job)
    _replace(jobstep, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start_step}))

    states, report = JobStates(submitter.query_job_status), submitter.Executor.report_job_error

    def report_with_ending(executor: Any, submitted: Any, *arguments: Any, **options: Any) -> None:
        if ending := states.endings.get(job := submitted.external_jobid.partition(";")[0]):
            endings[submitted.job] = f"Slurm job {job} {ending}"
        report(executor, submitted, *arguments, **options)

    _replace(submitter, "set_gres_string", gres_flag)
    _replace(submitter, "query_job_status", states.query)
    _replace(submitter.Executor, "report_job_error", report_with_ending)


def gres_flag(job: Any) -> str:
    """Return the plugin's `--gres` flag. By itself it refuses a hyphen, which many sites have in a GPU's type."""
    from snakemake_executor_plugin_slurm.utils import set_gres_string

    if "-" not in (gres := job.resources.get("gres") or ""):
        return set_gres_string(job)
    plain = {"gres": gres.replace("-", "_")}
    flag = set_gres_string(SimpleNamespace(resources=SimpleNamespace(**plain, get=plain.get)))
    return flag.replace(plain["gres"], gres)


class JobStates:
    """Gives the plugin states on which it acts. By itself it waits for ever for a job that has ended otherwise."""

    def __init__(self, ask: Callable[[str, Any], Any]) -> None:
        self.ask = ask
        self.endings: dict[str, str] = {}
        self.seen: set[str] = set()
        self.stranded: set[str] = set()

    async def query(self, command: str, logger: Any) -> tuple[dict[str, str] | None, float | None]:
        from snakemake_executor_plugin_slurm.job_status_query import query_job_status_squeue

        found, seconds = await self.ask(command, logger)
        if found is None and command.startswith("sacct"):  # It is installed also where there is no database.
            found, seconds = await self.ask(str(query_job_status_squeue(shlex.split(command)[-1])), logger)
        return (None if found is None else self.settle(found)), seconds

    def settle(self, found: dict[str, str]) -> dict[str, str]:
        # sacct writes "CANCELLED by 1234".
        states = {job: state.partition(" ")[0] for job, state in found.items()}
        self.endings |= {job: _ENDINGS["CANCELLED"] for job in states if states[job] == "CANCELLED"}
        self.seen |= states.keys()
        waiting = {job for job in self.seen if states.get(job) in ("PREEMPTED", "NODE_FAIL", None)}
        try:
            stranded = waiting - slurm.live_ids() if waiting else set()
        except MilepostError:
            stranded = set()
        for job in stranded & self.stranded:  # Twice, as a requeue takes a moment.
            if job in states:
                self.endings[job], states[job] = _ENDINGS[states[job]], "CANCELLED"
            else:  # Slurm has forgotten it. With this state Snakemake judges it by its outputs.
                states[job] = "UNKNOWN"
        self.stranded = stranded
        return states
