"""The programs and CUDA libraries of a Python environment, for the ranks and engines that run in it.

Nothing activates that environment on a node. Left alone, its packages would take the system's toolkit and cuDNN,
or find none.
"""

import ctypes
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from milepost.errors import UserError

OLDEST_CUDNN = 9_18_00
"""With an older one, packed rows under context parallelism can give NaN on Hopper."""
# The others need the first.
_CUDNN_PARTS = ("graph", "ops", "cnn", "adv", "engines_precompiled", "engines_runtime_compiled", "heuristic")
_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_JIT_CACHE_DIR": "sglang/jit",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "VLLM_CACHE_ROOT": "vllm",
}


@dataclass(frozen=True)
class Toolkit:
    scripts: Path
    """The folder of the environment's Python, which also has `ninja`."""
    nvidia: Path | None
    """The folder of NVIDIA's wheels, if it has any."""

    @classmethod
    def of(cls, python: str | Path = sys.executable) -> Self:
        """Find a Python's toolkit. The path is not resolved, as a virtual environment's Python is a link."""
        scripts = Path(python).absolute().parent
        return cls(scripts, max(scripts.parent.glob("lib/python3.*/site-packages/nvidia"), default=None))

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that put this environment first, before any toolkit that a site has loaded."""
        paths, homes = {"PATH": [self.scripts]}, {}
        if self.nvidia:
            paths["LD_LIBRARY_PATH"] = sorted(self.nvidia.glob("*/lib"))
            if (self.nvidia / "cudnn").is_dir():
                homes["CUDNN_HOME"] = str(self.nvidia / "cudnn")
            if ((cuda := self.nvidia / "cu13") / "bin" / "nvcc").is_file():
                homes["CUDA_HOME"] = str(cuda)
                paths["PATH"].append(cuda / "bin")
        return homes | {name: _in_front(first, inherited.get(name, "")) for name, first in paths.items()}

    def load_cudnn(self) -> None:
        """Load this environment's cuDNN into this process, for which it is too late to set `LD_LIBRARY_PATH`.

        Transformer Engine names these libraries without a path, and gets the ones that are loaded already.
        """
        for part in _CUDNN_PARTS if self.nvidia else ():
            if (library := Path(f"{self.nvidia}/cudnn/lib/libcudnn_{part}.so.9")).is_file():
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def kernel_caches() -> dict[str, str]:
    """Return the variables that keep compiled kernels on this node's own disk.

    By default they go into the home folder, where all nodes wait for one lock.
    """
    folder = Path(tempfile.gettempdir()) / f"milepost-kernels-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # Its owner could have us load any code.
        raise UserError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own on each node.")
    return {name: str(folder / part) for name, part in _CACHES.items()}


def check_cudnn(version: int) -> None:
    """Refuse a cuDNN that is too old. `version` is as cuDNN gives it, such as 92000 for 9.20."""
    if version < OLDEST_CUDNN:
        raise UserError(
            f"Transformer Engine has loaded cuDNN {version // 10000}.{version // 100 % 100}, whose attention can "
            "give NaN on packed sequences. It needs 9.18 or later, which `make env-gpu` installs."
        )


def _in_front(folders: list[Path], path: str) -> str:
    return os.pathsep.join(dict.fromkeys([*map(str, folders), *filter(None, path.split(os.pathsep))]))
