"""What is told to Ray and to the processes on NPUs. Ray is real, and is given NPUs that are only numbers."""

import os
import sys
import types
from unittest.mock import patch

import pytest

from milepost.cluster.placement import Placement
from milepost.cluster.session import open_nodes
from milepost.devices.kinds import CUDA, NPU, Device, choose_device
from milepost.errors import UserError
from milepost.launch.site import Site


@pytest.fixture
def torch_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))


def test_npus_are_taken_when_torch_npu_imports_unless_the_recipe_says_otherwise(torch_npu):
    assert [choose_device(asked, 8, 8) for asked in ("auto", "npu", "cuda", "cpu")] == [
        "npu",
        "npu",
        "cuda",
        "cpu",
    ]
    with pytest.raises(UserError, match="needs 16 NPUs and there are 8"):
        choose_device("auto", 8, 16)


def test_without_torch_npu_there_are_none():
    assert choose_device("auto", 8, 8) == "cuda"
    with pytest.raises(UserError, match="torch_npu does not import"):
        choose_device("npu", NPU.count(), 1)


def test_an_engine_gets_its_share_of_the_devices_that_the_job_has(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert CUDA.only([2, 3]) == {"CUDA_VISIBLE_DEVICES": "6,7"}
    assert NPU.only([2, 3]) == {"ASCEND_RT_VISIBLE_DEVICES": "2,3"}


def test_slurm_may_call_them_something_else():
    assert Site(gres="npu").launched_job(8, 16)["gres"] == "npu:16"


@pytest.mark.slow
def test_each_node_of_rays_gets_npus_of_its_own_and_hccls_settings(torch_npu, tmp_path):
    with (
        patch.dict(os.environ),
        patch.object(Device, "count", return_value=12),
        open_nodes(Placement(2, 6, [], []), "auto", tmp_path) as nodes,
    ):
        assert nodes.device == "npu"
        shares = [node.host.submit("only", "npu", range(6)).result()[NPU.visible] for node in nodes.nodes]
        host, address = nodes.nodes[1].host, nodes.nodes[1].address
        pid = host.submit(
            "start", ["sh", "-c", "env | grep -E 'HCCL|ASCEND'"], {}, address, tmp_path / "env", "npu"
        ).result()
        while host.submit("running", pid).result():
            pass
    numbers = [list(map(int, share.split(","))) for share in shares]
    assert sorted(numbers[0] + numbers[1]) == list(range(12)) and all(
        each == sorted(each) for each in numbers
    )
    assert set((tmp_path / "env").read_text().split()) == {
        f"ASCEND_RT_VISIBLE_DEVICES={shares[1]}",
        "HCCL_CONNECT_TIMEOUT=1500",
        "HCCL_HOST_SOCKET_PORT_RANGE=60000-60050",
        "HCCL_NPU_SOCKET_PORT_RANGE=61000-61050",
        "HCCL_SOCKET_IFNAME==lo",
        "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES=1",
    }
