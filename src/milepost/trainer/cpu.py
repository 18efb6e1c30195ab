"""Lets Megatron-Core run on a CPU, by answering the CUDA calls that it makes unconditionally.

`install` changes torch for the whole process, so it is called only in a rank that has no GPU, and
before Megatron is imported.
"""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.utils._device

from milepost.devices.products import use_fast_products

_CPU = torch.device("cpu")
_replace: Callable[[Any, str, Any], None] = setattr


@functools.cache
def install() -> None:
    # In the GPU environment Megatron would take its optimiser's kernels, or fail to load the driver.
    sys.modules.setdefault("transformer_engine", None)  # type: ignore[arg-type]
    # Megatron's `jit_fuser` is `torch.compile`, which imports its compiler even when that is disabled.
    _replace(torch, "compile", lambda function=None, **_: function or (lambda later: later))
    _answer_cuda_calls()
    _construct_on_cpu()
    _report_cuda_types_to_the_optimizer()
    _gather_unevenly()
    _patch_megatron()
    _skip_lone_collectives()
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
        use_fast_products()


class _Stream:
    """Stands for a stream and for an event. On a CPU all work is already in order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def _nothing(self, *args: Any, **kwargs: Any) -> None: ...

    wait = wait_stream = wait_event = record = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def _answer_cuda_calls() -> None:
    stream = _Stream()
    answers = {
        "is_available": lambda: False,  # On a node with GPUs, kernels would be chosen for them.
        "current_device": lambda: _CPU,
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": lambda *_: stream,
        "default_stream": lambda *_: stream,
        "stream": lambda _: contextlib.nullcontext(),
        "synchronize": lambda *_: None,
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    }
    for name, answer in answers.items():
        _replace(torch.cuda, name, answer)
    _replace(torch.cuda.random, "get_rng_state", answers["get_rng_state"])
    _replace(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)


def _construct_on_cpu() -> None:
    # torch caches this list of constructors. Were it to cache our wrappers, `torch.device("meta")`
    # would stop working, and transformers in the same process would get a garbage rotary table.
    torch.utils._device._device_constructors()

    def on_cpu(construct: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def wrapper(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = _CPU
            return construct(*args, **kwargs)

        return wrapper

    for name in ("tensor", "zeros", "ones", "empty", "empty_like"):
        _replace(torch, name, on_cpu(getattr(torch, name)))


def _report_cuda_types_to_the_optimizer() -> None:
    """Make `tensor.type()` name CUDA's types for the optimiser, which sorts parameters by them."""
    real = torch.Tensor.type

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = real(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(answer, str) and caller.startswith("megatron.core.optimizer"):
            return answer.replace("torch.", "torch.cuda.")
        return answer

    _replace(torch.Tensor, "type", type_)


def _gather_unevenly() -> None:
    """Expert TP gathers and scatters parts of different sizes, which NCCL can do and gloo cannot."""
    all_gather, reduce_scatter = dist.all_gather, dist.reduce_scatter

    def gather(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, **options: Any) -> Any:
        if all(part.shape == own.shape for part in parts):
            return all_gather(parts, own, group, **options)
        parts[dist.get_rank(group)].copy_(own)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)
        return None

    def scatter(own: torch.Tensor, parts: list[torch.Tensor], group: Any = None, **options: Any) -> Any:
        if all(part.shape == own.shape for part in parts):
            return reduce_scatter(own, parts, group=group, **options)
        whole = torch.cat(parts)
        dist.all_reduce(whole, group=group)
        own.copy_(whole.split([len(part) for part in parts])[dist.get_rank(group)])
        return None

    _replace(dist, "all_gather", gather)
    _replace(dist, "reduce_scatter", scatter)


def _patch_megatron() -> None:
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    # With one generator for both, it would warn for every layer that Bridge's LoRA initialises.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)

    # All-to-all wants its split sizes as numbers, which Megatron makes only of CUDA tensors.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **_: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )

    # The offloading optimiser makes host copies only of parameters that say they are on a GPU.
    group_parameters = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def group_as_on_gpu(optimizer: Any, fraction: float) -> Any:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        with (
            patch.object(torch.Tensor, "is_cuda", property(lambda tensor: id(tensor) in own)),
            patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        ):
            return group_parameters(optimizer, fraction)

    HybridDeviceOptimizer._get_sub_optimizer_param_groups = group_as_on_gpu


def _skip_lone_collectives() -> None:
    """Skip the collectives of a rank with no data-parallel peer. gloo would copy its buffers several times."""
    from megatron.core.distributed import param_and_grad_buffer

    def unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(output: torch.Tensor, given: torch.Tensor, *, group: Any, **options: Any) -> Any:
            if group.size() == 1 and output.data_ptr() == given.data_ptr():
                return None
            return collective(output, given, group=group, **options)

        return wrapper

    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        _replace(param_and_grad_buffer, name, unless_alone(getattr(param_and_grad_buffer, name)))
