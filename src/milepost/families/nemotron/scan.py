"""Mamba 2's convolution and scan, for a row of packed sequences."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import torch
from torch import Tensor
from torch.nn.functional import pad


def convolve(x: Tensor, weight: Tensor, bias: Tensor, sequence: Tensor) -> Tensor:
    """Convolve each channel causally, reading zeros before each sequence.

    `x` is [length, channels], `weight` [channels, taps], and `sequence` [length] numbers the sequences.
    """
    y = bias + x * weight[:, -1]
    for lag in range(1, min(weight.shape[1], len(x))):
        same = sequence[lag:] == sequence[:-lag]
        y = y + pad(x[:-lag] * same[:, None] * weight[:, -1 - lag], (0, 0, lag, 0))
    return y


def torch_scan(
    x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor, sequence: Tensor, chunk: int, _: torch.dtype
) -> Tensor:
    """Run `scan` in fp32 on each sequence, with a `step` [length, heads] and a negative `rate` [heads]."""
    starts = sequence.diff(prepend=sequence[:1]) != 0
    return scan(x * step[..., None], (step * rate).masked_fill(starts[:, None], -torch.inf), b, c, chunk)


def triton_scan(
    x: Tensor,
    step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    sequence: Tensor,
    chunk: int,
    dtype: torch.dtype,
) -> Tensor:
    """Compute the same with Mamba's Triton kernels, which multiply in `dtype`."""
    if "mamba_ssm" not in sys.modules and (package := find_spec("mamba_ssm")):
        # The package's `__init__` is not run, as it needs Mamba 1's CUDA kernels.
        sys.modules["mamba_ssm"] = module_from_spec(package)
    kernel = import_module("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    x, b, c = (values.to(dtype)[None] for values in (x, b, c))
    return kernel(x, step[None], rate, b, c, chunk, seq_idx=sequence[None])[0]


def scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, chunk: int) -> Tensor:
    """Return y[t] = state[t] · c[t], where state[t] = exp(log_decay[t]) × state[t − 1] + x[t] ⊗ b[t].

    `x` and `y` are [length, heads, size], `log_decay` is [length, heads], and `b` and `c` are
    [length, groups, state]. A `log_decay` of −∞ starts a new sequence. Within a chunk this is a masked
    attention, and only one state a chunk is carried on, so time and memory are linear in the length.
    """
    length, heads, _ = x.shape
    groups, chunk = b.shape[1], min(chunk, length)

    def in_chunks(values: Tensor) -> Tensor:
        """Turn [length, ...] into [chunks, groups, heads of a group or 1, chunk, size]."""
        values = pad(values, (0, 0, 0, 0, 0, -length % chunk))
        return values.unflatten(1, (groups, -1)).unflatten(0, (-1, chunk)).movedim(1, 3)

    x, log_decay, b, c = map(in_chunks, (x, log_decay[..., None], b, c))
    # Sums over each span. Differences of one running sum would lose digits, and could not hold −∞.
    later = torch.ones(chunk, chunk, dtype=torch.bool, device=x.device).tril(-1)
    decay = torch.where(later, log_decay, 0).cumsum(-2).exp().tril()
    since_start = log_decay.cumsum(-2).exp()

    added = b.mT @ (decay[..., -1, :, None] * x)
    states = [torch.zeros_like(added[0])]
    for kept, new in zip(since_start[:-1, ..., -1:, :].unbind(), added[:-1].unbind(), strict=True):
        states.append(kept * states[-1] + new)
    y = (decay * (c @ b.mT)) @ x + since_start * (c @ torch.stack(states))
    return y.movedim(3, 1).reshape(-1, heads, y.shape[-1])[:length]
