"""The loss of one response, as the trainer's ranks compute it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from milepost.errors import UserError
from milepost.recipe import load_function
from milepost.recipe.schema import Algorithm
from milepost.rl import histogram, objective
from milepost.trainer.batch import Example


@dataclass(frozen=True)
class PolicyLoss:
    """An example's extras are its `advantage`, and `rollout`, `old`, `reference` and `teacher` log-probabilities.

    Without `old` this pass's own values stand for the trainer's, as they do until the weights have moved. In a
    stream, `current` marks the tokens that the trainer's weights sampled, and only those count in the gap.
    """

    algorithm: Algorithm
    temperature: float
    samples: int
    tokens: int
    """Of the whole update, those that need no backward pass included. They are the normalisers."""
    max_tokens: int | None = None
    """The length in Dr. GRPO's normaliser."""
    teacher_weight: float = 1.0

    def __call__(self, logprobs: Tensor, entropy: Tensor, example: Example) -> dict[str, Tensor]:
        """Return a response's loss, and sums over its tokens for the metrics."""
        algorithm, advantage = self.algorithm, example.extras["advantage"]
        given = {
            name: torch.tensor(example.extras[name], device=logprobs.device)
            for name in ("rollout", "old", "reference", "teacher", "current")
            if name in example.extras
        }
        trainers = given.get("old", logprobs.detach())
        old = given["rollout"] if algorithm.old_logprobs == "engine" else trainers
        sums = {"tokens": torch.tensor(len(logprobs)), "entropy": entropy.sum()}
        gaps = (trainers - given["rollout"]).abs()
        if "current" in given:
            gaps, sums["current"] = gaps[given["current"]], given["current"].sum()
        sums |= {"logprob_gap": gaps.sum(), "gaps": histogram.count(gaps)}
        if "teacher" in given:
            advantage = objective.token_advantages(advantage, old, given["teacher"], self.teacher_weight)
            sums["teacher_kl"] = (old - given["teacher"]).sum()

        loss, clipped = self._policy_loss(logprobs, old, advantage)
        if clipped is not None:
            sums["clip_fraction"] = clipped.sum()
        if algorithm.tis:
            loss = loss * objective.importance_weights(old, given["rollout"], algorithm.tis_cap)
        if mis := algorithm.mis:
            weights, masked = objective.masked_weights(
                old, given["rollout"], level=mis.level, low=mis.low, high=mis.high
            )
            loss, sums["masked_share"] = loss * weights, masked.sum()
        if algorithm.kl is not None:
            kl = objective.low_variance_kl(logprobs, given["reference"])
            loss, sums["kl"] = loss + algorithm.kl * kl, kl.sum()
        if algorithm.entropy:
            loss = loss - algorithm.entropy * entropy
        return sums | {"loss": self._normalised(loss)}

    def _policy_loss(
        self, logprobs: Tensor, old: Tensor, advantage: float | Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return each token's loss and, if the loss has a clip, where that acted."""
        algorithm = self.algorithm
        if algorithm.policy_loss is not None:
            return _own_loss(algorithm.policy_loss, logprobs, old, advantage), None
        ratio = objective.ratios(logprobs, old, per_response=algorithm.name == "gspo")
        low, high = algorithm.clip, algorithm.clip_high or algorithm.clip
        match algorithm.name:
            case "cispo":
                return objective.cispo_loss(ratio, logprobs, advantage, low=low, high=high)
            case "sapo":
                positive, negative = algorithm.sapo_positive, algorithm.sapo_negative
                return objective.sapo_loss(ratio, advantage, positive=positive, negative=negative), None
            case "gspo" if torch.is_tensor(advantage):
                ratio = objective.with_token_gradients(ratio, logprobs)
        return objective.clipped_loss(ratio, advantage, low=low, high=high, dual=algorithm.dual_clip)

    def _normalised(self, loss: Tensor) -> Tensor:
        if self.algorithm.average == "sample":
            return loss.mean() / self.samples
        if self.algorithm.average == "token":
            return loss.sum() / self.tokens
        assert self.max_tokens is not None
        return loss.sum() / (self.samples * self.max_tokens)


def _own_loss(function: str, logprobs: Tensor, old: Tensor, advantage: float | Tensor) -> Tensor:
    loss = load_function(function)(logprobs, old, advantage)
    if not torch.is_tensor(loss) or loss.shape != logprobs.shape:
        found = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise UserError(f"algorithm.policy_loss returned {found}, not a tensor with a loss for each token.")
    if logprobs.requires_grad and not loss.requires_grad:
        raise UserError(
            "algorithm.policy_loss returned a loss that does not depend on the log-probabilities."
        )
    return loss
