"""Makes a process believe that it has H100s. What it puts on them goes to the meta device.

Kernels that are compiled at run time are really compiled for Hopper, and loaded. No kernel is ever called.
"""

import contextlib
import os
import types
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import triton
import tvm_ffi.cpp.extension
from cutlass import cute
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

MEMORY = 81_559 << 20
PROPERTIES = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 << 10,
    warp_size=32,
    is_integrated=False,
    uuid="0",
)
META = torch.device("meta")
kernels = defaultdict(set)
"""The names of the kernels that would have run, by who supplies them."""
written = set()
"""The storages on the meta device that something was copied or computed into."""


def install():
    os.environ |= {
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "TORCH_COMPILE_DISABLE": "1",
    }
    _answer_cuda_calls()
    _fake_the_peers()
    _compile_triton_kernels()
    _load_modules_without_calling()
    _compile_cute_kernels()
    _OnMeta().__enter__()
    _WithoutValues().__enter__()


class _Stream:
    """Stands for a stream and for an event."""

    cuda_stream, device = 0, META

    def __init__(self, *_, **__): ...

    def __enter__(self): ...

    def __exit__(self, *_): ...

    def __getattr__(self, name):
        return lambda *_, **__: self


def _answer_cuda_calls():
    answers = {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_properties": PROPERTIES,
        "get_device_capability": (9, 0),
        "get_device_name": PROPERTIES.name,
        "mem_get_info": (MEMORY - (1 << 30), MEMORY),
        "is_current_stream_capturing": False,
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "stream": contextlib.nullcontext(),
        "get_memory_info": (MEMORY - (1 << 30), MEMORY),
        "memory_stats": {},
        **dict.fromkeys(
            ("current_device_index", "memory_reserved", "memory_allocated", "max_memory_allocated"), 0
        ),
        **dict.fromkeys(("set_device", "set_device_index", "set_stream", "synchronize", "_lazy_init")),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats")),
    }
    for module in (torch.cuda, torch.accelerator):
        for name in answers.keys() & vars(module):
            setattr(module, name, _answering(answers[name]))
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.StreamContext = torch.Stream = torch.Event = _Stream
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: None
    generator = MagicMock(get_state=lambda: torch.zeros(16, dtype=torch.uint8))
    torch.cuda.default_generators = defaultdict(lambda: generator)
    torch.cuda.cudart = _answering(MagicMock(cudaHostRegister=_answering(0)))
    torch.get_device_module = _answering(torch.cuda)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)


def _answering(answer):
    return lambda *_, **__: answer


def _fake_the_peers():
    initialize, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda *_, world_size, rank, **__: initialize(
        "fake", store=FakeStore(), world_size=world_size, rank=rank
    )
    dist.new_group = lambda ranks, **_: new_group(ranks, backend="fake")
    dist.all_gather_object = lambda found, own, **_: found.__setitem__(slice(None), [own] * len(found))
    dist.broadcast_object_list = dist.monitored_barrier = lambda *_, **__: None


def _compile_triton_kernels():
    driver = MagicMock(
        get_current_target=_answering(GPUTarget("cuda", 90, 32)), get_current_device=_answering(0)
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        kernels["triton"].add(kernel.fn.__name__)
        return run(kernel, *arguments, warmup=True, **options)

    triton.JITFunction.run = compile_only
    triton.runtime.Autotuner._bench = _answering([1.0] * 3)


def _load_modules_without_calling():
    """SGLang's, FlashInfer's and DeepGEMM's kernels are all loaded by this one function."""
    load = tvm_ffi.load_module
    tvm_ffi.load_module = tvm_ffi.cpp.extension.load_module = lambda path, *rest, **options: _Uncalled(
        load(path, *rest, **options), Path(path)
    )


def _compile_cute_kernels():
    describe = cute.runtime.from_dlpack

    def describe_on_host(tensor, *rest, **options):
        """DLPack has no meta device, and the compiler needs only a tensor's type and layout."""
        flat = torch.empty(tensor.untyped_storage().nbytes() + 256, dtype=torch.uint8, device="cpu")
        aligned = -flat.data_ptr() % 256 // tensor.itemsize  # As CUDA's allocations are.
        return describe(
            flat.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), aligned), *rest, **options
        )

    cute.compile, cute.runtime.from_dlpack = _CompileOnly(cute.compile), describe_on_host


class _CompileOnly:
    def __init__(self, compile_kernel):
        self.compile_kernel = compile_kernel

    def __getitem__(self, options):
        return _CompileOnly(self.compile_kernel[options])

    def __call__(self, kernel, *arguments, **options):
        self.compile_kernel(kernel, *arguments, **options)
        return lambda *_, **__: kernels["cute"].add(type(kernel).__name__)


class _Uncalled:
    def __init__(self, module, path):
        self.module, self.owner = module, "deep_gemm" if "deep_gemm" in path.parts else "nvcc"

    def __getattr__(self, name):
        getattr(self.module, name)

        def note(*arguments):
            kernels[self.owner].add(name)
            return arguments[0] if "tma_aligned" in name else None  # These only change a tensor's strides.

        return note

    __getitem__ = __getattr__


def _moved(value):
    on_gpu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return META if on_gpu else value


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = {name: value for name, value in (options or {}).items() if name != "pin_memory"}
        if (device := options.get("device")) is not None:
            options["device"] = META if isinstance(device, int) else _moved(device)
        if function in (torch.Tensor.pin_memory, torch.Tensor.record_stream):
            return arguments[0]
        if function is torch.Tensor.cuda:
            return arguments[0].to(META)
        if function is torch.Tensor.to:
            arguments = tuple(map(_moved, arguments))
        if function is torch.Tensor.tolist:
            arguments = (arguments[0].cpu(),)
        return function(*arguments, **options)


class _WithoutValues(TorchDispatchMode):
    """What is read back from a GPU is zeros."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options, aten = options or {}, torch.ops.aten
        if operator.__name__ == "get_cuda_view_from_cpu_tensor.default":  # vLLM's way to share pinned memory.
            return arguments[0].to(META)
        if not any(torch.is_tensor(leaf) and leaf.is_meta for leaf in tree_leaves((arguments, options))):
            return operator(*arguments, **options)
        if operator.namespace == "sgl_kernel":
            kernels["sgl_kernel"].add(operator.__name__.partition(".")[0])
            like = (
                arguments[0]
                if torch.is_tensor(arguments[0])
                else torch.empty(1, dtype=torch.int, device=META)
            )
            if operator.__name__ == "fwd.default":  # Attention's heads are as wide as its values.
                like = like.new_empty(*like.shape[:-1], arguments[2].shape[-1])
            results = [torch.empty_like(like)] * len(operator._schema.returns)  # Attention, and its schedule.
            return tuple(results) if len(results) > 1 else next(iter(results), None)
        if (
            operator.namespace == "sglang"
        ):  # Its own Python chooses a kernel, which its meta function would skip.
            with self, _OnMeta():
                return operator.redispatch(
                    torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments, **options
                )
        target = arguments[0] if operator is aten.copy_.default else options.get("out")
        if target is not None and target.is_meta:
            written.add(target.untyped_storage()._cdata)
        reads = operator is aten._local_scalar_dense.default or (
            operator is aten._to_copy.default and options.get("device", META) != META
        )
        if reads or (operator is aten.copy_.default and not arguments[0].is_meta):
            arguments = tree_map_only(torch.Tensor, _zeros_if_meta, arguments)
        return operator(*arguments, **options)


def _zeros_if_meta(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor
