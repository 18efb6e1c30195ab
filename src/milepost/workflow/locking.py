"""One Snakemake a run, and no second job beside a live one.

Snakemake's own lock outlives a killed Snakemake, and once it is removed a second job writes into the
folder of the first. So the workflow runs without it, and takes locks that the kernel drops.
"""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from milepost.console import say
from milepost.errors import UserError
from milepost.launch import slurm
from milepost.store import RunFolder, is_locked, locked

_held = ExitStack()


def lock_run(run: RunFolder, shared: Sequence[Path], *, ask_slurm: bool) -> None:
    """Lock the run, and wait for any earlier job on it or on the `shared` folders of models and corpora."""
    try:
        _held.enter_context(locked(run.path / ".controller"))
    except UserError:
        raise UserError(f"Another Snakemake is working on {run.path}. Let it finish, or stop it.") from None
    names, told, pause = [run.path.name, *(folder.name for folder in shared)], None, 1.0
    while True:
        jobs = (
            [job for job in slurm.live_jobs() if any(name in job.comment for name in names)]
            if ask_slurm
            else []
        )
        folders = [run.path, *run.path.glob("eval/*/step*"), *run.path.glob("models/*")]
        busy = [f"job {job.id} ({job.state.lower()})" for job in jobs] or [
            f"the command that writes to {folder}"
            for folder in (*folders, *shared, *(step for folder in shared for step in folder.glob("*")))
            if is_locked(folder)
        ]
        if not busy:
            return
        if busy != told:
            say(f"Waiting for {', '.join(told := busy)}, started earlier. Ctrl-C here does not stop it.")
        time.sleep(pause)
        pause = min(pause * 1.1, 60)
