"""Joining the Ray cluster that `RAY_ADDRESS` names, or starting a private one on this machine."""

import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from milepost.cluster import ray_settings
from milepost.cluster.host import usable_cores
from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.devices.kinds import CUDA, accelerator, choose_device
from milepost.errors import MilepostError, UserError

ADDRESS = "MILEPOST_NODE_ADDRESS"
NODES = "MILEPOST_NODES"
"""The launcher tells its command its own address, and how many nodes will come within how many minutes."""
SMALL_SHARED_MEMORY = 2 << 30


@contextmanager
def open_nodes(placement: Placement, device: str, logs: Path) -> Iterator[Nodes]:
    os.environ.update(ray_settings.QUIET)
    with ExitStack() as stack:
        if address := os.environ.get("RAY_ADDRESS"):
            stack.enter_context(_joined(address))
        else:
            stack.enter_context(_private(placement, device))
        from milepost.cluster.actors import RayNodes

        yield stack.enter_context(closing(RayNodes(placement, device, logs)))


def object_store_bytes() -> int:
    """Return the size of Ray's store, which holds a batch and a few buckets. It takes memory only as it fills."""
    wanted, shared = min(psutil.virtual_memory().total // 16, 16 << 30), shutil.disk_usage("/dev/shm").free
    # Where /dev/shm is too small, Ray keeps a store below 10 GB on the disk, and refuses a larger one.
    return min(wanted, shared // 2 if shared >= SMALL_SHARED_MEMORY else 8 << 30)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    try:
        own = os.environ.get(ADDRESS) or socket.gethostbyname(socket.gethostname())
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, _node_ip_address=own)
    except ConnectionError:
        raise UserError(f"No Ray cluster answers at RAY_ADDRESS={address}.") from None
    try:
        expected, minutes = map(float, os.environ.get(NODES, "1,0").split(","))
        deadline = time.monotonic() + 60 * minutes
        while (joined := sum(node["Alive"] for node in ray.nodes())) < expected:
            if time.monotonic() > deadline:
                raise MilepostError(f"Only {joined} of {expected:g} nodes joined Ray in {minutes:g} minutes.")
            time.sleep(0.25)
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(placement: Placement, device: str) -> Iterator[None]:
    kind = accelerator(device)
    count = kind.count()
    if choose_device(device, count, placement.nodes * placement.devices) == "cpu":
        count = 0
    os.environ.update(ray_settings.with_token(os.environ.get("RAY_AUTH_TOKEN") or ray_settings.new_token()))
    import ray

    # Not under TMPDIR, which on clusters is often too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="milepost", dir="/tmp", ignore_cleanup_errors=True) as home:
        before = set(psutil.Process().children())
        daemons: set[psutil.Process] = set()
        try:
            with patch.dict(os.environ, ray_settings.private_home(Path(home))):
                ray.init(
                    "local",
                    num_cpus=len(usable_cores()),
                    num_gpus=count if kind is CUDA else 0,
                    resources={} if kind is CUDA else {kind.resource: count},
                    object_store_memory=object_store_bytes(),
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    _temp_dir=home,
                )
            daemons = set(psutil.Process().children()) - before
            yield
        finally:
            started = descendants(daemons)
            ray.shutdown()
            end(started)


def descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    family = set(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
    return family


def end(processes: set[psutil.Process]) -> None:
    """Kill these processes. psutil first checks that an id still belongs to the same one."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
