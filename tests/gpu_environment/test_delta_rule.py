"""The kernels of `fla` for Qwen3.5: interpreted on a CPU for their values, and compiled for Hopper."""

import torch
import triton

from tests.gpu_environment.kernels import in_a_process, relative_errors


def results(bounds, heads, size, dtype, device):
    """Return the output of Megatron's three calls on a packed row, and the gradient of each input."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    assert common.HAVE_FLA
    torch.manual_seed(0)
    length, bounds = bounds[-1], torch.tensor(bounds, dtype=torch.int32)
    x, weight = torch.randn(1, length, 3 * heads * size), torch.randn(3 * heads * size, 4)
    decay, rate = torch.rand(2, 1, length, heads)
    inputs = (x.to(dtype), weight.to(dtype), -decay / 4, rate.to(dtype))
    x, weight, log_decay, rate = inputs = [each.to(device).requires_grad_() for each in inputs]
    convolved, _ = gdn.causal_conv1d(x=x, weight=weight, activation="silu", cu_seqlens=bounds)
    query, key, value = (each.contiguous() for each in convolved.unflatten(-1, (3, heads, size)).unbind(2))
    y, _ = gdn.chunk_gated_delta_rule(
        common.l2norm(query), common.l2norm(key), value, g=log_decay, beta=rate, cu_seqlens=bounds
    )
    return [y.detach(), *torch.autograd.grad(y, inputs, torch.randn(y.shape).to(y))]


class Counter(int):
    """A loop's counter, which can be cast in a compiled kernel but not in Triton's interpreter."""

    def to(self, _):
        return self


def interpreted():
    from fla.ops.common import chunk_delta_h

    from milepost.families.qwen3_5.patches import without_kernels

    # The first block sizes win, and none is timed.
    triton.runtime.Autotuner._bench = lambda *_, **__: [1.0] * 3
    chunk_delta_h.range = lambda *bounds: map(Counter, range(*bounds))
    sizes = (0, 70, 71, 78, 141), 2, 16, torch.float32, "cpu"
    with_kernels = results(*sizes)
    without_kernels()
    return relative_errors(with_kernels, results(*sizes))


def compiled():
    from tests.gpu_environment import h100

    h100.install()
    results((0, 300, 512), 16, 128, torch.bfloat16, "cuda")
    return sorted(h100.kernels["triton"])


def test_the_kernels_give_the_torch_forms_values_and_gradients():
    errors = in_a_process(interpreted, TRITON_INTERPRET="1")
    print(errors)
    assert len(errors) == 5 and all(error < 1e-5 for error in errors)


def test_the_kernels_of_both_passes_compile():
    backward = {"causal_conv1d_bwd_kernel", "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"}
    assert {"chunk_fwd_kernel_o", *backward} <= {*in_a_process(compiled)}
