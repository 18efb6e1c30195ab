"""Running one command on several nodes, through `srun` or ssh, and starting it again when that can help."""

import json
import re
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from milepost.cluster.ray_settings import new_token
from milepost.console import say, warn
from milepost.errors import GuardError, Interrupted, MilepostError, UserError
from milepost.launch import slurm
from milepost.launch.activity import work_kept
from milepost.launch.rendezvous import JobSpec, Rendezvous
from milepost.launch.site import Site
from milepost.store import write_json

# No restart changes these: success, a mistake of the user's, and a guard's verdict.
_FINAL = (0, UserError.exit_status, GuardError.exit_status)


@dataclass(frozen=True)
class Launch:
    command: list[str]
    nodes: int
    gpus: int | None
    site: Site
    watch: Path | None
    job: str | None
    """The Slurm allocation to use."""
    hosts: list[str] | None
    """Or the machines to reach by ssh."""
    requeue: bool
    """Whether the allocation is a batch job of our own."""

    def run(self) -> int:
        """Run the command, restarting it where that can help, and return its exit status."""
        self._check_size()
        while (status := self._attempt()) not in _FINAL and self.watch is not None:
            if status == Interrupted.exit_status and not self.requeue:
                break
            self._count_restart(self.watch)
            if self.requeue and self.job:
                say(f"Requeueing job {self.job}.")
                slurm.requeue(self.job)
                time.sleep(600)  # Slurm ends this process. To exit first would fail the job.
                break
            warn(f"The job ended with status {status}, and starts again.")
        if self.watch is not None:
            (self.watch / "restarts.json").unlink(missing_ok=True)
        return status

    def _check_size(self) -> None:
        have = len(self.hosts) if self.hosts is not None else slurm.allocation(self.job or "").nodes
        if have < self.nodes:
            where = "The hostfile" if self.hosts is not None else f"Allocation {self.job}"
            raise UserError(f"{where} has {have} nodes, and the job needs {self.nodes}.")

    def _attempt(self) -> int:
        parent = self.watch or Path()
        parent.mkdir(parents=True, exist_ok=True)
        # Only its owner can enter a temporary folder, so Ray's token is safe there.
        with tempfile.TemporaryDirectory(
            prefix=".rendezvous-", dir=parent, ignore_cleanup_errors=True
        ) as name:
            rendezvous = Rendezvous(Path(name).absolute())
            spec = JobSpec(
                command=self.command,
                nodes=self.nodes,
                gpus=self.gpus,
                site=self.site,
                directory=Path.cwd(),
                watch=self.watch and self.watch.absolute(),
                token=new_token(),
            )
            rendezvous.post("spec", spec.model_dump_json())
            node = ["node", str(rendezvous.path)]
            launchers = [subprocess.Popen(line, stdin=subprocess.PIPE) for line in self._lines(node)]
            try:
                while all(p.poll() is None for p in launchers) and "status" not in rendezvous.names():
                    time.sleep(0.5)
            finally:
                rendezvous.post("end")
                _wait_or_end(launchers)
            refused = any(launcher.returncode == UserError.exit_status for launcher in launchers)
            return int(rendezvous.read("status") or (UserError.exit_status if refused else 1))

    def _lines(self, node: list[str]) -> list[list[str]]:
        if self.hosts is not None:
            return [
                [
                    "ssh",
                    "-T",
                    "-o",
                    "BatchMode=yes",
                    "--",
                    host,
                    shlex.join(self.site.on_a_node(*node, f"--rank={rank}")),
                ]
                for rank, host in enumerate(self.hosts[: self.nodes])
            ]
        # Snakemake's plugin removes the variables that would tell srun these, and it would use one node.
        size = [
            f"--jobid={self.job}",
            f"--nodes={self.nodes}",
            f"--ntasks={self.nodes}",
            "--ntasks-per-node=1",
        ]
        manner = [
            "--overlap",
            "--whole",
            "--cpu-bind=none",
            "--mpi=none",
            "--kill-on-bad-exit",
            "--input=none",
        ]
        return [["srun", *size, *manner, "--export=ALL", *self.site.srun, *self.site.on_a_node(*node)]]

    def _count_restart(self, folder: Path) -> None:
        file, kept = folder / "restarts.json", work_kept(folder)
        last = json.loads(file.read_text()) if file.exists() else {}
        count = last["count"] + 1 if (last.get("job"), last.get("kept")) == (self.job, kept) else 1
        if count > self.site.restarts:
            file.unlink(missing_ok=True)
            raise MilepostError(f"The job ended {count} times with nothing new saved. See {folder / 'logs'}.")
        write_json(file, {"job": self.job, "kept": kept, "count": count})


def read_hostfile(path: Path) -> list[str]:
    """Read one machine a line. What follows its name, such as MPI's `slots=8`, and repeats are ignored."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    hosts = list(dict.fromkeys(words[0] for line in lines if (words := line.partition("#")[0].split())))
    if odd := [host for host in hosts if not re.fullmatch(r"[\w.@-]+", host)]:
        raise UserError(f"{path}: {odd[0]} is not the name of one machine. Write each on a line of its own.")
    return hosts


def _wait_or_end(launchers: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + 60
    for launcher in launchers:
        try:
            launcher.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            launcher.send_signal(signal.SIGTERM)
            launcher.wait()
