"""A fleet of servers. One that dies is restarted, and gets the weights and its requests again."""

import asyncio
import resource
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from milepost.cluster.placement import Placement
from milepost.cluster.workers import Nodes
from milepost.concurrency import holding, in_thread
from milepost.console import warn
from milepost.errors import GuardError, MilepostError, UserError
from milepost.recipe import Posttraining
from milepost.rollout.buckets import Bucketer, Tensors
from milepost.rollout.engine import Completion, Request, Sampling, Session, SessionEngine
from milepost.rollout.fidelity import check_servable
from milepost.rollout.fleet import WeightSource
from milepost.rollout.http import Endpoint, EngineGone
from milepost.rollout.processes import Processes

RESTARTS = 3
"""For each engine, between two updates of the weights."""
RETRIES = 2
"""How often a request is sent again to an engine that still answers, before that engine is restarted."""
PAUSE_SECONDS = 1.0
_SPARE_FILES = 256
"""The descriptors that are left to Ray, the graders and the logs."""


@dataclass
class _Session:
    complete: Any

    def close(self) -> None: ...


class ServedFleet[C: Endpoint](SessionEngine):
    """A subclass supplies the protocol. Each of its steps may raise `EngineGone`."""

    server_kind: type[Processes[C]]

    def __init__(
        self, nodes: Nodes, placement: Placement, recipe: Posttraining, folder: Path, logs: Path
    ) -> None:
        self.nodes, self.placement, self.recipe = nodes, placement, recipe
        self.folder, self.logs = folder, logs
        self.window = check_servable(folder, recipe.rollout.engine)
        self.timeout = timedelta(minutes=recipe.cluster.timeout_minutes)
        self.source: WeightSource | None = None
        self.version: str | None = None
        self.updates = 0
        self.asleep: set[Processes[C]] = set()
        self.restarts = [0] * len(placement.engines)
        self.changing = asyncio.Lock()
        """Held while an engine is restarted or updated. No request is sent meanwhile."""
        # Every request holds a socket, and by default a process often may have only 1,024.
        _, self.open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self.open_files, self.open_files))
        sockets = max(1, (self.open_files - _SPARE_FILES) // len(placement.engines))
        self.room = [asyncio.Semaphore(min(self._concurrent_requests(), sockets)) for _ in placement.engines]
        self.servers = [self._start(index) for index in range(len(placement.engines))]

    def connect(self, source: WeightSource, shipment: Bucketer, *, stale: bool) -> None:
        """Send the first weights, and prove that they all arrive: an engine drops a tensor that it cannot place.

        We overwrite one engine's weights with noise and send them again. If a tensor were missed, the checksums
        would differ.
        """
        self.source, self.bucketer = source, shipment
        if self.placement.colocated:  # The trainer's weights do not fit beside an engine's cache.
            for server in self.servers:
                server.wait_until_ready()
            self.sleep()
        self.load_weights()
        client = self.servers[0].client
        before = self._checksums(client)
        self._randomize_weights(client)
        self._send([0])
        if missed := sorted({name for name, _ in before ^ self._checksums(self.servers[0].client)}):
            raise GuardError(f"A weight update does not reach {client.name}'s {', '.join(missed[:4])}.")
        self.wake()

    def open(self, groups: Sequence[Hashable]) -> list[Session]:
        """Open a session for each episode.

        A group stays on one attention rank of one engine, whose prefix cache then holds its prompt and its turns. An
        engine's attention ranks also share a seed, so on two of them a prompt could get the same response.
        """
        for server in self.servers:
            server.wait_until_ready()
        ranks = self.recipe.rollout.attention_dp
        loads = dict.fromkeys(product(range(ranks) if ranks > 1 else [None], range(len(self.servers))), 0)
        places = {}
        for group, size in Counter(groups).items():
            places[group] = place = min(loads, key=loads.__getitem__)
            loads[place] += size
        return [_Session(partial(self._sample, *places[group])) for group in groups]

    def sleep(self) -> None:
        for index, server in enumerate(self.servers):
            try:
                self._release(server.client)
                self.asleep.add(server)
            except EngineGone:
                warn(f"Engine {index} is gone, and will be restarted. See {server.log}.")

    def load_weights(self) -> None:
        with holding(self.changing):
            self.updates += 1
            self.version = str(self.updates)
            for index, server in enumerate(self.servers):
                server.wait_until_ready()
                if not (server.running() and server.client.answers()):
                    self.servers[index] = self._replace(index)
                elif server in self.asleep:  # Resuming what was not released would kill SGLang.
                    self._resume_weights(server.client)
            self._send(list(range(len(self.servers))))
            self.restarts = [0] * len(self.servers)

    def wake(self) -> None:
        for server in self.asleep & set(self.servers):
            with suppress(EngineGone):  # Its first request will restart it.
                self._resume_cache(server.client)
        self.asleep.clear()

    @abstractmethod
    def _concurrent_requests(self) -> int:
        """Return how many requests one engine takes at once."""

    @abstractmethod
    async def _generate(
        self, client: C, request: Request, sampling: Sampling, rank: int | None
    ) -> Completion: ...

    @abstractmethod
    def _release(self, client: C) -> None: ...

    @abstractmethod
    def _resume_weights(self, client: C) -> None: ...

    @abstractmethod
    def _resume_cache(self, client: C) -> None: ...

    @abstractmethod
    def _begin_update(self, server: Processes[C]) -> None: ...

    @abstractmethod
    def _sender(self, servers: list[Processes[C]]) -> Callable[[Tensors], list[C]]:
        """Return what runs on the trainer's ranks. On rank 0 it returns the engines that missed the update."""

    @abstractmethod
    def _end_update(self, server: Processes[C]) -> None:
        """Finish an update, so that the engine has `self.version` and has cached nothing of the old weights."""

    @abstractmethod
    def _checksums(self, client: C) -> set[tuple[str, str]]:
        """Return each tensor's name, with its rank and checksum."""

    @abstractmethod
    def _randomize_weights(self, client: C) -> None: ...

    def _trainer_ranks(self, servers: list[Processes[C]]) -> dict[C, list[int]]:
        """Return, for each colocated engine, the trainer's ranks that share its devices."""
        return {s.client: [self.placement.trainer.index(slot) for slot in s.slots] for s in servers}

    async def _sample(self, rank: int | None, index: int, request: Request, sampling: Sampling) -> Completion:
        sampling = replace(sampling, max_tokens=sampling.limit(request.prompt))
        if self.window and len(request.prompt) + sampling.max_tokens > self.window:
            raise UserError(
                f"{self.recipe.rollout.engine} ignores the model's sliding_window of {self.window:,}, and a prompt "
                f"of {len(request.prompt):,} tokens with its response may outgrow it. Use the local engine."
            )
        failures: Counter[Processes[C]] = Counter()
        async with self.room[index]:
            while True:
                async with self.changing:
                    server = self.servers[index]
                try:
                    return self._checked(await self._generate(server.client, request, sampling, rank))
                except EngineGone as error:
                    failures[server] += 1
                    if failures[server] <= RETRIES and await asyncio.to_thread(server.client.answers):
                        await asyncio.sleep(PAUSE_SECONDS * failures[server])
                        continue
                    async with self.changing:
                        if self.servers[index] is server:  # No other request has seen to it yet.
                            warn(str(error))
                            await in_thread(partial(self._revive, index))

    def _checked(self, completion: Completion) -> Completion:
        versions, lengths = zip(*completion.versions or [(0, len(completion.tokens))], strict=True)
        if max(versions) > self.updates or sum(lengths) != len(completion.tokens):
            raise GuardError(
                f"After {self.updates} updates, an engine gave {len(completion.tokens)} tokens with the versions "
                f"and lengths {completion.versions}."
            )
        return completion

    def _revive(self, index: int) -> None:
        self.servers[index] = self._replace(index)
        if self.source is not None:
            self._send([index])
            self.wake()

    def _start(self, index: int) -> Processes[C]:
        log, slots = self.logs / f"engine{index}.log", self.placement.engines[index]
        return self.server_kind(self.nodes, slots, self.recipe, self.folder, log, self.placement.colocated)

    def _replace(self, index: int) -> Processes[C]:
        old = self.servers[index]
        self.restarts[index] += 1
        if self.restarts[index] > RESTARTS:
            raise MilepostError(f"Engine {index} died {RESTARTS + 1} times in one step. See {old.log}.")
        warn(f"Restarting engine {index}. See {old.log}.")
        old.stop()
        source = self.source if self.placement.colocated else None
        if source:  # An engine sizes its cache by the memory that is free as it starts.
            source.make_room()
        new = self._start(index)
        new.wait_until_ready()
        if source:  # As for any update, it waits without its cache.
            self._release(new.client)
            self._resume_weights(new.client)
            self.asleep.add(new)
        return new

    def _send(self, indices: list[int]) -> None:
        assert self.source is not None
        while indices:
            if servers := _survivors([self.servers[index] for index in indices], self._begin_update):
                missed = self.source.send_weights(self._sender(servers))
                servers = _survivors([s for s in servers if s.client not in missed], self._end_update)
            indices = [index for index in indices if self.servers[index] not in servers]
            for index in indices:
                self.servers[index] = self._replace(index)


def _survivors[S: Processes[Any]](servers: list[S], step: Callable[[S], None]) -> list[S]:
    alive = []
    for server in servers:
        try:
            step(server)
            alive.append(server)
        except EngineGone as error:
            warn(str(error))
    return alive
