"""Nemotron-H's Mamba layers for the local engine, as the recurrence that defines them.

transformers' own fallback cannot serve. It clamps the step, which the kernels and the trainer do not; its
result changes with `chunk_size`; padding leaks into its state; and it reads one new token at a time at most.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from milepost.rollout.local.cache import Pair, recur_with


def adapt(model: Any) -> None:
    for block in model.model.layers:
        if block.block_type == "mamba":
            recur_with(block.mixer, _scan)


def _scan(mixer: Any, hidden: Tensor, past: Pair | None) -> tuple[Tensor, Pair]:
    """Turn [rows, new, hidden] into the same, and return that with the last inputs and the state."""
    rows, new, _ = hidden.shape
    groups, inner = mixer.n_groups, mixer.intermediate_size
    heads = (groups, mixer.num_heads // groups, 1, 1)
    gate, inputs, steps = mixer.in_proj(hidden).float().split([inner, mixer.conv_dim, mixer.num_heads], -1)
    steps = softplus(steps + mixer.dt_bias).view(rows, new, *heads)
    rate, skip = -mixer.A_log.float().exp().view(heads), mixer.D.float().view(heads)
    window, state = past or (
        inputs.new_zeros(rows, mixer.conv_dim, mixer.conv_kernel_size),
        inputs.new_zeros(rows, *heads[:2], mixer.head_dim, mixer.ssm_state_size),
    )
    outputs = []
    for token, step in zip(inputs.unbind(1), steps.unbind(1), strict=True):
        window = torch.cat((window[..., 1:], token[..., None]), -1)
        convolved = silu((window * mixer.conv1d.weight[:, 0]).sum(-1) + mixer.conv1d.bias)
        x = convolved[:, :inner].view(rows, *heads[:2], -1, 1)
        b, c = convolved[:, inner:].view(rows, 2, groups, 1, 1, -1).unbind(1)
        state = (state * (step * rate).exp()).addcmul_(step * x, b)
        outputs.append((state @ c.mT + skip * x).flatten(1))
    return mixer.out_proj(mixer.norm(torch.stack(outputs, 1), gate).to(hidden.dtype)), (window, state)
