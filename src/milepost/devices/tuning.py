"""Settings of a process that computes on the CPU."""

import ctypes
import os

import torch

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def tune_cpu(threads: int) -> None:
    """Set the threads, and have glibc keep freed tensors, so that the next are not faulted in anew."""
    torch.set_num_threads(threads)
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 << 20)
    mallopt(_TRIM_THRESHOLD, 512 << 20)
    mallopt(_TOP_PAD, 64 << 20)


def share_heap() -> None:
    """Prepare a process in which the trainer and the engine take turns. Call this before it makes a tensor.

    They run on different threads, and with a heap each, neither could use what the other has freed.
    """
    ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # A large new tensor then costs few page faults.


def give_back_memory() -> None:
    """Hand freed memory back to the kernel, for when the next tensors cannot reuse it."""
    ctypes.CDLL(None).malloc_trim(0)
