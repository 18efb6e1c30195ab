"""One local engine: a model on one device."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from milepost.devices.offload import Offloaded
from milepost.devices.tuning import give_back_memory, tune_cpu
from milepost.rollout.buckets import Bucket, Entry
from milepost.rollout.engine import Completion, Request, Sampling
from milepost.rollout.local.decoding import Batch
from milepost.rollout.local.loading import Loader, load_model


class LocalEngine:
    def __init__(self, folder: Path, precision: str, device: str, threads: int) -> None:
        tune_cpu(threads)
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self.model = load_model(folder, dtype, torch.device(device))
        self.batch = Batch(self.model)
        give_back_memory()
        self.loader: Loader | None = None
        self.offloaded: Offloaded | None = None

    def ready(self) -> None: ...

    def advance(
        self, joining: list[tuple[int, Request, Sampling]], leaving: Sequence[int] = ()
    ) -> list[tuple[int, Completion]]:
        """Decode for one round. Episodes go by their numbers, and those `leaving` will not ask again."""
        for number in leaving:
            self.batch.resting.pop(number, None)
        finished = self.batch.advance(joining)
        if not self.batch.active:
            give_back_memory()  # glibc cannot fit the next cache into the holes of this one, so the heap would grow.
        return finished

    def decode(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Complete these requests as one batch."""
        finished = dict(
            self.advance([(number, request, sampling) for number, request in enumerate(requests)])
        )
        while self.batch.active:
            finished.update(self.advance([]))
        return [finished[number] for number in range(len(requests))]

    def sleep(self) -> None:
        self.batch.resting.clear()
        if self.model.device.type != "cpu":
            self.offloaded = Offloaded(self.model.parameters(), keep_values=False)

    def load(self, entries: list[Entry], data: np.ndarray) -> None:
        if self.offloaded is not None:
            self.offloaded.restore()
        self.loader = self.loader or Loader(self.model)
        with warnings.catch_warnings(action="ignore"):  # Ray's shared memory is read-only, and is only read.
            bucket = Bucket(entries, torch.from_numpy(data))
        for name, tensor in bucket.unpack().items():
            self.loader.put(name, tensor)

    def finish_loading(self) -> None:
        loader, self.loader = self.loader or Loader(self.model), None
        loader.finish()
        self.batch.refresh()
