"""A process that grades what might hang or crash: algebra, or a user's function."""

import asyncio
import ctypes
import inspect
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from milepost.errors import UserError
from milepost.grading.pool import ALGEBRA, end_descendants
from milepost.grading.signatures import Signature
from milepost.grading.verdicts import Attempt, Grade
from milepost.recipe import load_function

CPU_SECONDS = 5.0
"""For one comparison. Processor time is counted, so a busy machine changes no verdict."""
MEMORY_BYTES = 2 << 30
_ADOPT_ORPHANS = 36


def serve(connection: Connection, reward: str, seconds: float, memory_gb: float) -> None:
    """Answer each request with a result or an exception. The first says that it is ready, and if it is async."""
    try:
        if memory := MEMORY_BYTES if reward == ALGEBRA else int(memory_gb * 1e9):
            with suppress(ValueError):  # The job's own limit is lower, or the system has none.
                resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        work: Callable[..., Any] = _algebra() if reward == ALGEBRA else UsersFunction(reward, seconds)
    except UserError as error:
        connection.send(error)
        return
    connection.send(isinstance(work, UsersFunction) and work.is_async)
    while True:
        arguments = connection.recv()
        try:
            result: object = work(*arguments)
        except UserError as error:
            result = error
        except Exception as error:
            result = RuntimeError(type(error).__name__)
        connection.send(result)


def _algebra() -> Callable[..., bool]:
    from milepost.grading import algebra

    def work(answer: str | None, label: str) -> bool:
        # With no handler, the kernel ends the process, even in the middle of one huge multiplication.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        return algebra.is_readable(label) if answer is None else algebra.is_equal(answer, label)

    return work


class UsersFunction:
    def __init__(self, spec: str, seconds: float) -> None:
        self.spec, self.seconds, self.function = spec, seconds, load_function(spec)
        self.signature, self.loop = Signature(self.function), asyncio.new_event_loop()
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def __call__(self, attempts: list[Attempt]) -> list[Grade | Exception]:
        """Grade a batch. Only an async function runs on the loop, as a plain one may start a loop of its own."""
        results = [self._guarded(attempt, self._call) for attempt in attempts]
        if waiting := {
            n: self.loop.create_task(self._await(r)) for n, r in enumerate(results) if inspect.isawaitable(r)
        }:
            self.loop.run_until_complete(asyncio.wait(waiting.values()))
        for place, task in waiting.items():
            results[place] = self._guarded(attempts[place], lambda _: task.result())  # noqa: B023
        return [self._grade(*pair) for pair in zip(attempts, results, strict=True)]

    def _call(self, attempt: Attempt) -> Any:
        placed, named = self.signature.arguments(attempt)
        return self.function(*placed, **named)

    async def _await(self, result: Awaitable[Any]) -> Any:
        try:
            async with (limit := asyncio.timeout(self.seconds)):
                return await result
        except TimeoutError:
            if not limit.expired():
                raise
            return TimeoutError(f"no answer in {self.seconds:g} seconds")

    def _guarded(self, attempt: Attempt, call: Callable[[Attempt], Any]) -> Any:
        try:
            return call(attempt)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame.lineno for frame in frames if frame.filename == self.spec.rpartition(":")[0]]
            where = f" on line {own[-1]}" if own else ""
            detail = "it passed grading.memory_gb" if isinstance(error, MemoryError) else error
            return self._fault(attempt, f"raised {type(error).__name__}{where}: {detail}")

    def _grade(self, attempt: Attempt, result: Any) -> Grade | Exception:
        if isinstance(result, UserError | TimeoutError):
            return result
        try:
            return self.signature.grade(result, attempt.cut)
        except (ValueError, TypeError):
            return self._fault(attempt, f"returned {result!r:.80}")

    def _fault(self, attempt: Attempt, fault: str) -> UserError:
        return UserError(
            f"The reward {self.spec} {fault}. It must return a finite number, a mapping of them, or None. "
            f"The label was {attempt.label!r:.80}, and the response ended {attempt.response[-80:]!r}."
        )


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _end()


def _end() -> None:
    end_descendants(os.getpid())
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops us.
    signal.signal(
        signal.SIGTTOU, signal.SIG_IGN
    )  # In a process group of its own, it may still print to the terminal.
    if sys.platform == "linux":  # What a function's programs leave behind then stays below this process.
        ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    threading.Thread(target=_follow, args=[int(sys.argv[1])], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[2])), sys.argv[3], *map(float, sys.argv[4:]))
    _end()
