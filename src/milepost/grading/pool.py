"""Worker processes that start when first needed and are replaced when one is killed.

They are fresh interpreters. multiprocessing would fork a process that holds a GPU, or import the
caller's main module, and torch with it, once more in each worker.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from milepost.errors import MilepostError
from milepost.recipe.rewards import Grading

ALGEBRA = "algebra"
"""What a pool is given, in place of a user's function, to serve the built-in rewards."""

WALL_SECONDS = 60.0
START_SECONDS = 600.0
MAX_WORKERS = 8


class Pool:
    """Each of its threads owns one worker."""

    def __init__(self, reward: str, workers: int | None = None, settings: Grading | None = None) -> None:
        self._reward, self._settings, self._is_async = reward, settings or Grading(), False
        self._threads = ThreadPoolExecutor(workers or min(MAX_WORKERS, max(1, (os.cpu_count() or 1) // 2)))
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit[T](self, task: Callable[[], T]) -> Future[T]:
        """Run `task` on a thread from which it may `call`."""
        return self._threads.submit(task)

    def call(self, *arguments: object) -> Any:
        """Return the worker's result. Raise TimeoutError if it took too long, and RuntimeError if it failed."""
        self.start()
        # An async function's worker keeps each call's time itself, unless the function blocks it.
        return self._receive(self._seconds * (1 + self._is_async), arguments)

    def start(self) -> bool:
        """Start this thread's worker, and say whether its function is async."""
        if threading.get_ident() not in self._workers:
            self._start()
        return self._is_async

    @property
    def _seconds(self) -> float:
        return self._settings.timeout_seconds or WALL_SECONDS

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process, _ in list(self._workers.values()):
                _kill(process)
        self._threads.shutdown()
        for owner in list(self._workers):
            self._stop(owner)

    def _start(self) -> None:
        ours, theirs = Pipe()
        command = [
            "-P",
            "-m",
            "milepost.grading.worker",
            str(os.getpid()),
            str(theirs.fileno()),
            self._reward,
            str(self._seconds),
            str(self._settings.memory_gb or 0),
        ]
        with self._lock, theirs:
            if self._closed:
                raise MilepostError("The grader was closed with responses still waiting.")
            # What a user's function prints goes to standard error, so standard output stays data.
            # Slurm's warning of the time limit reaches every process. A worker inherits this thread's mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            process = subprocess.Popen(
                [sys.executable, *command],
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
            self._workers[threading.get_ident()] = process, ours
        try:
            self._is_async = bool(self._receive(START_SECONDS))
        except (MilepostError, RuntimeError, TimeoutError) as error:
            self._stop(threading.get_ident())
            if isinstance(error, MilepostError):
                raise
            raise MilepostError(f"A grading process for {self._reward} did not start: {error}") from None

    def _receive(self, seconds: float, request: tuple[object, ...] = ()) -> Any:
        owner = threading.get_ident()
        connection = self._workers[owner][1]
        try:
            if request:
                connection.send(request)
            result = connection.recv() if (answered := connection.poll(seconds)) else None
        except (EOFError, ConnectionError):
            status = self._stop(owner)
            if self._closed:
                raise MilepostError("The grader was closed with responses still waiting.") from None
            if status == -signal.SIGPROF:
                raise TimeoutError from None
            raise RuntimeError(f"its process ended with status {status}") from None
        if not answered:
            self._stop(owner)
            raise TimeoutError(f"no answer in {seconds:g} seconds")
        if isinstance(result, Exception):
            raise result
        return result

    def _stop(self, owner: int) -> int | None:
        if owner not in self._workers:
            return None
        process, connection = self._workers.pop(owner)
        connection.close()
        _kill(process)
        return process.wait()


def end_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker and all that it started. If it has crashed, only its process group still leads to those."""
    if process.returncode is None:
        end_descendants(process.pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
