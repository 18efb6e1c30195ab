"""Matrix products on a CPU, where torch's own choice of kernel can be many times too slow."""

import functools
from pathlib import Path

import torch
from torch import Tensor

_LARGE = 1 << 24
"""Multiplications from which a call to oneDNN repays its set-up."""


@functools.cache
def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type to multiply in.

    A CPU without bf16 instructions multiplies in fp32. Those instructions add up in fp32 too.
    """
    emulated = dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.float32 if emulated else dtype


def by_onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return rows @ weight.T + bias."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@functools.cache
def use_fast_products() -> torch.library.Library:
    """Replace `mm` for the whole process, under autograd. The cache keeps the replacement alive."""
    # torch's default is MKL, which leaves AVX-512 unused on AMD's cores.
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    onednn = wide and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    library = torch.library.Library("aten", "IMPL")
    if onednn or product_dtype(torch.bfloat16) != torch.bfloat16:
        library.impl("mm", functools.partial(product, onednn=onednn), "CPU")
    return library


def product(left: Tensor, right: Tensor, *, onednn: bool) -> Tensor:
    dtype = left.dtype
    if dtype == right.dtype and left.numel() * right.shape[-1] >= _LARGE:
        left, right = left.to(product_dtype(dtype)), right.to(product_dtype(dtype))
        if onednn and left.dtype == torch.float32:
            return by_onednn(left, right.T).to(dtype)
    return torch.mm(left, right, out=left.new_empty(0)).to(dtype)  # With `out` it is another operator.
