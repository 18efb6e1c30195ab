"""What a rank of the trainer imports and loads."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.gpu_environment.conftest import NVIDIA

RANK = """
import datetime, json, sys
import psutil, torch
torch.cuda.set_device = lambda index: None
from milepost.trainer.rank import Rank
Rank(sys.argv[1], 0, "127.0.0.1", 1, datetime.timedelta(minutes=1))
from megatron.core import optimizer
from megatron.core.extensions import transformer_engine
import milepost.rollout.local.engine
compiled = sys.modules.get("transformer_engine_torch")
print(json.dumps({
    "adam": optimizer.Adam.__module__.partition(".")[0],
    "fused": bool(transformer_engine.HAVE_TE and transformer_engine.fused_apply_rotary_pos_emb_thd),
    "cudnn": compiled and compiled.get_cudnn_version(),
    "nccl": torch.cuda.nccl.version(),
    "libraries": [each.path for each in psutil.Process().memory_maps()],
    "deep_ep": any(name.startswith("deep_ep.") for name in sys.modules),
}))
"""


def as_a_rank(device):
    done = subprocess.run([sys.executable, "-c", RANK, device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def numbers(package):
    return [int(part) for part in version(package).split(".")[:3]]


def test_a_rank_has_transformer_engine_on_the_locked_cudnn_and_nccl():
    found = as_a_rank("cuda")
    assert found["fused"] and found["adam"] == "transformer_engine"
    major, minor, patch = numbers("nvidia-cudnn-cu13")
    assert (found["cudnn"], found["nccl"]) == (
        10000 * major + 100 * minor + patch,
        numbers("nvidia-nccl-cu13"),
    )
    for kind, count in (
        ("libcudnn", 8),
        ("libnccl", 1),
        ("libcudart.so", 1),
        ("libnvrtc.", 1),
        ("libcublas", 2),
    ):
        paths = [Path(path) for path in found["libraries"] if Path(path).name.startswith(kind)]
        assert len(paths) == count and all(path.is_relative_to(NVIDIA.resolve()) for path in paths), paths
    assert not found["deep_ep"]


def test_a_rank_on_a_cpu_needs_no_driver(monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    found = as_a_rank("cpu")
    assert not found["fused"] and found["adam"] == "torch"


@pytest.mark.parametrize(
    ("trial", "ending"),
    [
        ("triton_kernel", "is off by 100.0%."),
        ("nvcc_kernel", "is off by 100.0%."),
        ("sglang", None),
        ("deepep", None),
    ],
)
def test_doctors_trials_get_as_far_as_they_can_without_a_gpu(trial, ending):
    """A kernel compiles and loads, is never called, and so gives the wrong result."""
    from milepost.devices.kinds import CUDA

    program = "from tests.gpu_environment import h100; h100.install(); from milepost.doctor import trials; "
    command = [sys.executable, "-c", f"{program}trials.{trial}('cuda')"]
    done = subprocess.run(command, env=CUDA.variables("127.0.0.1"), capture_output=True, text=True)
    assert done.stderr.strip().endswith(ending) if ending else done.returncode == 0, done.stderr[-4000:]
