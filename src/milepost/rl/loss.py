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
    """An example's extras are its `advantage`, and `rollout`, `old` and `reference` log-probabilities.

    Without `old` the weights have not moved since the rollout, so this pass's own values are the old ones.
    """

    algorithm: Algorithm
    temperature: float
    samples: int
    tokens: int
    """Of the whole update, those that need no backward pass included. They are the normalisers."""

    def __call__(self, logprobs: Tensor, entropy: Tensor, example: Example) -> dict[str, Tensor]:
        """Besides the loss, sums over the response's tokens."""
        algorithm, advantage = self.algorithm, example.extras["advantage"]
        given = {
            name: torch.tensor(example.extras[name], device=logprobs.device)
            for name in ("rollout", "old", "reference")
            if name in example.extras
        }
        old = given.get("old", logprobs.detach())
        sums = {"tokens": torch.tensor(len(logprobs)), "entropy": entropy.sum()}
        gaps = (old - given["rollout"]).abs()
        sums |= {"logprob_gap": gaps.sum(), "gaps": histogram.count(gaps)}

        if algorithm.policy_loss is not None:
            loss = _own_loss(algorithm.policy_loss, logprobs, old, advantage)
        else:
            ratio = objective.ratios(logprobs, old, per_response=algorithm.name == "gspo")
            high = algorithm.clip_high or algorithm.clip
            loss, clipped = objective.clipped_loss(
                ratio, advantage, low=algorithm.clip, high=high, dual=algorithm.dual_clip
            )
            sums["clip_fraction"] = clipped.sum()
        if algorithm.tis:
            loss = loss * objective.importance_weights(old, given["rollout"], algorithm.tis_cap)
        if algorithm.kl is not None:
            kl = objective.low_variance_kl(logprobs, given["reference"])
            loss, sums["kl"] = loss + algorithm.kl * kl, kl.sum()
        if algorithm.entropy:
            loss = loss - algorithm.entropy * entropy

        total = loss.sum() / self.tokens if algorithm.average == "token" else loss.mean() / self.samples
        return sums | {"loss": total}


def _own_loss(function: str, logprobs: Tensor, old: Tensor, advantage: float) -> Tensor:
    loss = load_function(function)(logprobs, old, advantage)
    if not torch.is_tensor(loss) or loss.shape != logprobs.shape:
        found = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise UserError(f"algorithm.policy_loss returned {found}, not a tensor with a loss for each token.")
    if logprobs.requires_grad and not loss.requires_grad:
        raise UserError(
            "algorithm.policy_loss returned a loss that does not depend on the log-probabilities."
        )
    return loss
