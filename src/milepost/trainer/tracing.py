"""Profiling on one rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ExecutionTraceObserver, profile

from milepost.errors import UserError


@contextmanager
def traced(host: Path, device: Path) -> Iterator[None]:
    """Write torch's execution trace, the graph of operators, to `host`, and Kineto's timeline to `device`."""
    observer = ExecutionTraceObserver().register_callback(str(host))
    with profile(record_shapes=True, execution_trace_observer=observer) as profiler:
        yield
    profiler.export_chrome_trace(str(device))


@contextmanager
def nsys_range(device: torch.device) -> Iterator[None]:
    """Mark what `nsys profile --capture-range=cudaProfilerApi` records, with an NVTX range for each operator."""
    if device.type != "cuda":
        raise UserError("profile.tool is nsys, which needs GPUs. Set it to torch.")
    with torch.cuda.profiler.profile(), torch.autograd.profiler.emit_nvtx(record_shapes=True):
        yield
