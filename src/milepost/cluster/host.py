"""Starts and stops programs on one node. It ends only what it started, by process id."""

import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from milepost.devices.kinds import DEVICES
from milepost.network import addresses


class Host:
    def __init__(self) -> None:
        self.programs: dict[int, subprocess.Popen[bytes]] = {}

    def describe(self) -> tuple[tuple[int, ...], str | None]:
        """Return the cores and the GPUs that this node gives the job."""
        return usable_cores(), os.environ.get("CUDA_VISIBLE_DEVICES")

    def see(self, environment: dict[str, str]) -> None:
        """Set variables, which programs inherit."""
        os.environ.update(environment)

    def only(self, device: str, indices: list[int]) -> dict[str, str]:
        """Return the environment that leaves a program these of the node's devices."""
        return DEVICES[device].only(indices)

    def hardware(self) -> dict[str, Any]:
        gpus = []
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            gpus = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
        cpu = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return {
            "name": platform.node(),
            "cpu": cpu[1] if cpu else platform.machine(),
            "cores": len(usable_cores()),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "gpus": gpus,
        }

    def interface_of(self, address: str) -> str:
        return addresses.interface_of(address)

    def free_ports(self, address: str, count: int) -> int:
        return addresses.free_ports(address, count)

    def start(
        self,
        command: list[str],
        environment: dict[str, str],
        address: str,
        log: Path,
        device: str = "cuda",
        python: str = sys.executable,
    ) -> int:
        """Start a program, with the tools and libraries of the environment of `python`.

        It leads its own process group. Its standard input closes when this process dies.
        """
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            program = subprocess.Popen(
                command,
                env=DEVICES[device].variables(address, python) | environment,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.programs[program.pid] = program
        return program.pid

    def running(self, pid: int) -> bool:
        # Not `poll`: until the program is reaped, its id cannot pass to someone else's process.
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def stop(self, pid: int) -> None:
        program = self.programs.pop(pid)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        program.communicate()

    def dump_stacks(self, pids: list[int]) -> list[str]:
        return dump_stacks(pids)

    def close(self) -> None:
        for pid in list(self.programs):
            self.stop(pid)


def dump_stacks(pids: list[int]) -> list[str]:
    """Have our processes write every thread's stack to their logs. Return what else is worth saying."""
    notes = []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_STOPPED:
                notes.append(f"Process {pid} on {platform.node()} was stopped by a signal.")
            process.send_signal(signal.SIGUSR2)
            process.resume()
    time.sleep(1)
    return notes


def usable_cores() -> tuple[int, ...]:
    """Return the cores of the allocation, which may be fewer than the machine's."""
    return tuple(psutil.Process().cpu_affinity())


def die_with_parent() -> None:
    """Have a program that a `Host` started end its whole group when the host is gone."""

    def watch() -> None:
        os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
