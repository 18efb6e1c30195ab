import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"


@pytest.fixture(scope="session")
def site_libraries(tmp_path_factory):
    """The driver's stub, beside an old cuDNN and NCCL such as a site's modules or an image would bring."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "libcuda.so.1").symlink_to(NVIDIA / "cu13" / "lib" / "stubs" / "libcuda.so")
    source = 'extern "C" long cudnnGetVersion() { return 91400; }'
    for library in (*NVIDIA.glob("cudnn/lib/*"), *NVIDIA.glob("nccl/lib/*")):
        flags = ["-shared", "-x", "c++", "-", f"-Wl,-soname,{library.name}", "-o", folder / library.name]
        subprocess.run(["c++", *flags], input=source, text=True, check=True)
    return folder


@pytest.fixture(scope="session")
def new_disks(tmp_path_factory):
    """A home folder and a node's own disk, so that no kernel is found compiled."""
    home, scratch = map(tmp_path_factory.mktemp, ("home", "tmp"))
    yield {"HOME": home, "TMPDIR": scratch}
    assert not [*home.rglob("*.so"), *home.rglob("*.cubin")], "All nodes would share these, and their lock."


@pytest.fixture(autouse=True)
def bare_node(site_libraries, new_disks, monkeypatch):
    """A node has a driver and a C++ compiler. Nothing has activated our environment, and its toolkit is not ours."""
    assert Path(sys.prefix).name == ".venv-gpu", "Run these with `make check-gpu`."
    monkeypatch.setenv("PATH", os.pathsep.join(("/usr/bin", "/bin")))
    for name in ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDNN_HOME"):
        monkeypatch.setenv(name, str(site_libraries))
    for name, folder in new_disks.items():
        monkeypatch.setenv(name, str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
