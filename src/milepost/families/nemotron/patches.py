"""Lets Megatron's hybrid model run without Transformer Engine, and its mixer without Mamba's CUDA kernels.

The mixer itself stays Megatron's, and with it its tensor and context parallelism and its checkpoint keys.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.models.hybrid import hybrid_block
from megatron.core.ssm import mamba_context_parallel, mamba_mixer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus
from torch.utils.checkpoint import checkpoint

from milepost.families.nemotron.scan import convolve, torch_scan, triton_scan
from milepost.trainer.layers import LoneRMSNorm

HAVE_KERNELS = all(map(find_spec, ("mamba_ssm", "selective_scan_cuda", "causal_conv1d")))
"""Whether Megatron can call its fused kernel. `envs/gpu.lock` has only the part that is written in Triton."""


def without_transformer_engine() -> None:
    # No spec names the last norm.
    hybrid_block.TENorm = LoneRMSNorm
    # Megatron asks Transformer Engine where a packed row's tokens lie under context parallelism.
    mamba_context_parallel._undo_attention_load_balancing = lambda row, _, packed: packed.batch.in_order(row)
    mamba_context_parallel._redo_attention_load_balancing = lambda row, _, packed: packed.batch.by_rank(row)


def without_kernels() -> None:
    scan = triton_scan if torch.cuda.is_available() and find_spec("mamba_ssm") else torch_scan
    mamba_mixer.HAVE_MAMBA_SSM = True
    mamba_mixer.MAMBA_HAS_STATE_DTYPE = False
    mamba_mixer._check_mamba_sequence_packing_support = lambda **_: (True, None)
    # Like the kernel it keeps only its inputs for the backward pass. Its decays are several times their size.
    mamba_mixer.mamba_split_conv1d_scan_combined = partial(
        checkpoint, partial(_mix, scan), use_reentrant=False, preserve_rng_state=False
    )
    mamba_mixer.ExtendedRMSNorm = _GroupNorm


def _mix(
    scan: Callable[..., Tensor],
    projected: Tensor,
    weight: Tensor,
    bias: Tensor,
    step_bias: Tensor,
    rate: Tensor,
    *,
    D: Tensor,
    chunk_size: int,
    headdim: int,
    ngroups: int,
    seq_idx: Tensor,
    **_: Any,
) -> Tensor:
    """Do what the fused kernel does when Megatron calls it on one row. Like the kernel it clamps no step."""
    [row], [sequence] = projected.float(), seq_idx
    inner = len(rate) * headdim
    gate, convolved, step = row.split([inner, len(weight), len(rate)], -1)
    convolved = silu(convolve(convolved, weight.float(), bias.float(), sequence))
    x = convolved[:, :inner].unflatten(1, (-1, headdim))
    b, c = convolved[:, inner:].unflatten(1, (2, ngroups, -1)).unbind(1)
    y = scan(x, softplus(step + step_bias), rate, b, c, sequence, chunk_size, projected.dtype)
    y = y + D.float()[:, None] * x
    return (y.flatten(1) * silu(gate)).to(projected.dtype)[None]


class _GroupNorm(torch.nn.Module):
    """An RMS norm over each group's channels. Tensor parallelism splits the groups."""

    tp_group: Any

    def __init__(self, size: int, eps: float, group_size: int, device: Any, dtype: Any, **_: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size, device=device, dtype=dtype))
        self.eps, self.group_size = eps, group_size

    def forward(self, x: Tensor) -> Tensor:
        """Normalise, and keep only the input. The fp32 steps would take a quarter of the rank's memory."""
        return checkpoint(self._normalize, x, use_reentrant=False, preserve_rng_state=False)

    def _normalize(self, x: Tensor) -> Tensor:
        groups = rms_norm(x.float().unflatten(-1, (-1, self.group_size)), [self.group_size], eps=self.eps)
        return (groups.flatten(-2) * self.weight).to(x.dtype)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        return make_sharded_tensors_for_checkpoint(
            {"weight": self.weight},
            prefix,
            {"weight": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
