"""Sessions on an engine that can only take a whole batch of requests."""

import asyncio
from collections.abc import Hashable, Sequence
from functools import partial

from milepost.concurrency import in_thread
from milepost.errors import MilepostError
from milepost.rollout.engine import Completion, Engine, Request, Sampling, Session, SessionEngine

type _Asked = tuple[Request, asyncio.Future[Completion]]


def with_sessions(engine: Engine) -> SessionEngine:
    return engine if isinstance(engine, SessionEngine) else _Waves(engine)


class _Waves(SessionEngine):
    """Sends a batch whenever every open session is waiting for an answer."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.busy = engine, set[object]()
        self.asked: dict[Sampling, list[_Asked]] = {}
        self.sending: set[asyncio.Task[None]] = set()

    def open(self, groups: Sequence[Hashable]) -> list[Session]:
        self.busy.update(sessions := list[Session](_Session(self) for _ in groups))
        return sessions

    def settle(self, session: object) -> None:
        self.busy.discard(session)
        while not self.busy and self.asked:
            self.sending.add(task := asyncio.create_task(self._send(*self.asked.popitem())))
            task.add_done_callback(self.sending.discard)

    async def _send(self, sampling: Sampling, asked: list[_Asked]) -> None:
        waiting = {index: answer for index, (_, answer) in enumerate(asked)}
        try:
            answers = iter(self.engine.generate([request for request, _ in asked], sampling))
            while item := await in_thread(partial(next, answers, None)):
                if item[0] not in waiting:
                    raise MilepostError(f"The engine returned sample {item[0]} twice, or unasked.")
                if not (answer := waiting.pop(item[0])).done():
                    answer.set_result(item[1])
            if waiting:
                raise MilepostError(
                    f"The engine returned {len(asked) - len(waiting):,} of {len(asked):,} samples. "
                    "Run it again to sample the rest."
                )
        except BaseException as error:
            for answer in (answer for answer in waiting.values() if not answer.done()):
                answer.set_exception(error)


class _Session:
    def __init__(self, waves: _Waves) -> None:
        self.waves = waves

    async def complete(self, request: Request, sampling: Sampling) -> Completion:
        answer: asyncio.Future[Completion] = asyncio.Future()
        self.waves.asked.setdefault(sampling, []).append((request, answer))
        self.waves.settle(self)
        completion = await answer
        self.waves.busy.add(self)
        return completion

    def close(self) -> None:
        self.waves.settle(self)
