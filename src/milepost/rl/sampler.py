"""Drawing a step's problems, and playing a group of episodes of each."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from milepost.data import Chat, Problem
from milepost.environments import Episode
from milepost.environments.player import Player
from milepost.grading import Grader
from milepost.recipe import Recipe, load_function
from milepost.rl.samples import Rollout, rewards_differ
from milepost.rollout.engine import Engine, sample_seed


class Sampler:
    """It holds no position: a rollout follows from the seed, the step and the number of prompts drawn."""

    def __init__(
        self,
        recipe: Recipe,
        problems: list[Problem],
        chat: Chat,
        grader: Grader,
        engine: Engine,
        heartbeat: Callable[[], None],
    ) -> None:
        self.recipe, self.problems, self.engine, self.heartbeat = recipe, problems, engine, heartbeat
        self.player, algorithm = Player(recipe, chat, grader), recipe.algorithm
        self.keeps = load_function(algorithm.group_filter) if algorithm.group_filter else None
        if self.keeps is None and algorithm.resample:
            self.keeps = rewards_differ

    def rollout(self, step: int, drawn: int) -> Rollout:
        """With `algorithm.resample`, further prompts replace the groups that the filter drops."""
        wanted = self.recipe.rollout.prompts
        groups: list[list[Episode]] = []
        kept: list[int] = []
        for _ in range(1 + self.recipe.algorithm.resample):
            first = len(groups)
            groups += self._groups(step, range(drawn + first, drawn + first + wanted))
            kept += [i for i in range(first, len(groups)) if self.keeps is None or self.keeps(groups[i])]
            if len(kept) >= wanted:
                break
        return Rollout(
            groups, kept[:wanted], drawn + len(groups), bool(self.recipe.tools or self.recipe.environment)
        )

    def _groups(self, step: int, places: range) -> list[list[Episode]]:
        seed, size = self.recipe.seed, self.recipe.rollout.samples
        draws = [
            (
                self.problems[problem_at(place, len(self.problems), seed)],
                sample_seed(seed, step, place, index),
            )
            for place in places
            for index in range(size)
        ]
        episodes = {}
        for index, episode in self.player.play(self.engine, draws):
            episodes[index] = episode
            self.heartbeat()
        return [[episodes[start + index] for index in range(size)] for start in range(0, len(draws), size)]


def problem_at(place: int, count: int, seed: int) -> int:
    """The index of the `place`-th problem drawn. Each epoch is a new shuffle of them all."""
    epoch, offset = divmod(place, count)
    return int(_shuffle(count, seed, epoch)[offset])


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator is the one whose stream numpy promises never to change.
    return np.random.RandomState(sample_seed(seed, "order", epoch) % 2**32).permutation(count)
