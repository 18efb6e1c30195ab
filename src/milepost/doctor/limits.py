"""What a node's kernel and drivers allow, as `doctor` reads it."""

import ctypes
import os
import re
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil


@dataclass(frozen=True)
class Limits:
    memory: int
    """The bytes of host memory that this job may use."""
    shared_memory: int
    """The bytes that are free in /dev/shm."""
    first_ephemeral_port: int
    open_files: int
    without_ibgda: str | None
    """Why a GPU cannot drive the network by itself, as DeepEP between nodes needs."""

    @classmethod
    def read(cls, root: Path = Path("/")) -> Self:
        node, core, cores = (
            int(os.environ.get(f"SLURM_{name}", "0"))
            for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
        )
        granted = (node or core * cores) << 20  # To Slurm, 0 is all.
        return cls(
            memory=min(filter(None, (psutil.virtual_memory().total, granted))),
            shared_memory=shutil.disk_usage(root / "dev/shm").free,
            first_ephemeral_port=int((root / "proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0]),
            open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            without_ibgda=_without_ibgda(root),
        )


def _without_ibgda(root: Path) -> str | None:
    if not any(root.glob("sys/class/infiniband/*")):
        return "it has no InfiniBand or RoCE device"
    settings = "".join(file.read_text() for file in root.glob("proc/driver/nvidia/params"))
    by_driver = "EnableStreamMemOPs: 1" in settings and re.search(r"PeerMappingOverride=(0x)?1", settings)
    if not (by_driver or (root / "dev/gdrdrv").exists()):
        return "it has neither GDRCopy's module, nor a driver with EnableStreamMemOPs=1 and PeerMappingOverride=1"
    for library in ("libibverbs.so.1", "libmlx5.so.1"):
        try:
            ctypes.CDLL(library)
        except OSError:
            return f"it lacks {library}"
    return None
