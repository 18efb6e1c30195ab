"""What Milepost asks of Slurm itself."""

import getpass
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from milepost.errors import MilepostError


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    comment: str
    """Snakemake's plugin puts the rule and its wildcards here."""
    reason: str = "None"
    """Why it waits."""
    time_left: str = ""
    """Of its time limit."""


@dataclass(frozen=True)
class Allocation:
    id: str
    nodes: int
    has_gpus: bool


def live_jobs() -> list[Job]:
    """Return the user's waiting and running jobs that were submitted from the working directory."""
    if not shutil.which("squeue"):
        return []
    lines = _run(
        "squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%i|%T|%k|%r|%L|%Z"
    ).splitlines()
    rows = [row for line in lines if len(row := line.split("|", 5)) == 6]
    return [Job(*row[:5]) for row in rows if Path(row[5]).resolve() == Path.cwd().resolve()]


def live_ids() -> set[str]:
    """Return the ids of all the user's waiting and running jobs."""
    return set(_run("squeue", "--noheader", f"--user={getpass.getuser()}", "--format=%i").split())


def allocation(job: str) -> Allocation:
    text = _run("scontrol", "show", "job", "--oneliner", job)
    nodes = re.search(r"\bNumNodes=(\d+)", text)
    return Allocation(job, int(nodes[1]) if nodes else 1, bool(re.search(r"(?i)tres\w*=\S*\b[gn]pu", text)))


def requeue(job: str) -> None:
    _run("scontrol", "requeue", job)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except subprocess.TimeoutExpired:
        raise MilepostError(f"`{' '.join(command)}` did not answer in 2 minutes.") from None
    if done.returncode:
        raise MilepostError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
