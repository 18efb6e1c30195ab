"""Handing work in batches to whichever of several workers is free."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Lanes:
    def __init__(
        self, start: Callable[[Callable[[], None]], Any], work: Callable[[list[Any]], list[Any]], size: int
    ) -> None:
        """Start with nothing waiting.

        `start` runs a task on a free worker's thread. There `work` turns a batch into results or exceptions.
        """
        self.start, self.work, self.size = start, work, size
        self.waiting: deque[tuple[Any, Future[Any]]] = deque()
        self.lock = threading.Lock()

    def submit(self, item: Any) -> Future[Any]:
        self.waiting.append((item, future := Future[Any]()))
        future.set_running_or_notify_cancel()
        self.start(self._take)
        return future

    def _take(self) -> None:
        with self.lock:
            batch = [self.waiting.popleft() for _ in range(min(self.size, len(self.waiting)))]
        try:
            results = self.work([item for item, _ in batch]) if batch else []
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
