"""Sampling without a break, for `rollout.ahead` above 1.

A step's episodes start as soon as the weights are new enough for it, and the step waits for all of them. So no token
is too old, no response is dropped for being long, and the engines work on later steps while a long one ends.
"""

import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from milepost.concurrency import Tasks
from milepost.data import Problem
from milepost.environments import Episode
from milepost.errors import GuardError
from milepost.rl.probe import FreshSamples
from milepost.rl.sampler import Sampler
from milepost.rl.samples import Rollout
from milepost.rollout.fleet import Fleet

STATE = "stream"


class Stream:
    def __init__(self, sampler: Sampler, engines: Fleet, step: int, state: Mapping[str, Any]) -> None:
        """Go on from the `step` and `state` of the checkpoint that the run resumes from."""
        self.sampler, self.engines, self.recipe = sampler, engines, sampler.recipe
        self.started = step
        """The last step whose episodes have begun."""
        kept = state.get(STATE) or {"next": state.get("drawn", 0), "untrained": []}
        problems = {(problem.source, problem.id): problem for problem in sampler.problems}
        self.next: int = kept["next"]
        self.returned = deque((place, problems[source, key]) for place, source, key in kept["untrained"])
        """Problems that were drawn before that checkpoint and not trained on. They are drawn first."""
        self.untrained: dict[int, dict[int, Problem]] = {}
        """By step, and by their place in the run's order."""
        self.playing: dict[int, Tasks[Episode]] = {}
        self.rollouts: dict[int, Future[Rollout]] = {}
        self.threads, self.lock, self.closed = (
            ThreadPoolExecutor(self.recipe.rollout.ahead + 1),
            threading.Lock(),
            False,
        )
        self.fresh: FreshSamples | None = None

    def take(self, step: int) -> Rollout:
        """Start every step that the weights after `step` − 1 may sample for, and wait for this one."""
        if self.fresh:
            self.fresh.cancel()
        problem = self.sampler.problems[0]
        player = self.sampler.players[problem.source]
        self.fresh = FreshSamples(self.engines, player.chat.encode(problem), player.sampling, step)
        while self.started < min(step + self.recipe.rollout.ahead, self.recipe.train.last_step):
            self.started += 1
            further = partial(self._begin, self.started)
            self.rollouts[self.started] = self.threads.submit(self.sampler.collect, further(), further)
        rollout = self.rollouts.pop(step).result()
        with self.lock:
            del self.untrained[step], self.playing[step]
            rollout = self.sampler.with_outcome(rollout)
        for episode in (episode for group in rollout.groups for episode in group):
            episode.versions = [
                (step - 1 - self.engines.updates + update, size) for update, size in episode.versions
            ]
            if (
                not (ages := [step - 1 - version for version, _ in episode.versions])
                or max(ages) > self.recipe.rollout.ahead
            ):
                raise GuardError(f"At step {step} an episode has tokens from the weights {episode.versions}.")
        return replace(rollout, step=step)

    def state(self) -> dict[str, Any]:
        with self.lock:
            drawn = sorted(
                [*(item for each in self.untrained.values() for item in each.items()), *self.returned],
                key=lambda item: item[0],
            )
            untrained = [[place, problem.source, problem.id] for place, problem in drawn]
            state = {
                "drawn": drawn[0][0] if drawn else self.next,
                STATE: {"next": self.next, "untrained": untrained},
            }
            return state | self.sampler.order.state()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for tasks in self.playing.values():
                tasks.cancel()
        if self.fresh:
            self.fresh.cancel()
        self.threads.shutdown(wait=False)

    def _begin(self, step: int) -> Tasks[Episode]:
        """Start one round of a step's prompts."""
        with self.lock:
            if self.closed:
                raise GuardError("The run has ended.")
            problems = dict(self._draw() for _ in range(self.recipe.rollout.prompts))
            self.untrained.setdefault(step, {}).update(problems)
            self.playing[step] = self.sampler.begin(step, problems)
            return self.playing[step]

    def _draw(self) -> tuple[int, Problem]:
        if self.returned:
            return self.returned.popleft()
        self.next += 1
        return self.next - 1, self.sampler.order.draw(self.next - 1)
