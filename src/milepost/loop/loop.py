"""The loop that runs every kind of training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.cluster.workers import Nodes
from milepost.loop.journal import Journal
from milepost.loop.monitor import Monitor
from milepost.loop.saves import Saves
from milepost.recipe import Training
from milepost.store import RunFolder

type Metrics = dict[str, Any]


@dataclass(frozen=True)
class Start:
    """The folders that a run starts from."""

    hf: Path
    engine: Path
    """What the engines load: `hf`, or its FP8 copy."""
    converted: Path | None
    """None to load `hf` through Bridge."""
    optimizer: Path | None = None
    """The checkpoint whose Adam state the run begins with."""
    teacher: Path | None = None
    teacher_converted: Path | None = None
    tokenized: Path | None = None
    """The corpus of pretraining, or None for mock data."""


class Job[Batch](ABC):
    """One kind of training. Making it starts its workers, and loads the checkpoint that it resumes from."""

    step: int
    """The step of that checkpoint, or 0."""
    history: list[Metrics]
    saves: Saves
    monitor: Monitor

    def begin(self, journal: Journal) -> None:  # noqa: B027
        """Make up for whatever was cut short after that checkpoint."""

    @abstractmethod
    def batch(self, step: int, journal: Journal) -> Batch: ...

    @abstractmethod
    def learn(self, batch: Batch, /) -> Metrics: ...

    @abstractmethod
    def check(self, step: int, journal: Journal) -> None:
        """Raise if this step's weights must not be saved."""

    def state(self) -> tuple[Metrics, dict[str, bytes]]:
        """Return the values and files that a checkpoint must hold besides the trainer's."""
        return {}, {}

    def save(self, step: int, *, even_if_not_due: bool) -> None:
        if even_if_not_due or self.saves.is_due(step):
            self.saves.begin(step, *self.state())
        else:
            self.saves.snapshot(step)

    def after(self, step: int, journal: Journal, *, stopping: bool) -> None:  # noqa: B027
        """Do what follows a step's checkpoint."""

    def end(self, journal: Journal) -> None:  # noqa: B027
        """Say what the whole run has shown."""


def run_job(
    kind: Callable[[Any, RunFolder, Start, Nodes, ExitStack], Job[Any]],
    recipe: Training,
    folder: RunFolder,
    start: Start,
    nodes: Nodes,
    must_stop: Callable[[], bool],
) -> int:
    """Train until the last step, or until `must_stop`. Return the step reached, which is saved."""
    with ExitStack() as stack:
        journal = stack.enter_context(Journal(folder, recipe))
        job = kind(recipe, folder, start, nodes, stack)
        journal.begin(job.step, job.history, nodes)
        stack.push(job.saves.keep_written)
        job.begin(journal)
        step, last = job.step, recipe.train.last_step
        stopping = step >= last
        while not stopping:
            step += 1
            with journal.step(step) as metrics:
                batch = job.batch(step, journal)
                with journal.phase("train"), job.monitor.training(step, metrics):
                    metrics |= job.learn(batch)
                job.check(step, journal)
                stopping = must_stop() or step == last
                journal.write()
                with journal.phase("save"):
                    job.save(step, even_if_not_due=stopping)
                job.after(step, journal, stopping=stopping)
            job.saves.commit(wait=stopping)
        job.monitor.check_end(step)
        job.end(journal)
        return step
