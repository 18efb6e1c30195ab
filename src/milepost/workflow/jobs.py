"""Where the workflow's jobs run: here, in new Slurm jobs, in an allocation already held, or over ssh."""

import os
import shlex
import sys
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from milepost.cluster.placement import Placement
from milepost.errors import UserError
from milepost.launch import slurm
from milepost.launch.job import read_hostfile
from milepost.launch.site import Site
from milepost.recipe import Training
from milepost.workflow.slurm_plugins import gres_flag

MILEPOST = shlex.join([sys.executable, "-P", "-m", "milepost"])
SITE = Path("profiles/slurm/site.yaml")
RESOURCES = (*Site().launched_job(nodes=2, gpus=1), "held_allocation")


class Jobs:
    def __init__(self, config: dict[str, Any], workflow: Any) -> None:
        self.workflow = workflow
        self.site_file = Path(config["site"]) if config.get("site") else SITE if SITE.exists() else None
        self.hostfile = Path(config["hostfile"]) if config.get("hostfile") else None
        self.site, self.site_fault = Site(), None
        try:
            self.site = Site.read(self.site_file)
        except UserError as error:
            if config.get("site") or self.hostfile:
                raise
            self.site_fault = error  # A run on this machine does not need the file.
        # Read now: the Slurm plugin deletes it when it starts.
        self.job = os.environ.get("SLURM_JOB_ID")

    @cached_property
    def held(self) -> slurm.Allocation | None:
        """The user's own allocation. One without GPUs, at a site that has them, is only a place for Snakemake."""
        if self.job is None or self.workflow.remote_exec:
            return None
        allocation = slurm.allocation(self.job)
        return allocation if allocation.has_gpus or not self.site.gpu_partition else None

    @property
    def submits(self) -> bool:
        """Whether the steps are Slurm jobs of their own."""
        if self.workflow.remote_exec:
            return True
        # A dry run replaces the executor, so there the profile is known by a resource that it declares.
        by_profile = self.workflow.dryrun and "held_allocation" in self.workflow.global_resources
        return self.held is None and (self.workflow.non_local_exec or by_profile)

    def threads(self, wildcards: Any) -> int:
        """Return a heavy step's cores: the site's in a Slurm job, and otherwise all of this machine's."""
        return self.site.cores if self.submits else self.workflow.resource_settings.cores or 1

    def has_gpus(self, recipe: Training) -> bool:
        cluster = self.submits or (self.held is not None and self.held.has_gpus)
        return cluster and recipe.cluster.device != "cpu"

    def site_for(self, recipe: Training) -> Site | None:
        """Return the site, if the recipe will run on its accelerators."""
        if self.site_fault and (self.submits or self.job):
            raise self.site_fault
        return (
            self.site if self.has_gpus(recipe) or (self.hostfile and recipe.cluster.device != "cpu") else None
        )

    def site_option(self, recipe: Training) -> list[str]:
        return [f"--site={self.site_file}"] if self.site_file and self.site_for(recipe) else []

    def milepost_for_cpus(self) -> str:
        """Return the command for a CPU step. `salloc` leaves its user on the login node, so it needs `srun`."""
        if self.held is None:
            return MILEPOST
        return f"srun --jobid={self.held.id} --nodes=1 --ntasks=1 --overlap --whole --mpi=none {MILEPOST}"

    def check(self, recipe: Training, placement: Placement) -> None:
        """Refuse what would otherwise fail only at submission, after the model was downloaded and converted."""
        if self.submits:
            self._check_request(self.resources(recipe, placement))
        if self.hostfile and placement.nodes > (hosts := len(read_hostfile(self.hostfile))):
            raise UserError(f"The job needs {placement.nodes} nodes, and {self.hostfile} names {hosts}.")
        if self.submits and self.site.max_nodes and placement.nodes > self.site.max_nodes:
            raise UserError(
                f"The job needs {placement.nodes} nodes, and {self.site_file} allows {self.site.max_nodes}."
            )
        if self.held and placement.nodes > self.held.nodes:
            raise UserError(
                f"The job needs {placement.nodes} nodes, and allocation {self.held.id} has {self.held.nodes}. "
                "Take a larger one, or run Snakemake outside it."
            )

    def doubts(self) -> list[str]:
        """Return warnings about the site. They are not errors, as a path may exist on compute nodes alone."""
        python = None if self.site.in_container else self.site.python
        if python and (self.submits or self.held or self.hostfile) and not Path(python).exists():
            return [
                f"{self.site_file} names the Python {python}, which is not here. `make env-gpu` builds one."
            ]
        return []

    def resources(self, recipe: Training, placement: Placement) -> dict[str, Any]:
        gpus = 0 if recipe.cluster.device == "cpu" else placement.devices
        return self.site.launched_job(placement.nodes, gpus) | {"held_allocation": int(self.held is not None)}

    def _check_request(self, resources: dict[str, Any]) -> None:
        from snakemake_executor_plugin_slurm.validation import validate_slurm_extra
        from snakemake_interface_common.exceptions import WorkflowError

        job: Any = SimpleNamespace(resources=SimpleNamespace(**resources, get=resources.get))
        try:
            validate_slurm_extra(job)
            gres_flag(job)
        except WorkflowError as error:
            raise UserError(
                f"{self.site_file}: Snakemake's Slurm plugin refuses sbatch or gpu_type. {error}"
            ) from None

    def launcher(self, recipe: Training, placement: Placement, folder: Path) -> str:
        """Return what stands for `milepost` in a step that takes devices."""
        if self.hostfile:
            where = [f"--hostfile={self.hostfile}"]
        elif self.held:
            where = [f"--job={self.held.id}"]
        elif self.submits:
            where = ["--requeue"]
        else:
            return MILEPOST
        where += [f"--site={self.site_file}"] if self.site_file else []
        where += ["--no-gpus"] if recipe.cluster.device == "cpu" else []
        return (
            f"{MILEPOST} launch {shlex.join([f'--nodes={placement.nodes}', f'--watch={folder}', *where])} --"
        )
