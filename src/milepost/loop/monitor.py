"""What is checked and measured in every run, whatever it learns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from milepost.errors import GuardError
from milepost.models import Architecture, is_known, read_config
from milepost.recipe import Training
from milepost.store import MANIFEST, Manifest, RunFolder
from milepost.trainer.group import TrainerGroup

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CHECKPOINT = (".metadata", "metadata.json", "metrics.jsonl", "hf/config.json")


class Monitor:
    """Checks the trainer as it starts and ends, and measures its steps."""

    def __init__(self, trainer: TrainerGroup, recipe: Training, run: RunFolder, hf: Path) -> None:
        self.trainer, self.recipe, self.run = trainer, recipe, run
        self.model = Architecture.read(hf) if is_known(read_config(hf)) else None
        self.traces: list[Path] = []
        self.profiling = False
        self._check_ranks("start")

    @contextmanager
    def training(self, step: int, metrics: dict[str, Any]) -> Iterator[None]:
        """Time and profile the passes that run inside it, and add `tflops` to the metrics."""
        profile = self.recipe.profile
        profiled = range(profile.first_step, profile.first_step + profile.steps) if profile else range(0)
        if profile and step in profiled and not self.profiling:
            files = self.trainer.call("start_profile", profile, self.run.traces)
            self.traces, self.profiling = [file for part in files for file in part], True
        self.trainer.work.clear()
        began = time.monotonic()
        yield
        if self.model:
            flops = sum(
                self.model.flops_per_token(length) * tokens for length, tokens in self.trainer.work.items()
            )
            metrics["tflops"] = flops / (time.monotonic() - began) / len(self.trainer.ranks) / 1e12
        if step + 1 not in profiled:
            self._stop_profile()

    def check_end(self, step: int) -> None:
        self._stop_profile()
        self._check_ranks("end")
        faults = [f"the trace {file} was not written" for file in self.traces if not _has_content(file)]
        if [row["step"] for row in self.run.read_metrics()] != list(range(1, step + 1)):
            faults.append(f"{self.run.metrics} does not have one line for each step up to {step}")
        if (saved := self.run.saved_steps())[-1:] != [step]:
            faults.append(f"the checkpoints are of steps {saved}, and the run ended on step {step}")
        else:
            folder = self.run.checkpoint(step)
            names = [*_CHECKPOINT, *Manifest.read(folder / MANIFEST).outputs]
            faults += [f"{folder} lacks {name}" for name in names if not (folder / name).is_file()]
        _stop_for(faults, "end")

    def _stop_profile(self) -> None:
        if self.profiling:
            self.trainer.call("stop_profile")
            self.profiling = False

    def _check_ranks(self, when: str) -> None:
        train, parallel, megatron = self.recipe.train, self.recipe.parallel, self.recipe.megatron
        dtype = _DTYPES[train.precision]
        asked = {
            "parameters": dtype,
            "gradients": "float32" if megatron.get("grad_reduce_in_fp32", True) else dtype,
            "trained": "adapter" if self.recipe.lora else "weights",
            "decayed norms and biases": [],
            **{f"parallel.{key}": getattr(parallel, key) for key in ("tp", "pp", "vp", "cp", "ep", "etp")},
            "parallel.sequence": parallel.sequence and parallel.tp > 1,
        }
        faults = [
            f"on rank {rank}, {name}: {found[name]}, where the recipe asks for {wanted}"
            for rank, found in enumerate(self.trainer.call("describe"))
            for name, wanted in asked.items()
            if found[name] != wanted
        ]
        _stop_for(faults, when)


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def _stop_for(faults: list[str], when: str) -> None:
    if faults:
        raise GuardError(f"At the {when} of training: {'; '.join(faults[:4])}.")
