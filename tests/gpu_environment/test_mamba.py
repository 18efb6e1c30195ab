"""Mamba's Triton scan: interpreted on a CPU for its values, and compiled for Hopper at Nemotron-3-Nano's sizes."""

import contextlib

import torch

from milepost.families.nemotron.scan import torch_scan, triton_scan
from tests.gpu_environment.kernels import in_a_process, relative_errors


def results(scan, lengths, heads, size, groups, state, chunk, dtype, device):
    """Return a scan's output on a packed row, and the gradient of each of its inputs."""
    torch.manual_seed(0)
    length = sum(lengths)
    x, weights = torch.randn(2, length, heads, size)
    b, c = torch.randn(2, length, groups, state)
    inputs = (x, torch.rand(length, heads) / 4, -torch.rand(heads), b, c)
    inputs = [each.to(device).requires_grad_() for each in inputs]
    sequence = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
    y = scan(*inputs, sequence.to(device), chunk, dtype)
    return [y.detach(), *torch.autograd.grad(y, inputs, weights.to(y))]


def interpreted():
    from tests.gpu_environment.h100 import PROPERTIES

    torch.cuda.device, torch.cuda.get_device_properties = contextlib.nullcontext, lambda _: PROPERTIES
    sizes = (70, 1, 7, 18, 45), 4, 16, 2, 16, 32, torch.float32, "cpu"
    return relative_errors(results(triton_scan, *sizes), results(torch_scan, *sizes))


def compiled():
    from tests.gpu_environment import h100

    h100.install()
    results(triton_scan, (300, 212), 64, 64, 8, 128, 128, torch.bfloat16, "cuda")
    return sorted(h100.kernels["triton"])


def test_the_kernels_give_the_torch_scans_values_and_gradients():
    errors = in_a_process(interpreted, TRITON_INTERPRET="1")
    print(errors)
    assert len(errors) == 6 and all(error < 1e-5 for error in errors)


def test_the_kernels_of_both_passes_compile():
    assert {"_chunk_scan_fwd_kernel", "_chunk_scan_chunk_state_bwd_dx_kernel"} <= {*in_a_process(compiled)}
