"""Keeps each module of a release importable at the path that it had then."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "chain.cleaning": "maintenance.cleaning",
    "chain.controller": "workflow.locking",
    "chain.differences": "maintenance.differences",
    "chain.failures": "maintenance.failures",
    "chain.graph": "workflow.graph",
    "chain.inspection": "maintenance.status",
    "chain.jobs": "workflow.jobs",
    "chain.opening": "workflow.opening",
    "chain.project": "workflow.project",
    "chain.rehearsal": "rehearsal.shrinking",
    "cluster.activity": "launch.activity",
    "cluster.devices": "devices.kinds",
    "cluster.doctor": "doctor.checks",
    "cluster.launch": "launch.job",
    "cluster.meeting": "launch.rendezvous",
    "cluster.memory": "devices.offload",
    "cluster.network": "network.addresses",
    "cluster.node": "launch.node",
    "cluster.probe": "doctor.probe",
    "cluster.products": "devices.products",
    "cluster.ray_daemon": "launch.ray_daemon",
    "cluster.rendezvous": "network.stores",
    "cluster.site": "launch.site",
    "cluster.slurm": "launch.slurm",
    "cluster.tuning": "devices.tuning",
    "models.hyena": "families.hyena",
    "models.nemotron": "families.nemotron",
    "report.bundle": "sharing.bundle",
    "trainer.hyena": "families.hyena",
    "trainer.journal": "loop.journal",
    "trainer.nemotron": "families.nemotron",
    "trainer.provenance": "loop.provenance",
    "trainer.saves": "loop.saves",
    "trainer.tracking": "loop.tracking",
}


class OldPaths:
    """An import hook. An old path gives the very module that the new one does, so a patch of one holds for both."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package != "milepost" or (new := MOVED.get(".".join(parts[:2]))) is None:
            return None
        return ModuleSpec(name, self, loader_state=".".join([package, new, *parts[2:]]))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)
