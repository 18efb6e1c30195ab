"""From one rollout to its optimiser steps."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np

from milepost.environments import Episode
from milepost.errors import UserError
from milepost.recipe import Recipe, load_function
from milepost.rl import histogram, objective
from milepost.rl.loss import PolicyLoss
from milepost.rl.samples import Rollout, example_of, scored_of
from milepost.trainer.batch import Example, Update
from milepost.trainer.group import TrainerGroup

_PER_TOKEN = ("entropy", "clip_fraction", "kl", "masked_share", "teacher_kl")
_FEWEST_CURRENT = 16


class Learner:
    def __init__(self, recipe: Recipe, trainer: TrainerGroup) -> None:
        self.recipe, self.algorithm, self.trainer = recipe, recipe.algorithm, trainer
        if recipe.rollout.streams and not recipe.algorithm.corrects_for_engine:
            self.algorithm = recipe.algorithm.model_copy(update={"tis": True})
        self.temperature = recipe.rollout.temperature
        self.own_advantage = load_function(self.algorithm.advantage) if self.algorithm.advantage else None

    def learn(self, rollout: Rollout, fresh: Callable[[], list[Example]] | None = None) -> dict[str, float]:
        """Take a rollout's optimiser steps.

        Each update takes the next share of the samples. Per-token figures are of those that ran. In a stream, `fresh`
        gives samples of the present weights, if the rollout has too few to measure the gap.
        """
        examples = [
            example for index in rollout.kept for example in self._examples(scored_of(rollout.groups[index]))
        ]
        if fresh:
            marks = map(rollout.is_current, rollout.trained)
            examples = [replace(each, extras={**each.extras, "current": next(marks)}) for each in examples]
        edges = np.linspace(0, len(examples), self.recipe.train.updates + 1).round().astype(int)
        shares = [examples[start:end] for start, end in pairwise(edges)]
        needed = [[example for example in share if self._has_gradient(example)] for share in shares]
        # The first update meets the old weights, so it finds its own old log-probabilities. When the engine's are
        # the old ones, no other has the trainer's from those weights, so the first alone measures the gap.
        measuring = 1 if self.algorithm.old_logprobs == "engine" else len(needed)
        needed[1:measuring] = self._with_logprobs(needed[1:measuring], "old")
        needed = self._with_reference(needed)
        if fresh:
            current = sum(example.extras["current"].sum() for part in needed[:measuring] for example in part)
            probed = None if current >= _FEWEST_CURRENT else self._probe(fresh())
        else:
            probed = None if any(needed[:measuring]) else self._probe(self._examples(rollout.groups[0]))

        updates = [
            self.trainer.update(part, self._loss(share)) for part, share in zip(needed, shares, strict=True)
        ]

        gaps = Counter(probed) if probed else _added(updates[:measuring])
        sums = _added(updates) if any(needed) else gaps
        signal = sum(example.extras["advantage"] != 0 for example in examples)
        return {
            "loss": sums["loss"] / len(updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "lr": updates[-1].lr,
            **({"signal": signal} if self.recipe.learns_from_rewards else {}),
            **(
                {"logprob_gap": gaps["logprob_gap"] / gaps.get("current", gaps["tokens"])}
                if "logprob_gap" in gaps
                else {}
            ),
            **{name: sums[name] / sums["tokens"] for name in _PER_TOKEN if name in sums},
            "logprob_gap_p99": histogram.quantile(gaps, "gaps", 0.99),
        }

    def _probe(self, examples: list[Example]) -> dict[str, float]:
        """Measure the gap on these examples, for a step in which no sample has a gradient."""
        [examples] = self._with_reference([examples])
        return self.trainer.measure(examples, self._loss(examples)) | {"loss": 0.0}

    def _examples(self, group: list[Episode]) -> list[Example]:
        return [
            example_of(
                episode,
                advantage=advantage,
                rollout=episode.logprobs,
                **({} if episode.teacher is None else {"teacher": episode.teacher}),
            )
            for episode, advantage in zip(group, self._advantages(group), strict=True)
        ]

    def _advantages(self, group: list[Episode]) -> list[float]:
        rewards = np.array([episode.reward for episode in group], dtype=np.float64)
        if overlong := self.algorithm.overlong:
            own = self.recipe.sources[group[0].source]
            shape = (
                (own and own.max_tokens) or self.recipe.rollout.max_tokens,
                overlong.tokens,
                overlong.penalty,
            )
            rewards -= [objective.overlong_penalty(len(episode.response), *shape) for episode in group]
        if self.own_advantage is None or group[0].source in self.recipe.unrewarded:
            return objective.advantages(rewards, divide_by_std=self.algorithm.divide_by_std).tolist()
        values = np.asarray(self.own_advantage(rewards.copy()), dtype=np.float64)
        if values.shape != rewards.shape or not np.isfinite(values).all():
            raise UserError(
                f"algorithm.advantage turned the rewards {rewards.tolist()} into {values.tolist()}. "
                "It must give a finite number for each."
            )
        return values.tolist()

    def _has_gradient(self, example: Example) -> bool:
        algorithm = self.algorithm
        always = self.recipe.teacher or algorithm.kl or algorithm.entropy or algorithm.policy_loss
        return bool(example.extras["advantage"] or always)

    def _loss(self, share: list[Example]) -> PolicyLoss:
        sizes = len(share), sum(example.scored for example in share), self.recipe.rollout.max_tokens
        weight = self.recipe.teacher.weight if self.recipe.teacher else 0.0
        return PolicyLoss(self.algorithm, self.temperature, *sizes, weight)

    def _with_reference(self, shares: list[list[Example]]) -> list[list[Example]]:
        return shares if self.algorithm.kl is None else self._with_logprobs(shares, "reference")

    def _with_logprobs(self, shares: list[list[Example]], name: str) -> list[list[Example]]:
        examples = [example for share in shares for example in share]
        if not examples:
            return shares
        if name == "reference":  # The reference is a model of its own, and chooses its own experts.
            examples = [replace(example, routes=None) for example in examples]
        values = iter(self.trainer.logprobs(examples, self.temperature, reference=name == "reference"))
        return [[replace(e, extras={**e.extras, name: next(values)}) for e in share] for share in shares]


def _added(updates: list[Update]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for update in updates:
        sums.update(update.sums)
    return sums
