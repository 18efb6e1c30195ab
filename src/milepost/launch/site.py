"""What a cluster is like: the one file that a site edits."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ValidationError

from milepost.errors import UserError
from milepost.recipe.document import Document
from milepost.recipe.messages import explain
from milepost.recipe.section import Count, Positive, Section, Whole


def _as_text(value: Any) -> Any:
    """Turn a whole number into text. A decimal such as 12.10 would lose a digit, so it must be quoted."""
    if isinstance(value, str):
        return os.path.expandvars(os.path.expanduser(value))  # noqa: PTH111
    return str(value) if type(value) is int else value


def _as_lines(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _in_gb(value: Any) -> Any:
    return re.sub(r"(?i)\s*GB?$", "", value) if isinstance(value, str) else value


def _below(limit: int) -> AfterValidator:
    def check(value: float) -> float:
        if value >= limit:
            raise ValueError("should be in GB, and looks like MB")
        return value

    return AfterValidator(check)


Text = Annotated[str, BeforeValidator(_as_text)]


class Site(Section):
    account: Text | None = None
    gpu_partition: Text | None = None
    cpu_partition: Text | None = None
    qos: Text | None = None
    constraint: Text | None = None
    """Features that the nodes of a job that trains or evaluates must have."""
    gres: Text = "gpu"
    """What Slurm calls the accelerators, such as `npu`."""
    gpu_type: Text | None = None
    """As in `--gres=gpu:TYPE:8`."""
    gpus_per_node: Count | None = None
    gpu_memory_gb: Annotated[Positive, BeforeValidator(_in_gb), _below(4_000)] | None = None
    """Of one GPU, as its name gives it: 80 for an H100. It replaces a recipe's `cluster.memory_gb`."""
    host_memory_gb: Annotated[Positive, BeforeValidator(_in_gb), _below(50_000)] | None = None
    """Of one node with GPUs."""
    time_limit_minutes: Count = 1440
    """Of one job. A longer run saves and requeues itself."""
    save_minutes: Positive = 30
    """How long before the time limit a run is told to finish its step and save."""
    max_nodes: Count | None = None
    exclusive: bool = True
    """Whether training and evaluation take whole nodes, with all their cores and memory."""
    cores: Count = 16
    """For a job that quantises, converts or exports, and on each node that is not exclusive."""
    memory_gb: Positive = 32
    """Likewise."""
    sbatch: list[Text] = []
    """Further flags for jobs that train or evaluate."""
    srun: list[Text] = []
    """Further flags for the step that starts their nodes, such as those of pyxis."""
    setup: Annotated[list[str], BeforeValidator(_as_lines)] = []
    """Shell lines that each of their nodes runs first, such as `module load gcc`."""
    interface: str | None = None
    """The network interface between the nodes. By default that of the host name's address."""
    environment: dict[str, Text] = {}
    """Variables for every process that trains or evaluates."""
    python: Text | None = None
    """The Python that trains and evaluates. By default the one that runs Snakemake."""
    container: list[Text] = []
    """The command that enters a container, such as `[apptainer, exec, --nv, milepost.sif]`."""
    start_minutes: Positive = 10
    """How long the nodes may take to form a cluster."""
    stall_minutes: Positive = 90
    """How long a job may show no progress before its stacks are dumped and it starts again."""
    restarts: Whole = 3
    """How often in a row a job may start again with nothing new saved."""

    @classmethod
    def read(cls, path: Path | None) -> Self:
        if path is None:
            return cls()
        if not path.is_file():
            raise UserError(f"There is no site file {path}.")
        document = Document.read(path)
        try:
            site = cls.model_validate({k: v for k, v in document.settings.items() if v is not None})
        except ValidationError as error:
            origins = {keys: f"{path}, line {line}" for keys, line in document.lines.items()}
            raise UserError(explain(error, origins, str(path), cls)) from None
        if site.save_minutes >= site.time_limit_minutes:
            raise UserError(
                f"{path}: save_minutes must be below time_limit_minutes={site.time_limit_minutes}."
            )
        return site

    @property
    def in_container(self) -> bool:
        return bool(self.container) or any(flag.startswith("--container") for flag in self.srun)

    def milepost(self) -> list[str]:
        """Return the `milepost` command on a node, once inside the container."""
        if self.python and not self.in_container:
            return [str(Path(self.python).absolute()), "-P", "-m", "milepost"]
        return [self.python or ("python" if self.in_container else sys.executable), "-P", "-m", "milepost"]

    def on_a_node(self, *arguments: str) -> list[str]:
        """Return the command that runs `setup`, enters the container and calls `milepost` with these arguments."""
        command = [*self.container, *self.milepost(), *arguments]
        if not self.setup:
            return command
        # A login shell knows `module`. The lines share it, and one that fails is a mistake that no restart mends.
        lines = []
        for number, line in enumerate(self.setup, 1):
            fail = f"echo 'Error: line {number} of setup in the site file failed.' >&2; exit {UserError.exit_status}"
            run = f"eval {shlex.quote(line)}"
            is_block = "\n" in line.strip()
            lines += [f'trap "{fail}" ERR', run, "trap - ERR"] if is_block else [f"{run} || {{ {fail}; }}"]
        return ["bash", "--login", "-c", "\n".join([*lines, f"exec {shlex.join(command)}"])]

    def cpu_job(self) -> dict[str, Any]:
        """Return a CPU job's resources, as Snakemake's Slurm plugin takes them."""
        shared = {
            "slurm_account": self.account,
            "runtime": self.time_limit_minutes,
            "qos": self.qos,
            "cpus_per_task": self.cores,
        }
        return shared | {"slurm_partition": self.cpu_partition, "mem_mb": round(self.memory_gb * 1000)}

    def launched_job(self, nodes: int, gpus: int) -> dict[str, Any]:
        """Return the resources of a job that takes devices.

        With the key `mpi` the plugin leaves `srun` to us. It refuses a true value for a single task.
        """
        flags = [
            "--ntasks-per-node=1",
            f"--signal=USR1@{round(60 * self.save_minutes)}",
            "--open-mode=append",
        ]
        job = self.cpu_job() | {"nodes": nodes, "tasks": nodes, "tasks_per_gpu": 0, "gres": ""}
        job |= {"mpi": "srun" if nodes > 1 else "", "constraint": self.constraint, "mem_mb_per_cpu": None}
        if self.exclusive:
            flags.append("--exclusive")
            # To Slurm, 0 is all of a node's memory. The plugin would drop the number, but passes the text.
            job |= {"mem_mb": 0, "mem_mb_per_cpu": "0", "cpus_per_task": -1}
        if gpus:
            job |= {
                "slurm_partition": self.gpu_partition,
                "gres": ":".join(filter(None, (self.gres, self.gpu_type, str(gpus)))),
            }
        return job | {"slurm_extra": " ".join([*flags, *map(shlex.quote, self.sbatch)])}
