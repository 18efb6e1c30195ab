"""All that differs between a CPU, an NVIDIA GPU and an Ascend NPU. torch is imported only when needed."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milepost.devices.toolkit import Toolkit, kernel_caches
from milepost.errors import UserError
from milepost.network.addresses import interface_of

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Device:
    name: str
    """As torch and `cluster.device` call it."""
    resource: str
    """As Ray and people call it."""
    backend: str
    visible: str = ""
    """The variable that lists the devices which a process may use."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """For every process that joins a collective."""
    trainer_environment: Mapping[str, str] = field(default_factory=dict)
    graph_sizes: tuple[int, ...] = ()
    """Where there are any, vLLM captures graphs only for decoding, by default at these batch sizes."""

    def count(self) -> int:
        """Count the devices of this kind on this machine."""
        if self is NPU and not _torch_npu_imports():
            return 0
        return import_module("torch").get_device_module(self.name).device_count()

    def network(self, address: str) -> dict[str, str]:
        """Return the variables that keep collectives on the interface of this address."""
        interface = interface_of(address)
        exactly = {} if self is CPU else {f"{self.backend.upper()}_SOCKET_IFNAME": f"={interface}"}
        return {"GLOO_SOCKET_IFNAME": interface, **exactly, **self.environment}

    def variables(self, address: str, python: str = sys.executable) -> dict[str, str]:
        """Return the whole environment of a process that computes on this kind of device with this Python."""
        inherited = {**self.network(address), **(kernel_caches() if self is CUDA else {}), **os.environ}
        return inherited | (Toolkit.of(python).variables(inherited) if self is CUDA else {})

    def only(self, indices: Iterable[int]) -> dict[str, str]:
        """Return the variables that leave a child process these of our devices."""
        if self is CPU:
            return {each.visible: "" for each in ACCELERATORS}
        ours = os.environ.get(self.visible)
        return {self.visible: ",".join(ours.split(",")[i] if ours else str(i) for i in indices)}

    def attach(self, index: int, address: str, *, trainer: bool = False) -> "torch.device":
        """Make this process one that computes on a device. The user's own variables stay."""
        import torch

        os.environ.update({**(self.trainer_environment if trainer else {}), **self.variables(address)})
        if self is CPU:
            return torch.device("cpu")
        if self is CUDA:
            Toolkit.of().load_cudnn()
        if self is NPU:
            import_module("torch_npu")
            if trainer:
                _let_megatron_take_npus_for_gpus()
        torch.get_device_module(self.name).set_device(index)
        return torch.device(self.name, index)


def nccl_memory(gpus: Path = Path("/proc/driver/nvidia/gpus")) -> dict[str, str]:
    """Return the setting of NCCL on which the trainer and SGLang must agree, or they cannot form a group.

    NVLink between nodes needs it on. Elsewhere SGLang turns it off.
    """
    fabric = any(re.search("GB[23]00", file.read_text()) for file in gpus.glob("*/information"))
    return {"NCCL_CUMEM_ENABLE": os.environ.get("NCCL_CUMEM_ENABLE", str(int(fabric)))}


CPU = Device("cpu", "CPU", "gloo")
CUDA = Device(
    "cuda",
    "GPU",
    "nccl",
    "CUDA_VISIBLE_DEVICES",
    trainer_environment={"CUDA_DEVICE_MAX_CONNECTIONS": "1", **nccl_memory()},
)
NPU = Device(
    "npu",
    "NPU",
    "hccl",
    "ASCEND_RT_VISIBLE_DEVICES",
    # With ranges, a trainer's rank and an engine's can share a device without fighting for HCCL's one port.
    environment={
        "HCCL_CONNECT_TIMEOUT": "1500",
        "HCCL_HOST_SOCKET_PORT_RANGE": "60000-60050",
        "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050",
    },
    graph_sizes=(8, 16, 32, 64, 128),
)
ACCELERATORS = (CUDA, NPU)
DEVICES = {device.name: device for device in (CPU, *ACCELERATORS)}

RAY_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}
"""Milepost tells each actor its NPUs itself."""


def accelerator(asked: str) -> Device:
    """Return the kind of accelerator to look for, given `cluster.device`."""
    return NPU if asked == "npu" or (asked == "auto" and _torch_npu_imports()) else CUDA


def choose_device(asked: str, gpus: int, needed: int) -> str:
    """Return the kind of device to use, or refuse if there are too few.

    `gpus` is how many there are of `accelerator(asked)`.
    """
    if asked == "cpu" or (asked == "auto" and not gpus):
        return "cpu"
    kind = accelerator(asked)
    if kind is NPU and not _torch_npu_imports():
        raise UserError("cluster.device is npu, and torch_npu does not import. Install it, and load CANN.")
    if gpus < needed:
        raise UserError(
            f"The recipe needs {needed} {kind.resource}s and there are {gpus}. Lower cluster.nodes, "
            "cluster.devices or rollout.nodes, use --profile slurm, or set cluster.device to cpu."
        )
    return kind.name


def _torch_npu_imports() -> bool:
    try:
        import_module("torch_npu")
    except (ImportError, OSError, RuntimeError):  # It may be installed where CANN is not.
        return False
    return True


def _let_megatron_take_npus_for_gpus() -> None:
    """Redirect `torch.cuda`, which Megatron calls by name, through torch_npu's own adapter.

    The adapter leaves `tensor.type()`, which the optimiser compares with "torch.cuda.FloatTensor".
    """
    import_module("torch_npu.contrib.transfer_to_npu")
    tensor = import_module("torch").Tensor
    own = tensor.type

    def type_as_on_a_gpu(self: Any, *arguments: Any, **options: Any) -> Any:
        answer = own(self, *arguments, **options)
        return answer.replace("torch.npu.", "torch.cuda.") if isinstance(answer, str) else answer

    tensor.type = type_as_on_a_gpu
