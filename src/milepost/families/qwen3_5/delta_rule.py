"""The gated delta rule in plain torch, for a row of packed sequences."""

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK = 64


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor) -> Tensor:
    """Return query[t] · state[t], where state[t] = kept + key[t] ⊗ rate[t] (value[t] − key[t] · kept).

    `kept` is exp(log_decay[t]) × state[t − 1], so a `log_decay` of −∞ starts a new sequence. `log_decay` and `rate`
    are [length, heads], and the others [length, heads, size]. The corrections within a chunk solve one triangular
    system, and only one state a chunk is carried on.
    """
    length, chunk = len(query), min(CHUNK, len(query))

    def in_chunks(values: Tensor) -> Tensor:
        """Turn [length, heads, size] into [chunks, heads, chunk, size]."""
        return pad(values, (0, 0, 0, 0, 0, -length % chunk)).unflatten(0, (-1, chunk)).transpose(1, 2)

    query, key, value, log_decay, rate = map(
        in_chunks, (query, key, value, log_decay[..., None], rate[..., None])
    )
    # Sums over each span. Differences of one running sum would lose digits, and could not hold −∞.
    later = torch.ones(chunk, chunk, dtype=torch.bool, device=query.device).tril(-1)
    decay = torch.where(later, log_decay, 0).cumsum(-2).exp().tril()
    since_start = log_decay.cumsum(-2).exp()
    overlaps = (rate * decay * (key @ key.mT)).tril(-1)
    sides = rate * torch.cat((value, since_start * key), -1)
    solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
    fresh, reading = solved.split([value.shape[-1], key.shape[-1]], -1)
    writing = (decay[..., -1, :, None] * key).mT

    states, corrections = [value.new_zeros(key.shape[1], key.shape[-1], value.shape[-1])], []
    for new, read, write, kept in zip(fresh, reading, writing, since_start[..., -1:, :], strict=True):
        corrections.append(new - read @ states[-1])
        states.append(kept * states[-1] + write @ corrections[-1])
    result = since_start * (query @ torch.stack(states[:-1])) + (decay * (query @ key.mT)) @ torch.stack(
        corrections
    )
    return result.transpose(1, 2).flatten(0, 1)[:length]
