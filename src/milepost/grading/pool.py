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
from multiprocessing.connection import Connection, Pipe
from typing import Any

from milepost.errors import MilepostError

ALGEBRA = "algebra"
"""What a pool is given, in place of a user's function, to serve the built-in rewards."""

WALL_SECONDS = 60.0
START_SECONDS = 600.0
MAX_WORKERS = 8


class Pool:
    """Each of its threads owns one worker."""

    def __init__(self, reward: str) -> None:
        self._reward = reward
        self._threads = ThreadPoolExecutor(min(MAX_WORKERS, max(1, (os.cpu_count() or 1) // 2)))
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def submit[T](self, task: Callable[[], T]) -> Future[T]:
        """Run `task` on a thread from which it may `call`."""
        return self._threads.submit(task)

    def call(self, *arguments: object) -> Any:
        """The worker's result. Raises TimeoutError if it took too long, and RuntimeError if it failed."""
        self.start()
        return self._receive(WALL_SECONDS, arguments)

    def start(self) -> None:
        if threading.get_ident() not in self._workers:
            self._start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._threads.shutdown(wait=False, cancel_futures=True)
            for process, _ in list(self._workers.values()):
                process.kill()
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
        ]
        with self._lock, theirs:
            if self._closed:
                raise MilepostError("The grader was closed with responses still waiting.")
            # What a user's function prints goes to standard error, so standard output stays data.
            # Slurm's warning of the time limit reaches every process. A worker inherits this thread's mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            process = subprocess.Popen(
                [sys.executable, *command], stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()]
            )
            self._workers[threading.get_ident()] = process, ours
        try:
            self._receive(START_SECONDS)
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
            raise TimeoutError(f"no answer in {seconds:.0f} seconds")
        if isinstance(result, Exception):
            raise result
        return result

    def _stop(self, owner: int) -> int | None:
        if owner not in self._workers:
            return None
        process, connection = self._workers.pop(owner)
        connection.close()
        process.kill()
        return process.wait()
