"""What `doctor` makes a GPU do: `python -m` this module, with a trial's name.

Each trial is a process of its own, as a broken library may crash it. It passes by ending with status 0.
"""

import os
import subprocess
import sys
import tempfile
from importlib import import_module

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention

from milepost.devices.toolkit import Toolkit, check_cudnn

_VLLM = """
import torch, vllm._custom_ops as ops
row = torch.full([1, 64], 3.0, device="cuda")
ops.rms_norm(found := torch.empty_like(row), row, torch.ones(64, device="cuda"), 1e-6)
assert (found - 1).abs().max() < 1e-3, "The kernel's result is wrong."
"""
_DOUBLE = """
#include <concepts>
#include <ranges>
#include <span>
__global__ void twice(float* values) { values[threadIdx.x] *= 2; }
void run(tvm::ffi::TensorView values) { twice<<<1, values.size(0)>>>(static_cast<float*>(values.data_ptr())); }
"""


def transformer_engine(device: str) -> None:
    """Run a fused norm, product and attention on two packed sequences, forward and backward, beside plain torch."""
    Toolkit.of().load_cudnn()
    layers = import_module("transformer_engine.pytorch")
    check_cudnn(import_module("transformer_engine_torch").get_cudnn_version())
    torch.manual_seed(0)
    project = layers.LayerNormLinear(
        256, 3 * 256, bias=False, normalization="RMSNorm", params_dtype=torch.bfloat16, device=device
    )
    attend = layers.DotProductAttention(4, 64, qkv_format="thd", attn_mask_type="padding_causal")
    row = torch.randn(192, 256).to(device, torch.bfloat16).requires_grad_()
    ends = torch.tensor([0, 64, 192], dtype=torch.int32, device=device)
    states = project(row).view(192, 3, 4, 64).transpose(0, 1).contiguous()
    found = attend(*states, cu_seqlens_q=ends, cu_seqlens_kv=ends, max_seqlen_q=128, max_seqlen_kv=128)

    plain = row.detach().cpu().float().requires_grad_()
    states = linear(rms_norm(plain, [256], eps=project.eps), project.weight.detach().cpu().float())
    sequences = states.view(192, 3, 4, 64).permute(1, 2, 0, 3).split([64, 128], 2)
    expected = torch.cat([scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in sequences], 1)
    expected = expected.transpose(0, 1).flatten(1)
    _compare("The layer's output", found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), x)[0] for y, x in ((found, row), (expected, plain)))
    _compare("The layer's gradient", *gradients)


@triton.jit  # type: ignore[untyped-decorator]
def _double(values, count: tl.constexpr):  # type: ignore[no-untyped-def]
    places = values + tl.arange(0, count)
    tl.store(places, 2 * tl.load(places))


def triton_kernel(device: str) -> None:
    """Compile and run a kernel with Triton, which needs a C compiler and Python's headers."""
    _double[(1,)](values := torch.ones(64, device=device), 64)
    _compare("The kernel's result", values, torch.full([64], 2.0))


def nvcc_kernel(device: str) -> None:
    """Compile and run a kernel as SGLang does, with ninja, nvcc and a compiler of C++20."""
    os.environ["TVM_FFI_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory() as folder:
        build = import_module("tvm_ffi.cpp").load_inline
        module = build(
            "trial",
            cuda_sources=_DOUBLE,
            functions="run",
            extra_cuda_cflags=["-std=c++20"],
            build_directory=folder,
        )
    module.run(values := torch.ones(64, device=device))
    _compare("The kernel's result", values, torch.full([64], 2.0))


def sglang(device: str) -> None:
    """Import SGLang's compiled kernels, and start a process with the library that frees a colocated engine's memory."""
    for name in ("sgl_kernel", "flashinfer"):
        import_module(name)
    with import_module("torch_memory_saver").configure_subprocess():
        subprocess.run([sys.executable, "-c", ""], check=True)


def deepep(device: str) -> None:
    for name in ("deep_ep", "deep_gemm"):
        import_module(name)


def vllm(device: str, python: str) -> None:
    """Run one of vLLM's compiled kernels, in vLLM's own environment."""
    environment = os.environ | Toolkit.of(python).variables(os.environ)
    if subprocess.call([python, "-P", "-c", _VLLM], env=environment):
        raise SystemExit(1)


def _compare(what: str, found: Tensor, expected: Tensor) -> None:
    error = float((found.detach().cpu() - expected.detach()).norm() / expected.detach().norm())
    if not error < 0.03:  # bf16 rounds by about 0.005.
        raise SystemExit(f"{what} is off by {error:.1%}.")


if __name__ == "__main__":
    globals()[sys.argv[1]]("cuda", *sys.argv[2:])
