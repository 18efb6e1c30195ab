"""Makes this process a rank on a CPU that trains with Transformer Engine's layers."""

import enum
import functools
import inspect
import os
import re
import sys
import types
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import torch
import torch.distributed as dist

from milepost.trainer import cpu
from milepost.trainer.rank import import_trainer
from tests.emulation import kernels, permutation

PACKAGES = Path(sys.prefix) / "transformer-engine"
"""Its Python and what that imports, which `make test` installs beside the environment."""
_H100 = types.SimpleNamespace(
    name="H100", major=9, minor=0, multi_processor_count=132, total_memory=85 * 10**9
)
_COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
)


def install(as_kernel=torch.no_grad()):  # noqa: B008
    """Call this before Megatron is imported. `as_kernel` wraps each function that stands for a kernel."""
    sys.path.append(str(PACKAGES))
    os.environ |= {"NVTE_PROJECT_BUILDING": "1", "NVTE_TORCH_COMPILE": "0"}  # It then loads no CUDA library.
    _import_around(_compiled_module(as_kernel))
    triton = import_module("transformer_engine.pytorch.triton.permutation")
    for name, function in _public_functions(permutation):
        setattr(triton, name, as_kernel(function))
    _report_an_h100()
    core = import_trainer("cpu")
    _report_an_h100()  # The trainer has just denied it.
    _answer_further_cuda_calls()
    _behave_as_nccl()
    import_module("milepost.trainer.model").uses_transformer_engine = lambda device: True
    return core


def _public_functions(module):
    return [item for item in inspect.getmembers(module, inspect.isfunction) if not item[0].startswith("_")]


def _compiled_module(as_kernel):
    """Its enums get the members that Transformer Engine's Python names. A kernel that we lack fails when called."""
    source = "".join(file.read_text() for file in PACKAGES.glob("transformer_engine/pytorch/**/*.py"))
    module = types.ModuleType("transformer_engine_torch")
    module.__spec__ = ModuleSpec(module.__name__, None)
    members = {"NVTERoutingMapFormat": {"BYTEMAP", "BITMAP_U8"}}  # It names these through an alias.
    for name, member in re.findall(r"\b(NVTE_\w+|CommOverlapType|FP8[FB]wdTensors)\.(\w+)", source):
        members.setdefault(name, set()).add(member)
    vars(module).update({name: enum.IntEnum(name, sorted(found)) for name, found in members.items()})
    vars(module).update({name: as_kernel(function) for name, function in _public_functions(kernels)})
    module.DType, module.NVTE_Fused_Attn_Backend = kernels.DType, kernels.NVTE_Fused_Attn_Backend

    @functools.cache
    def absent(name):
        if name.startswith("__"):
            raise AttributeError(name)

        def fail(*_, **__):
            raise AssertionError(f"Transformer Engine's {name} is not emulated.")

        return type(name, (), {"__init__": fail})

    module.__getattr__, module.__all__ = absent, sorted(set(re.findall(r"\bt?ext?\.([a-zA-Z]\w*)", source)))
    return module


def _import_around(compiled):
    """The package's own `__init__` would load the compiled module, so it runs last."""
    spec = find_spec("transformer_engine")
    sys.modules |= {compiled.__name__: compiled, spec.name: module_from_spec(spec), f"{spec.name}.jax": None}
    import_module("transformer_engine.common").load_framework_extension = lambda framework: None
    spec.loader.exec_module(sys.modules[spec.name])


def _asked_by_transformer_engine(*_):
    return sys._getframe(1).f_globals.get("__name__", "").startswith("transformer_engine")


def _report_an_h100():
    torch.cuda.get_device_properties = lambda *_: _H100
    torch.cuda.get_device_capability = lambda *_: (_H100.major, _H100.minor)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.is_available = _asked_by_transformer_engine


def _answer_further_cuda_calls():
    def on_cpu(function):
        def wrapper(*arguments, **options):
            if "cuda" in str(options.get("device")):
                options["device"] = "cpu"
            return function(*arguments, **options)

        return wrapper

    for name in ("arange", "full", "full_like", "ones_like", "zeros_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    torch.Tensor.is_cuda = property(_asked_by_transformer_engine)
    torch.Tensor.record_stream = lambda tensor, stream: None
    cpu._Stream.record_event = lambda stream, event=None: stream


def _behave_as_nccl():
    """NCCL refuses a tensor that is not contiguous, and lets a send be waited for twice. gloo does neither."""

    def strict(collective):
        def wrapper(*arguments, **options):
            tensors = filter(torch.is_tensor, (*arguments, *options.values()))
            assert all(tensor.is_contiguous() for tensor in tensors), (
                f"NCCL's {collective.__name__} would refuse"
            )
            return collective(*arguments, **options)

        return wrapper

    for name in _COLLECTIVES:
        setattr(dist, name, strict(getattr(dist, name)))
    ring = import_module("transformer_engine.pytorch.attention.dot_product_attention.context_parallel")
    start = ring.flash_attn_p2p_communicate

    def exchange_now(*arguments):
        for request in start(*arguments):
            request.wait()
        return []

    ring.flash_attn_p2p_communicate = exchange_now
