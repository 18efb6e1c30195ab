"""Compiles the CPU kernels that a small Qwen3-MoE needs, from vLLM's source archive into its installed wheel.

The arguments are a `pylock.toml` that names the archive, and the folder that holds the wheel. vLLM's own build
would clone oneDNN and compile every kernel three times over. This one edits no source file. It uses AVX2 alone,
so that the same code runs on every processor.
"""

import hashlib
import importlib.util
import io
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

KERNELS = ("utils", "pos_encoding", "cpu_attn", "cpu_fused_moe")
HEAD_SIZES = [32]
TORCH = Path(sysconfig.get_path("platlib")) / "torch"
ABSENT = (
    'extern "C" void absent() { TORCH_CHECK(false, "tests/rollout/vllm_build.py leaves this kernel out."); }'
)


def fetch_sources(lock, folder):
    """Unpack the archive's C++. uv has found it on the index, but would not download it without building it."""
    [package] = tomllib.loads(lock.read_text())["packages"]
    with urllib.request.urlopen(package["sdist"]["url"], timeout=180) as reply:
        content = reply.read()
    if hashlib.sha256(content).hexdigest() != package["sdist"]["hashes"]["sha256"]:
        sys.exit("vLLM's source archive does not have the checksum that the index gives.")
    top = f"vllm-{package['version']}/csrc/"
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(folder, (item for item in archive if item.name.startswith(top)), filter="data")
    return folder / top


def choose_head_sizes(sources):
    """Run vLLM's generator of attention kernels for our sizes, and not for its twelve."""
    spec = importlib.util.spec_from_file_location("generator", sources / "cpu/generate_cpu_attn_dispatch.py")
    spec.loader.exec_module(generator := importlib.util.module_from_spec(spec))
    generator.HEAD_DIMS_32, generator.HEAD_DIMS_16 = HEAD_SIZES, []
    generator.main()


def compile_unit(sources, name, *flags):
    headers = [
        sources,
        TORCH / "include",
        TORCH / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    command = ["g++", "-std=c++20", "-O0", "-w", "-fPIC", "-fopenmp", "-DVLLM_NUMA_DISABLED", *flags]
    command += [f"-I{folder}" for folder in headers]
    subprocess.run([*command, "-c", sources / f"{name}.cpp", "-o", sources / f"{name}.o"], check=True)
    return sources / f"{name}.o"


def link(objects, library):
    """Link the library. The bindings name every kernel, and one that was left out raises when it is called."""
    command = ["g++", "-shared", "-fopenmp", *objects, "-o", library]
    command += [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    trial = subprocess.run(
        [*command, "-Wl,--no-undefined,--no-demangle"],
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
        text=True,
    )
    missing = set(re.findall(r"undefined reference to `(_Z\w+)'", trial.stderr))
    subprocess.run([*command, *(f"-Wl,--defsym={name}=absent" for name in sorted(missing))], check=True)


def build(lock, wheel):
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        sources = fetch_sources(lock, Path(folder))
        choose_head_sizes(sources)
        # This header hides torch's own, whose layers and optimisers are slow to read.
        (sources / "torch").mkdir()
        (sources / "torch/all.h").write_text("#include <torch/types.h>")
        # As one unit, the kernels read torch's headers once.
        lines = [*(f'#include "cpu/{name}.cpp"' for name in KERNELS), ABSENT]
        (sources / "kernels.cpp").write_text("\n".join(lines))
        kernels = pool.submit(compile_unit, sources, "kernels", "-mavx2", "-mf16c")
        # Without AVX2 the bindings leave out oneDNN, and vLLM then has torch multiply its matrices.
        bindings = pool.submit(compile_unit, sources, "cpu/torch_bindings")
        link([kernels.result(), bindings.result()], wheel / "vllm/_C.abi3.so")
    for name in ("_C_AVX2", "_C_AVX512"):  # vLLM imports one of the three names, by the processor.
        (wheel / f"vllm/{name}.abi3.so").symlink_to("_C.abi3.so")


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
