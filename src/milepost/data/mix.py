"""The order in which training meets its problems. It follows from the seed and the position."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from milepost.data.problems import Problem
from milepost.store.hashes import sample_seed


class Order:
    def __init__(
        self, problems: Sequence[Problem], weights: Mapping[str, float], seed: int, retire_after: int | None
    ) -> None:
        """Start at the first draw. Without `weights` there is one source, whose name is empty."""
        self.weights = {name: Fraction(str(weight)) for name, weight in (weights or {"": 1}).items()}
        self.problems = {name: [each for each in problems if each.source == name] for name in self.weights}
        self.seed, self.retire_after = seed, retire_after
        self.turns: list[tuple[str, int]] = []
        self.next = sorted((1 / weight / 2, name, 0) for name, weight in self.weights.items())
        self.solved: dict[str, int] = {}
        """For each problem whose last group was all correct, how many such groups it has had in a row."""
        self.passed: Counter[str] = Counter()
        """How many retired problems each source has passed over."""

    def draw(self, place: int) -> Problem:
        """Return the run's `place`-th problem. A source with none but retired ones goes on with those."""
        name, turn = self._source_at(place)
        problems = self.problems[name]
        for passed in range(2 * len(problems)):
            problem = problems[problem_at(turn + self.passed[name] + passed, len(problems), self.seed)]
            if not self._is_retired(problem):
                self.passed[name] += passed
                return problem
        return problems[problem_at(turn + self.passed[name], len(problems), self.seed)]

    def record(self, results: Iterable[tuple[Problem, bool]]) -> None:
        """Note for each problem whether all of its group were correct."""
        for problem, solved in results if self.retire_after else ():
            if streak := solved * (self.solved.pop(_key(problem), 0) + 1):
                self.solved[_key(problem)] = streak

    @property
    def retired(self) -> int:
        return sum(streak >= (self.retire_after or 0) for streak in self.solved.values())

    def state(self) -> dict[str, Any]:
        return (
            {"retiring": {"solved": dict(self.solved), "passed": dict(self.passed)}}
            if self.retire_after
            else {}
        )

    def restore(self, state: Mapping[str, Any]) -> None:
        if self.retire_after and (kept := state.get("retiring")):
            self.solved, self.passed = dict(kept["solved"]), Counter(kept["passed"])

    def _is_retired(self, problem: Problem) -> bool:
        return bool(self.retire_after and self.solved.get(_key(problem), 0) >= self.retire_after)

    def _source_at(self, place: int) -> tuple[str, int]:
        """Return the source of a draw, and its turn.

        A source's k-th draw is due at (k + ½) / weight, so any stretch of draws has nearly the weights' shares.
        """
        while len(self.turns) <= place:
            due, name, turn = self.next[0]
            heapq.heapreplace(self.next, (due + 1 / self.weights[name], name, turn + 1))
            self.turns.append((name, turn))
        return self.turns[place]


def problem_at(place: int, count: int, seed: int) -> int:
    """Return the index of the `place`-th problem drawn. Each epoch is a new shuffle of them all."""
    epoch, offset = divmod(place, count)
    return int(_shuffle(count, seed, epoch)[offset])


def _key(problem: Problem) -> str:
    return f"{problem.source}/{problem.id}"


@lru_cache(maxsize=64)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator is the one whose stream numpy promises never to change.
    return np.random.RandomState(sample_seed(seed, "order", epoch) % 2**32).permutation(count)
