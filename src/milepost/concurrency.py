"""The event loop on which episodes and requests wait, and the way to it from ordinary code."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any


class Tasks[T]:
    """Coroutines that run at once. Iterating yields each one's index and result as it ends.

    The first error ends them all. `start` is called on the loop, and nothing else runs there until it has made them.
    """

    def __init__(self, start: Callable[[], Iterable[Coroutine[Any, Any, T]]]) -> None:
        self.outcomes: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()
        self.tasks: list[asyncio.Task[None]] = []
        self.loop = _loop(os.getpid())

        async def begin() -> None:
            self.tasks.extend(asyncio.create_task(self._report(*item)) for item in enumerate(start()))

        try:
            asyncio.run_coroutine_threadsafe(begin(), self.loop).result()
        except BaseException:
            self.cancel()
            raise

    def __iter__(self) -> Iterator[tuple[int, T]]:
        try:
            for _ in self.tasks:
                index, result, error = self.outcomes.get()
                if error is not None:
                    raise error
                yield index, result
        finally:
            self.cancel()

    def cancel(self) -> None:
        self.outcomes.put((0, None, asyncio.CancelledError()))
        self.loop.call_soon_threadsafe(lambda: [task.cancel() for task in self.tasks])

    async def _report(self, index: int, coroutine: Coroutine[Any, Any, T]) -> None:
        try:
            self.outcomes.put((index, await coroutine, None))
        except BaseException as error:
            self.outcomes.put((index, None, error))


def as_finished[T](start: Callable[[], Iterable[Coroutine[Any, Any, T]]]) -> Iterator[tuple[int, T]]:
    """Do what `Tasks` does, from when the first result is asked for."""
    yield from Tasks(start)


@contextmanager
def holding(lock: asyncio.Lock) -> Iterator[None]:
    """Hold one of the loop's locks, from another thread."""
    asyncio.run_coroutine_threadsafe(lock.acquire(), loop := _loop(os.getpid())).result()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(lock.release)


def in_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Call a function that blocks. Unlike an executor's, this thread cannot keep the process from ending."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(call,), daemon=True).start()
    return asyncio.wrap_future(outcome)


class Stopwatch:
    """Counts the time in which any thread is inside `running`."""

    def __init__(self) -> None:
        self.lock, self.inside, self.since, self.seconds = threading.Lock(), 0, 0.0, 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def lap(self) -> float:
        """Return the seconds since the last lap."""
        return self._count(0)

    def _count(self, change: int) -> float:
        with self.lock:
            now = time.monotonic()
            seconds = self.seconds + (now - self.since) * bool(self.inside)
            self.inside, self.since, self.seconds = self.inside + change, now, seconds if change else 0.0
            return seconds


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return the process's one loop. A user's tool may keep a client or a lock that is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="episodes", daemon=True).start()
    return loop
