"""Lets an unmodified SGLang serve on a CPU without its compiled kernels."""

import multiprocessing
import os
import pkgutil
import sys
import types
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

_replace: Callable[[Any, str, Any], None] = setattr
_LIBRARY: list[Any] = []


def install(model_type: str) -> None:
    """Call this before SGLang is imported."""
    os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCH_COMPILE_DISABLE": "1"}
    # A CUDA build of torch brings NCCL, which SGLang would try to use between its ranks if it could load it.
    os.environ["SGLANG_NCCL_SO_PATH"] = os.devnull
    _start_quickly(model_type)
    for name in ("sgl_kernel", "sgl_kernel.kvcacheio"):
        sys.modules[name] = _AbsentKernels(name)
    # The weight checker calls these whatever the device.
    _replace(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    _replace(torch.cuda, "synchronize", lambda *_: None)
    _honour_seeds()
    if model_type == "deepseek_v3":  # Its latent attention takes seeds only with a backend on this list.
        from sglang.srt.arg_groups.choices import RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND

        RADIX_SUPPORTED_DETERMINISTIC_ATTENTION_BACKEND.append("torch_native")

    from sglang.srt.state_capturer.base import ALLOC_MEMORY_FUNCS

    # Routed experts are kept in pinned memory, which needs a GPU.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.zeros(shape, dtype=dtype)


class _AbsentKernels(types.ModuleType):
    """SGLang imports its kernels by name even where it calls none."""

    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"SGLang's kernel {name} is not available on a CPU.")

        return absent


def _start_quickly(model_type: str) -> None:
    """Import one model family and not hundreds, and import it once: children are forked."""
    spec = find_spec("sglang")
    assert spec is not None and spec.origin is not None
    families = {module.name for module in pkgutil.iter_modules([Path(spec.origin).parent / "srt" / "models"])}
    if (module := model_type.replace("deepseek_v3", "deepseek_v2")) in families:
        os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(families - {module})
    multiprocessing.set_start_method("fork", force=True)
    _replace(multiprocessing, "set_start_method", lambda *_, **__: None)


def _honour_seeds() -> None:
    """Seeds count only in deterministic mode, which wants a hash kernel and GPU matrix kernels."""
    library = torch.library.Library("sgl_kernel", "FRAGMENT")
    library.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
    library.impl("murmur_hash32_cpu", _hash, "CPU")
    _LIBRARY.append(library)

    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import DETERMINISTIC_ATTENTION_BACKEND_CHOICES

    DETERMINISTIC_ATTENTION_BACKEND_CHOICES.append("torch_native")
    ModelRunner.maybe_enable_batch_invariant_mode = lambda _: None


def _hash(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return 32 random bits for each word of each row, as a function of the row's seed and position."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    rows = [np.random.default_rng(key).integers(2**32, size=len(columns)) for key in keys]
    return torch.from_numpy(np.stack(rows))
