"""The event loop on which episodes and requests wait, and the way to it from ordinary code."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any


def as_finished[T](start: Callable[[], Iterable[Coroutine[Any, Any, T]]]) -> Iterator[tuple[int, T]]:
    """Run coroutines at once, and yield each one's index and result as it ends. The first error ends them all.

    `start` is called on the loop, and nothing else runs there until it has made all of them.
    """
    outcomes: SimpleQueue[tuple[int, Any, BaseException | None]] = SimpleQueue()
    tasks: list[asyncio.Task[None]] = []

    async def report(index: int, coroutine: Coroutine[Any, Any, T]) -> None:
        try:
            outcomes.put((index, await coroutine, None))
        except BaseException as error:
            outcomes.put((index, None, error))

    async def begin() -> None:
        tasks.extend(asyncio.create_task(report(*item)) for item in enumerate(start()))

    loop = _loop(os.getpid())
    try:
        asyncio.run_coroutine_threadsafe(begin(), loop).result()
        for _ in tasks:
            index, result, error = outcomes.get()
            if error is not None:
                raise error
            yield index, result
    finally:
        loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])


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


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, as a user's tool may keep a client or a lock that is bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="episodes", daemon=True).start()
    return loop
