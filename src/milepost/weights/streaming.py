"""Writing large files in bounded memory, with reading, work and writing going on at once.

Each file has a thread that reads its input and a thread that writes it, both in order, as a hash needs.
The work between them goes to a pool that all files share. Hashing, torch and file calls release the GIL.
"""

import hashlib
import os
import time
from collections import deque
from collections.abc import Buffer, Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from threading import Event
from typing import Any

import torch

from milepost.console import console, duration, say
from milepost.errors import MilepostError, UserError
from milepost.store import hash_json
from milepost.weights.cache import release
from milepost.weights.output import Output, amount, check_space

Work = Callable[[], Sequence[Buffer]]
Note = dict[str, Any]
LOG_SECONDS = 15
FLUSH_BYTES = 32 << 20


class Stream:
    """A file being written. Its pieces reach it in the order in which they were added."""

    def __init__(self, path: Path, workers: ThreadPoolExecutor, depth: int, stop: Event) -> None:
        self.written = self._flushed = 0
        self.digest = hashlib.sha256()
        self._workers, self._depth, self._stop = workers, depth, stop
        self._pending: deque[Future[None]] = deque()
        self._writer = ThreadPoolExecutor(1)
        self._file = path.open("wb")

    def add(self, work: Work) -> None:
        """Append the bytes that `work` returns. Waits while too many slices are in memory."""
        if self._stop.is_set():
            raise CancelledError
        self._pending.append(self._writer.submit(self._write, self._workers.submit(work)))
        while len(self._pending) > self._depth:
            self._pending.popleft().result()

    def add_bytes(self, content: Buffer) -> None:
        """Append `content`. It is read only after all earlier work is done, so that work may still fill it."""
        self.add(lambda: [content])

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def sync(self) -> None:
        self.drain()
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        self._file.close()

    def _write(self, work: Future[Sequence[Buffer]]) -> None:
        for content in work.result():
            self.digest.update(content)
            self.written += self._file.write(content)
        if self.written - self._flushed >= FLUSH_BYTES:
            release(self._file, 0, self.written)
            self._flushed = self.written


@dataclass(frozen=True)
class Job:
    """One large file of a step."""

    name: str
    size: int
    reads: Iterable[Path]
    """The file is made again when one of these changes."""
    write: Callable[[Stream], Note]
    """Adds the file's content, and returns what should be remembered of it."""


def write_files(
    output: Output, step: str, jobs: list[Job], small: Iterable[str], settings: object
) -> dict[str, Note]:
    """Do the jobs that are not done, and return the note of each, with its file's `sha256`.

    `small` are the folder's other files, which make it look whole and so are removed while it is not.
    """
    keys = _keys(jobs, settings)
    if todo := [job for job in jobs if output.note(job.name).get("key") != keys[job.name]]:
        check_space(output.folder, sum(job.size - output.occupied(job.name) for job in todo))
        output.remove([*small, *(job.name for job in todo)])
        if len(todo) < len(jobs):
            say(f"{step}: {len(jobs) - len(todo)} of {len(jobs)} shards are done already")
        _Writers(output, step, todo, keys).run()
    else:
        say(f"{step}: {output.folder} is up to date")
    notes = {job.name: output.note(job.name) for job in jobs}
    if _keys(jobs, settings) != keys or not all(notes.values()):
        raise UserError(f"The files of {step} were changed while it ran. Run the same command again.")
    return notes


def _keys(jobs: list[Job], settings: object) -> dict[str, str]:
    """Return what each file's bytes follow from. Writing to an input always moves its ctime."""

    @cache
    def stamp(path: Path) -> tuple[int, ...]:
        stat = path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    shared = [version("milepost"), settings]
    return {
        job.name: hash_json([shared, job.size, [stamp(path) for path in sorted(job.reads)]]) for job in jobs
    }


@dataclass
class _Writers:
    output: Output
    step: str
    jobs: list[Job]
    keys: dict[str, str]
    streams: list[Stream] = field(default_factory=list)
    stop: Event = field(default_factory=Event)
    started: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        cores = torch.get_num_threads()  # It follows the CPU affinity, and OMP_NUM_THREADS.
        files = min(len(self.jobs), max(2, cores // 2))
        depth = 2 * (cores + 2) // files - 1  # As many slices are in memory for one file as for several.
        try:
            with (
                ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as workers,
                ThreadPoolExecutor(files, initializer=torch.set_num_threads, initargs=(1,)) as readers,
            ):
                try:
                    self._watch([readers.submit(self._write, job, workers, depth) for job in self.jobs])
                finally:
                    self.stop.set()
                    readers.shutdown(cancel_futures=True)
        finally:
            torch.set_num_threads(cores)

    def _write(self, job: Job, workers: ThreadPoolExecutor, depth: int) -> None:
        partial = self.output.partial(job.name)
        try:
            with closing(Stream(partial, workers, depth, self.stop)) as stream:
                self.streams.append(stream)
                note = job.write(stream)
                stream.sync()
            if stream.written != job.size:
                raise MilepostError(
                    f"{job.name} has {stream.written:,} bytes, but {job.size:,} were planned."
                )
            self.output.commit(
                job.name, note | {"key": self.keys[job.name], "sha256": stream.digest.hexdigest()}
            )
        except OSError as error:
            error.filename = error.filename or str(self.output.folder / job.name)
            raise
        finally:
            partial.unlink(missing_ok=True)

    def _watch(self, futures: list[Future[None]]) -> None:
        """Show progress until all files are written, or raise the first fault."""
        total = sum(job.size for job in self.jobs)
        with console.status(self.step) if console.is_terminal else nullcontext() as status:
            while True:
                done, running = wait(futures, 0.2 if status else LOG_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                written, seconds = sum(s.written for s in self.streams), time.monotonic() - self.started
                rate = f"{amount(written / seconds)}/s"
                if not running:
                    break
                left = duration((total - written) * seconds / written) if written else "?"
                (status.update if status else say)(
                    f"{self.step}: {amount(written)} of {amount(total)} written, {rate}, {left} left"
                )
        say(f"{self.step}: wrote {amount(total)} to {self.output.folder} in {duration(seconds)}, {rate}")


_Run = _Writers  # Its released name.
