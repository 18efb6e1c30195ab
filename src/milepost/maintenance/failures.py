"""Why a step failed, read from the end of its log."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from milepost.errors import Symptom

_OUT_OF_MEMORY = re.compile(r"OutOfMemory|MemoryError|out of memory|oom.kill|allocate memory")
_TAIL_BYTES = 1 << 16
_LONGEST = 2000
_FULL_BYTES = 1 << 20


def explain(log: Path, slurms: Path | None = None) -> str:
    """Say why a step failed, and where its log is.

    `slurms` is the job's log from Slurm, which alone tells of a kill, or of a command that never started.
    """
    if cause := read_cause(log):
        return f"{_with_advice(cause)}\nIts log is {log}"
    if slurms and (kills := re.findall(r"^slurmstepd\S*: error: (.*)", _tail(slurms), re.MULTILINE)):
        return f"Slurm says: {_with_advice(kills[-1])}\nIts logs are {log} and {slurms}"
    if shutil.disk_usage(next(filter(Path.is_dir, log.parents))).free < _FULL_BYTES:
        return f"The disk of {log.parent} is full, so not even its log was written. `milepost clean` shows what can go."
    logs = f"logs are {log} and {slurms}" if slurms else f"log is {log}"
    telling = slurms if slurms and not _tail(log).strip() else log
    return f"It gave no reason, so it may have been killed. {last_words(telling)}\nIts {logs}"


def slurm_log(rule: str, wildcards: Iterable[str]) -> Path | None:
    """Return a job's newest log, from where Snakemake's executor has Slurm write it."""
    folder = Path(".snakemake/slurm_logs") / f"rule_{rule}" / "_".join(wildcards)
    return max(folder.glob("*.log"), key=lambda log: log.stat().st_mtime, default=None)


def read_cause(log: Path) -> str | None:
    """Return Milepost's last message, or the last line of a traceback. None if the log has neither."""
    text = _tail(log)
    causes = re.findall(r"^Error: (.*(?:\n- .*)*)|^([\w.]*(?:Error|Exception)\b[:(].*)", text, re.MULTILINE)
    return "".join(causes[-1])[:_LONGEST] if causes else None


def last_words(log: Path) -> str:
    lines = _tail(log).strip().splitlines()[-3:]
    return "\n".join(["Its last lines are:", *lines])[:_LONGEST] if lines else "It printed nothing."


def _with_advice(cause: str) -> str:
    return f"{cause}\n{Symptom.memory.advice}" if _OUT_OF_MEMORY.search(cause) else cause


def _tail(log: Path) -> str:
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")
