"""The maths of the policy losses, as pure functions of one group or one response.

`logprobs` are the sampled tokens' log-probabilities under the weights being trained, `old` the trainer's
before this rollout's first update, `reference` the starting weights', and `rollout` the engine's. A loss takes
one advantage for the response, or one for each token.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def advantages(rewards: NDArray[np.float64], *, divide_by_std: bool = True) -> NDArray[np.float64]:
    """Turn rewards [samples] into advantages [samples].

    Equal rewards give exactly 0, whatever the rounding of their mean.
    """
    if np.ptp(rewards) == 0:
        return np.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / (rewards.std(ddof=1) + 1e-6) if divide_by_std else centred


def ratios(logprobs: Tensor, old: Tensor, *, per_response: bool) -> Tensor:
    """Return the probability ratios [tokens]. GSPO's tokens share one ratio, the geometric mean of their own."""
    change = logprobs - old
    return (change.mean().expand_as(change) if per_response else change).clamp(-20, 20).exp()


def token_advantages(advantage: float, old: Tensor, teacher: Tensor, weight: float) -> Tensor:
    """Return [tokens], with no gradient: the advantage, less `weight` × each token's term of the reverse KL."""
    return advantage - weight * (old - teacher).detach()


def with_token_gradients(ratio: Tensor, logprobs: Tensor) -> Tensor:
    """Return [tokens]: GSPO-token. The response's ratio keeps its value, and each token's moves only that token.

    Through the shared ratio every token would get the mean of the response's advantages.
    """
    return ratio.detach() * (logprobs - logprobs.detach()).exp()


def clipped_loss(
    ratio: Tensor, advantage: float | Tensor, *, low: float, high: float, dual: float | None
) -> tuple[Tensor, Tensor]:
    """Return [tokens]: PPO's loss, and where a clip has taken away its gradient."""
    plain = -advantage * ratio
    loss = torch.maximum(plain, -advantage * ratio.clamp(1 - low, 1 + high))
    if dual is not None:
        most = -dual * torch.as_tensor(advantage, dtype=torch.float64, device=ratio.device)
        loss = loss.clamp(max=most.where(most > 0, torch.inf).to(loss.dtype))
    return loss, loss != plain


def cispo_loss(
    ratio: Tensor, logprobs: Tensor, advantage: float | Tensor, *, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Return [tokens]: CISPO's loss, and where its weight is clipped. A clipped token keeps a gradient."""
    weight = ratio.detach().clamp(1 - low, 1 + high)
    return -weight * advantage * logprobs, weight != ratio


def sapo_loss(ratio: Tensor, advantage: float | Tensor, *, positive: float, negative: float) -> Tensor:
    """Return [tokens]: SAPO's loss.

    Its gate has slope 1 at a ratio of 1, and flattens sooner at a higher temperature.
    """
    temperature = torch.where(torch.as_tensor(advantage, device=ratio.device) > 0, positive, negative)
    return -advantage * 4 / temperature * torch.sigmoid(temperature * (ratio - 1))


def importance_weights(old: Tensor, rollout: Tensor, cap: float) -> Tensor:
    """Return [tokens], with no gradient: how much likelier the trainer finds a token than the engine did."""
    return (old - rollout).detach().exp().clamp(max=cap)


def masked_weights(
    old: Tensor, rollout: Tensor, *, level: str, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Return [tokens], with no gradient: importance weights that are 0 outside the band, and where that is."""
    change = (old - rollout).detach()
    if level != "token":
        change = (change.sum() if level == "response" else change.mean()).expand_as(change)
    weights = change.exp()
    outside = (weights < low) | (weights > high)
    return weights.masked_fill(outside, 0), outside


def low_variance_kl(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Return [tokens]: an estimate of KL(policy ‖ reference) that is never negative."""
    difference = (reference - logprobs).clamp(-20, 20)
    return (difference.exp() - difference - 1).clamp(-10, 10)


def overlong_penalty(length: int, limit: int, tokens: int, penalty: float) -> float:
    """Return DAPO's penalty: 0 up to `limit` − `tokens`, then rising evenly to `penalty` at `limit`."""
    return penalty * max(0, length - (limit - tokens)) / tokens
