"""Drawing tokens so that a sample depends on its own seed, and not on the batch around it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from milepost.errors import GuardError
from milepost.rollout.engine import Sampling


def draw(logits: Tensor, generators: Sequence[torch.Generator], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Draw a token for each row of [N, vocabulary] logits, with its log-probability before top-p and top-k."""
    logprobs = (logits.float() / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1)
    else:
        # Gumbel-max. Rounding noise flips it only between two near winners, but shifts a whole cumulative sum.
        noise = torch.empty_like(logprobs)
        for row, generator in zip(noise, generators, strict=True):
            row.uniform_(generator=generator)
        gumbel = noise.log_().neg_().log_().neg_()
        tokens = gumbel.add_(_truncate(logprobs, sampling)).argmax(-1)
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    if not chosen.isfinite().all():
        raise GuardError("The model's logits are not finite, so its weights are damaged or have diverged.")
    return tokens, chosen


def _truncate(logprobs: Tensor, sampling: Sampling) -> Tensor:
    """Apply top-k and top-p. As in SGLang, top-p is a share of all the probability, not of what top-k has left."""
    if sampling.top_p == 1 and sampling.top_k is None:
        return logprobs
    ranked = logprobs.topk(min(sampling.top_k or logprobs.shape[1], logprobs.shape[1])).values
    before = ranked.exp().cumsum(-1) - ranked.exp()
    kept = (before <= sampling.top_p).sum(-1, keepdim=True) if sampling.top_p < 1 else None
    lowest = ranked[:, -1:] if kept is None else ranked.gather(1, kept - 1)
    return logprobs.masked_fill(logprobs < lowest, -torch.inf)
