"""A stand-in for DeepEP's buffer, which needs real GPUs. It returns tensors of the shapes that DeepEP's would have."""

from unittest.mock import MagicMock

import deep_ep
import torch


class Buffer(deep_ep.Buffer):
    """Only what would touch a device is replaced, so DeepEP itself still sizes its buffers."""

    def __init__(self, group, *_, low_latency_mode, **__):
        self.group_size, self.low_latency_mode = group.size(), low_latency_mode

    @staticmethod
    def capture():
        return MagicMock()

    def clean_low_latency_buffer(self, *_): ...

    def get_dispatch_layout(self, chosen, experts, **_):
        self.own_experts = experts // self.group_size
        return None, None, None, None, MagicMock()

    def dispatch(self, x, *, topk_idx, topk_weights, expert_alignment, **_):
        return x, topk_idx, topk_weights, [expert_alignment] * self.own_experts, None, MagicMock()

    def combine(self, x, *_, **__):
        return x, None, MagicMock()

    def low_latency_dispatch(self, x, chosen, most_tokens, experts, *, use_fp8, **_):
        assert len(x) <= most_tokens, f"DeepEP was set up for {most_tokens} tokens a rank, and got {len(x)}"
        shape = (experts // self.group_size, most_tokens * self.group_size, x.shape[1])
        received = x.new_empty(shape)
        if use_fp8:
            scales = x.new_empty(shape[0], shape[2] // 128, shape[1], dtype=torch.float32).mT
            received = received.to(torch.float8_e4m3fn), scales
        return received, x.new_empty(shape[0], dtype=torch.int32), None, MagicMock(), MagicMock()

    def low_latency_combine(self, x, topk_idx, **_):
        return x.new_empty(len(topk_idx), x.shape[-1]), MagicMock(), MagicMock()
