"""The programs and libraries that ranks and engines are given. `make check-gpu` shows that the real ones load."""

import os
import sys

import pytest

from milepost.cluster.host import Host
from milepost.devices.kinds import nccl_memory
from milepost.devices.toolkit import Toolkit, check_cudnn, kernel_caches
from milepost.errors import UserError


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A stand-in for `.venv-gpu`, on a node whose modules have loaded another toolkit."""
    nvidia = tmp_path / "env/lib/python3.12/site-packages/nvidia"
    for folder in (tmp_path / "env/bin", nvidia / "cu13/bin", nvidia / "cu13/lib", nvidia / "cudnn/lib"):
        folder.mkdir(parents=True)
    (nvidia / "cu13/bin/nvcc").touch()
    (python := tmp_path / "env/bin/python").symlink_to(sys.executable)
    monkeypatch.setenv("CUDA_HOME", "/site/cuda")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/site/cuda/lib")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return python, nvidia


def test_a_program_gets_the_toolkit_of_its_own_environment_first(environment, tmp_path, monkeypatch):
    (python, nvidia), host = environment, Host()
    monkeypatch.setenv("TRITON_CACHE_DIR", "/chosen")
    host.programs[host.start(["env", "-0"], {}, "127.0.0.1", tmp_path / "log", "cuda", str(python))].wait()
    found = dict(line.split("=", 1) for line in (tmp_path / "log").read_text().split("\0") if line)
    assert found["PATH"].split(":")[:2] == [str(python.parent), f"{nvidia}/cu13/bin"]
    assert found["LD_LIBRARY_PATH"] == f"{nvidia}/cu13/lib:{nvidia}/cudnn/lib:/site/cuda/lib"
    assert (found["CUDA_HOME"], found["CUDNN_HOME"]) == (f"{nvidia}/cu13", f"{nvidia}/cudnn")
    assert found["SGLANG_CACHE_DIR"].startswith(str(tmp_path)) and found["TRITON_CACHE_DIR"] == "/chosen"


def test_an_environment_without_a_toolkit_keeps_the_sites(environment):
    python, nvidia = environment
    (nvidia / "cu13/bin/nvcc").unlink()
    assert "CUDA_HOME" not in Toolkit.of(python).variables(os.environ)


def test_kernels_are_not_loaded_from_another_users_folder(environment, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid(): own + 1)  # noqa: B008
    with pytest.raises(UserError, match="belongs to another user"):
        kernel_caches()


def test_a_cudnn_that_can_give_nan_is_refused():
    check_cudnn(91800)
    with pytest.raises(UserError, match=r"cuDNN 9\.14.*9\.18 or later"):
        check_cudnn(91401)


@pytest.mark.parametrize(("model", "value"), [("NVIDIA H100 80GB HBM3", "0"), ("NVIDIA GB200", "1")])
def test_nccls_memory_is_what_sglang_would_choose(model, value, tmp_path):
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0" / "information").write_text(f"Model: \t\t {model}\n")
    assert nccl_memory(tmp_path) == {"NCCL_CUMEM_ENABLE": value}
