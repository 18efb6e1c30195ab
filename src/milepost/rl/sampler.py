"""Drawing prompts, sampling responses and scoring them."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from milepost.data import Chat, Problem
from milepost.errors import GuardError
from milepost.grading import Grader
from milepost.recipe import Recipe, load_function
from milepost.rl.samples import Rollout, Sample, rewards_differ
from milepost.rollout.engine import Engine, Request, Sampling, sample_seed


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
        self.heartbeat = heartbeat
        self.recipe, self.problems, self.chat, self.grader, self.engine = (
            recipe,
            problems,
            chat,
            grader,
            engine,
        )
        rollout, algorithm = recipe.rollout, recipe.algorithm
        self.sampling = Sampling(
            rollout.max_tokens,
            chat.stop_tokens,
            rollout.temperature,
            rollout.top_p,
            rollout.top_k,
            routes=rollout.routing_replay,
            context=chat.context,
        )
        self.keeps = load_function(algorithm.group_filter) if algorithm.group_filter else None
        if self.keeps is None and algorithm.resample:
            self.keeps = rewards_differ

    def rollout(self, step: int, drawn: int) -> Rollout:
        """With `algorithm.resample`, further prompts replace the groups that the filter drops."""
        wanted = self.recipe.rollout.prompts
        groups: list[list[Sample]] = []
        kept: list[int] = []
        for _ in range(1 + self.recipe.algorithm.resample):
            first = len(groups)
            groups += self._groups(step, range(drawn + first, drawn + first + wanted))
            kept += [i for i in range(first, len(groups)) if self.keeps is None or self.keeps(groups[i])]
            if len(kept) >= wanted:
                break
        return Rollout(groups, kept[:wanted], drawn + len(groups))

    def _groups(self, step: int, places: range) -> list[list[Sample]]:
        """Each response is graded as it arrives, while others are still being sampled."""
        seed, size = self.recipe.seed, self.recipe.rollout.samples
        problems = [self.problems[problem_at(place, len(self.problems), seed)] for place in places]
        requests = [
            Request(prompt, sample_seed(seed, step, place, index))
            for place, prompt in zip(places, map(self.chat.encode, problems), strict=True)
            for index in range(size)
        ]
        arrived = {}
        for index, completion in self.engine.generate(requests, self.sampling):
            problem, text = problems[index // size], self.chat.decode(completion.tokens)
            grade = self.grader.submit(
                text, problem.label, problem.row, cut=completion.cut, opened_thinking=self.chat.opens_thinking
            )
            arrived[index] = completion, text, grade
            self.heartbeat()
        if len(arrived) != len(requests):
            raise GuardError(
                f"The engine was asked for {len(requests)} samples, and returned {len(arrived)}."
            )
        samples = []
        for index, (completion, text, grade) in sorted(arrived.items()):
            problem, result = problems[index // size], grade.result()
            samples.append(
                Sample(problem.id, requests[index].prompt, completion, text, result.reward, result.verdict)
            )
        return [samples[start : start + size] for start in range(0, len(samples), size)]


def problem_at(place: int, count: int, seed: int) -> int:
    """The index of the `place`-th problem drawn. Each epoch is a new shuffle of them all."""
    epoch, offset = divmod(place, count)
    return int(_shuffle(count, seed, epoch)[offset])


@lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    # The legacy generator is the one whose stream numpy promises never to change.
    return np.random.RandomState(sample_seed(seed, "order", epoch) % 2**32).permutation(count)
