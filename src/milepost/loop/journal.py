"""Each step's metrics, to `metrics.jsonl`, the console, W&B and TensorBoard."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import Any, Self

from milepost.cluster.workers import Nodes
from milepost.console import duration, say
from milepost.errors import GuardError, UserError, explained
from milepost.loop.provenance import record_attempt
from milepost.loop.tracking import start_tensorboard, start_wandb
from milepost.recipe import Training
from milepost.store import RunFolder, write_atomically, write_json

_SHOWN = {"reward": ".3f", "teacher_kl": ".3g", "loss": ".4f", "grad_norm": ".3g"}
_SHOWN |= {"logprob_gap": ".1e", "length": ".0f", "staleness": ".2f", "turns": ".2f", "tool_calls": ".2f"}
_SHOWN |= {"validation_loss": ".4f", "test_loss": ".4f", "tflops": ".3g"}
_RECENT = 20


class Journal:
    def __init__(self, run: RunFolder, recipe: Training) -> None:
        self.run, self.steps, self.logging = run, recipe.train.last_step, recipe.logging
        self.devices = recipe.cluster.devices
        self.tensorboard: Any = None
        self.history: list[dict[str, Any]] = []
        self.wandb = start_wandb(run, recipe)
        self._announce(0, "start")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception):
            with suppress(OSError):
                write_json(
                    self.run.progress,
                    self.progress | {"failure": str(explained(error) or error).strip()[-2000:]},
                )
        if self.tensorboard is not None:
            self.tensorboard.close()
        if self.wandb is not None:
            self.wandb.finish(exit_code=int(kind is not None))

    def begin(self, step: int, history: list[dict[str, Any]], nodes: Nodes) -> None:
        """Start from the checkpoint's `history`. Later lines are dropped, as those steps are taken again."""
        self.history = history
        with suppress(
            UserError
        ):  # A step's line grows after its checkpoint, by the evaluation that follows it.
            later = self.run.read_metrics()[step - 1 : step]
            if history and later and _untimed(history[-1]).items() <= later[0].items():
                history[-1] = later[0]
        write_atomically(self.run.metrics, "".join(map(_line, self.history)))
        self.run.forget_trained(after=step)
        record_attempt(self.run, step, nodes, self.devices)
        if self.logging.tensorboard:
            self.tensorboard = start_tensorboard(self.run, step)

    @contextmanager
    def step(self, step: int) -> Iterator[dict[str, Any]]:
        """Fill the row that this yields. It is written when the step ends, or when a guard ends it."""
        self.history.append(row := {"step": step, "seconds": 0.0})
        self.began, self.offset = time.monotonic(), self.run.metrics.stat().st_size
        try:
            yield row
        except GuardError:
            self._finish(row)
            raise
        self._finish(row)

    @contextmanager
    def reopen(self) -> Iterator[dict[str, Any]]:
        """Add to the row of the step that the run resumes after."""
        row = self.history[-1]
        self.began = time.monotonic() - row["seconds"]
        self.offset = sum(len(_line(earlier)) for earlier in self.history[:-1])
        yield row
        self._finish(row)

    def write(self) -> None:
        """Write the step's line as it stands, in place of an earlier one. A checkpoint takes its metrics from there."""
        (row := self.history[-1])["seconds"] = round(time.monotonic() - self.began, 3)
        with self.run.metrics.open("a") as file:
            file.truncate(self.offset)
            file.write(_line(row))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        row, began = self.history[-1], time.monotonic()
        self._announce(row["step"], name)
        yield
        row[f"seconds/{name}"] = round(time.monotonic() - began, 3)

    def _announce(self, step: int, phase: str) -> None:
        self.progress = {"step": step, "phase": phase}
        write_json(self.run.progress, self.progress)

    def _finish(self, row: dict[str, Any]) -> None:
        self.write()
        if self.wandb is not None:
            self.wandb.log(row)
        values = {name: value for name, value in row.items() if name != "step" and value is not None}
        for name, value in values.items() if self.tensorboard is not None else ():
            self.tensorboard.add_scalar(name, value, row["step"])
        measured = any(name == "validation_loss" or name.startswith("eval/") for name in row)
        if measured or row["step"] % self.logging.every == 0 or row["step"] in (1, self.steps):
            self._show(row)

    def _show(self, row: dict[str, Any]) -> None:
        shown = [f"{name} {row[name]:{style}}" for name, style in _SHOWN.items() if row.get(name) is not None]
        shown += [
            f"{name} {value:.3f}"
            for name, value in row.items()
            if name.startswith("eval/") and value is not None
        ]
        left = (self.steps - row["step"]) * fmean(past["seconds"] for past in self.history[-_RECENT:])
        progress = f"step {row['step']:>{len(str(self.steps))}}/{self.steps}"
        say("  ".join([progress, *shown, duration(row["seconds"]), f"({duration(left)} left)"]))


def _untimed(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "seconds"}


def _line(row: dict[str, Any]) -> str:
    """Return a row as a line of JSON, with null for what is not finite."""
    finite = {name: value if value is None or math.isfinite(value) else None for name, value in row.items()}
    return json.dumps(finite) + "\n"
