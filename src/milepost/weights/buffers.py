"""Memory for slices. Left to malloc, they fragment its heaps, and a long run takes more than a short one."""

import mmap
import weakref

import torch
from torch import Tensor

_SMALLEST, _SIZE = 1 << 20, 32 << 20
_free: list[mmap.mmap] = []


def borrow(count: int, dtype: torch.dtype) -> Tensor:
    """Return an empty tensor, whose memory is used again once it and all views of it are gone."""
    if not _SMALLEST <= count * dtype.itemsize <= _SIZE:
        return torch.empty(count, dtype=dtype)
    try:
        memory = _free.pop()
    except IndexError:
        memory = mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE)  # Only the pages that are used count.
    view = memoryview(memory)
    weakref.finalize(view, _free.append, memory)
    return torch.frombuffer(view, dtype=dtype, count=count)
