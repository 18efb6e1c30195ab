"""Qwen3.5's delta-rule layers for the local engine, as the recurrence that defines them."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus

from milepost.rollout.local.cache import Pair, recur_with


def prepare(model_type: str) -> None:
    """Keep transformers from the kernels of `fla`, which it would call even for a model on a CPU."""
    name = model_type.removesuffix("_text")
    kernels = ("FusedRMSNormGated", "chunk_gated_delta_rule", "causal_conv1d_fn")
    vars(import_module(f"transformers.models.{name}.modeling_{name}")).update(dict.fromkeys(kernels))


def adapt(model: Any) -> None:
    for layer in model.model.layers:
        if layer.layer_type == "linear_attention":
            recur_with(layer.linear_attn, _scan)


def _scan(mixer: Any, hidden: Tensor, past: Pair | None) -> tuple[Tensor, Pair]:
    """Turn [rows, new, hidden] into the same, and return that with the last inputs and the state."""
    inputs, heads = mixer.in_proj_qkv(hidden).float().mT, mixer.num_v_heads
    window, state = past or (
        inputs.new_zeros(len(hidden), mixer.conv_dim, mixer.conv_kernel_size),
        inputs.new_zeros(len(hidden), heads, mixer.head_k_dim, mixer.head_v_dim),
    )
    window = torch.cat((window[..., 1:], inputs), -1)
    convolved = silu(conv1d(window, mixer.conv1d.weight.float(), groups=mixer.conv_dim)).mT
    values = convolved[..., 2 * mixer.key_dim :].unflatten(-1, (heads, 1, -1))
    both = convolved[..., : 2 * mixer.key_dim].unflatten(-1, (-1, 1, mixer.head_k_dim))
    both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(heads // mixer.num_k_heads, 2).chunk(2, 2)
    rates = mixer.in_proj_b(hidden).float().sigmoid()[..., None, None]
    steps = softplus(mixer.in_proj_a(hidden).float() + mixer.dt_bias)
    decays = (-mixer.A_log.float().exp() * steps).exp()[..., None, None]
    outputs = []
    for token in range(hidden.shape[1]):
        state = state * decays[:, token]
        state.addcmul_(keys[:, token].mT, rates[:, token] * (values[:, token] - keys[:, token] @ state))
        outputs.append((queries[:, token] @ state)[:, :, 0] * mixer.head_k_dim**-0.5)
    result, gate = (
        torch.stack(outputs, 1).to(hidden.dtype),
        mixer.in_proj_z(hidden).unflatten(-1, (heads, -1)),
    )
    return mixer.out_proj(mixer.norm(result, gate).flatten(2)), (
        window[..., -mixer.conv_kernel_size :],
        state,
    )
