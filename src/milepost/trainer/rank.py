"""A process that becomes one rank of the trainer, or of a frozen model."""

import importlib
import logging
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import Any

import torch.distributed as dist

from milepost.deferral import deferring
from milepost.devices.kinds import DEVICES
from milepost.devices.tuning import tune_cpu
from milepost.network.stores import serve_store
from milepost.recipe import Training
from milepost.trainer import cpu

_NOISY = (
    "megatron.core.dist_checkpointing",
    "megatron.core.models.gpt.gpt_model",
    "megatron.bridge.utils.fusions",
    "transformers.configuration_utils",
)
"""Loggers that warn of deprecations and absent kernels at every start."""


class Rank:
    """After `join` it answers for its `Trainer`."""

    def __init__(self, device: str, index: int, address: str, threads: int, timeout: timedelta) -> None:
        self.address, self.timeout = address, timeout
        self.device = DEVICES[device].attach(index, address, trainer=True)
        tune_cpu(threads)
        if device == "cpu" and threads == 1:
            # With more ranks than cores, gloo's polling thread would preempt the one that it waits for.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self.core = import_trainer(device)
        self.store: dist.TCPStore | None = None
        self.trainer: Any = None

    def open_store(self) -> tuple[str, int]:
        self.store = serve_store(self.address, self.timeout)
        return self.address, self.store.port

    def join(
        self,
        store: tuple[str, int],
        rank: int,
        ranks: int,
        recipe: Training,
        hf: Path,
        converted: Path | None,
    ) -> None:
        if dist.is_initialized() and dist.get_world_size() == ranks == 1:
            # Without Ray, the trainer joins a frozen model's process. Megatron makes its groups only when it has
            # none, and those of one rank are all alike.
            importlib.import_module("megatron.core.parallel_state").destroy_model_parallel()
        else:
            dist.init_process_group(
                DEVICES[self.device.type].backend,
                store=self.store or dist.TCPStore(*store, timeout=self.timeout),
                rank=rank,
                world_size=ranks,
                timeout=self.timeout,
            )
        self.trainer = self._build(recipe, hf, converted)

    def leave(self) -> None:
        self.trainer.close()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _build(self, recipe: Training, hf: Path, converted: Path | None) -> Any:
        return self.core.Trainer(recipe, hf, converted, self.device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.trainer, name)


class FrozenRank(Rank):
    """After `join` it answers for its `Frozen`."""

    def _build(self, recipe: Training, hf: Path, converted: Path | None) -> Any:
        from milepost.trainer.frozen import Frozen  # Megatron may be imported only after `import_trainer`.

        return Frozen(recipe, hf, converted, self.device)


def import_trainer(device: str) -> ModuleType:
    """Import Megatron as a rank on this kind of device needs it, and return `milepost.trainer.core`."""
    # Megatron cannot use the locked DeepEP, and survives only an ImportError from trying it.
    sys.modules["deep_ep"] = None  # type: ignore[assignment]
    # Megatron and Bridge print pages about each optional package that is absent.
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        if device == "cpu":
            with deferring("wandb"):  # Megatron's timers can write to W&B, and only the driver does.
                cpu.install()
        core = importlib.import_module("milepost.trainer.core")
    logging.disable(logging.INFO)
    for name in _NOISY:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(megatron|torch\.distributed)\.")
    return core
