"""The checks that `doctor` runs on each device."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
import torch.distributed as dist

from milepost.devices.kinds import DEVICES
from milepost.doctor.limits import Limits
from milepost.errors import UserError
from milepost.grading import sandbox
from milepost.network.stores import serve_store
from milepost.store import is_locked

PACKAGES = ("milepost", "torch", "transformers", "megatron-core", "megatron-bridge", "ray", "sglang")
_TRIAL_SECONDS = 600
_TIMEOUT = timedelta(minutes=3)


class Probe:
    def __init__(self, device: str, index: int, address: str) -> None:
        self.device, self.address = DEVICES[device].attach(index, address), address
        self.store: dist.TCPStore | None = None

    def packages(self) -> dict[str, str | None]:
        found: dict[str, str | None] = dict.fromkeys(PACKAGES)
        for name in PACKAGES:
            with suppress(PackageNotFoundError):
                found[name] = version(name)
        return found

    def sandbox(self) -> str | None:
        """Return why a model's code cannot run here, if it cannot."""
        try:
            sandbox.require()
        except UserError as error:
            return str(error)
        return None

    def limits(self) -> Limits:
        return Limits.read()

    def attempt(self, trial: str, *arguments: str) -> str | None:
        """Run one of `trials` with the variables that a rank or an engine gets. Return its output if it fails."""
        command = [sys.executable, "-P", "-m", "milepost.doctor.trials", trial, *arguments]
        try:
            done = subprocess.run(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_TRIAL_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"It did not end in {_TRIAL_SECONDS} s."
        if done.returncode < 0:
            return f"{done.stdout}It was ended by {signal.Signals(-done.returncode).name}."
        return (
            (done.stdout.strip() or f"It ended with status {done.returncode}.") if done.returncode else None
        )

    def computes(self) -> bool:
        """Say whether a bf16 product and an attention on the device agree with fp64 on the host."""
        inputs = torch.randn(1, 2, 256, 128, generator=torch.Generator().manual_seed(0)).bfloat16()

        def work(x: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True) @ x.mT / 128

        return torch.allclose(work(inputs.to(self.device)).cpu().double(), work(inputs.double()), atol=0.03)

    def echo(self, folder: Path, name: str) -> bool:
        """Copy the driver's file to one of our own, if we also see the driver's lock."""
        try:
            if not is_locked(folder):
                return False
            (folder / name).write_text((folder / "driver").read_text())
        except OSError:
            return False
        return True

    def open_store(self) -> tuple[str, int]:
        self.store = serve_store(self.address, _TIMEOUT)
        return self.address, self.store.port

    def all_reduce(self, store: tuple[str, int], rank: int, ranks: int) -> float:
        """Return the bus bandwidth in bytes a second, as nccl-tests reckons it. NaN if the sum is wrong."""
        backend, size = DEVICES[self.device.type].backend, 1 << (22 if self.device.type == "cpu" else 26)
        own = self.store or dist.TCPStore(*store, timeout=_TIMEOUT)
        dist.init_process_group(backend, store=own, rank=rank, world_size=ranks, timeout=_TIMEOUT)
        seconds, right = [], True
        for _ in range(4):
            values = torch.ones(size, device=self.device)
            dist.barrier()
            began = time.perf_counter()
            dist.all_reduce(values)
            right &= bool(values[-1] == ranks)
            seconds.append(time.perf_counter() - began)
        dist.destroy_process_group()
        return 4 * size * 2 * (ranks - 1) / ranks / min(seconds) if right else float("nan")
