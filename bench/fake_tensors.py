"""Fake tensors that let a rank of any size take a step on a laptop, and the count of their bytes.

A large tensor gets addresses and no memory: operators work out its shape and never touch it, so it reads as zeros.
Small tensors and tensors of indices are real. torch's own `FakeTensorMode` has no values at all, so it cannot route
tokens to experts.
"""

import mmap
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

_NO_RESERVE = 0x4000
_aten = torch.ops.aten
_REAL = (
    _aten._unsafe_view.default,
    _aten._local_scalar_dense.default,
    _aten.nonzero.default,
    _aten.repeat_interleave.Tensor,
)
"""Operators that only make a view, or whose result's shape depends on values."""


def is_fake(tensor):
    return tensor.numel() > (1 << 16 if tensor.is_floating_point() else 1 << 23)


class FakeTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes, self.peak = Counter(), Counter()
        """By place, which is `device` or `host`."""
        self.place, self.kernels = "device", 0

    @contextmanager
    def on_host(self):
        self.place = "host"
        try:
            yield
        finally:
            self.place = "device"

    @contextmanager
    def as_one_kernel(self):
        """A real kernel allocates only its results, so what its emulation holds meanwhile makes no peak."""
        self.kernels += 1
        try:
            with (
                nullcontext() if _get_current_dispatch_mode() else self
            ):  # A custom operator has left the mode.
                yield
        finally:
            self.kernels -= 1
            self._note_peak()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operator.decompose(*arguments, **options)
        if operator.is_view or operator.namespace not in ("aten", "c10d") or operator in _REAL:
            return operator(*arguments, **options)
        given = [leaf for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf)]
        large = any(map(is_fake, given))
        if operator.namespace == "c10d":
            return operator(*_with_nothing_to_send(operator, arguments) if large else arguments, **options)
        if operator._schema.is_mutable:
            if not large or torch.Tag.inplace_view in operator.tags:
                return operator(*arguments, **options)
            return options.get("out", arguments[0]) if operator._schema.returns else None
        shapes, named = tree_map_only(torch.Tensor, _on_meta, (arguments, options))
        results = operator(*shapes, **named | ({"device": "meta"} if "device" in named else {}))
        if not large and not any(is_fake(leaf) for leaf in tree_leaves(results) if torch.is_tensor(leaf)):
            return operator(*arguments, **options)
        return tree_map_only(torch.Tensor, self._allocate, results)

    def _allocate(self, like):
        if not is_fake(like):
            return torch.zeros_like(like, device="cpu")
        size = like.untyped_storage().nbytes()
        addresses = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        self.bytes[self.place] += size
        weakref.finalize(addresses, self.bytes.subtract, {self.place: size})
        self._note_peak()
        storage = torch.frombuffer(addresses, dtype=like.dtype).untyped_storage()
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def _note_peak(self):
        if not self.kernels:
            self.peak |= self.bytes


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _with_nothing_to_send(collective, arguments):
    """The fake process group would copy what it gathers."""
    if collective is torch.ops.c10d.alltoall_base_.default:
        arguments = (*arguments[:3], [], [], *arguments[5:])
    return tree_map_only(torch.Tensor, lambda _: torch.zeros(0), arguments)
