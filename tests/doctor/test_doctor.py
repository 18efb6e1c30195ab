"""`doctor`'s verdicts. Its trials meet a real GPU in `tests/gpu`, and the real compilers in `make check-gpu`."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from milepost.cluster import session
from milepost.cluster.workers import Inline
from milepost.doctor.checks import Needs, check_hardware, check_limits, try_kernels
from milepost.doctor.diagnosis import needs_of
from milepost.doctor.limits import Limits
from milepost.launch.site import Site
from milepost.recipe import load_recipe
from tests.workflow.project import Project

SOUND = Limits(768 * 10**9, 300 * 10**9, 32768, 1 << 20, None)


def verdicts(limits, needs):
    return [f"{verdict} {text}" for verdict, text in check_limits(0, limits, needs, on_gpus=True)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"memory": 512 * 10**9}, "has 512 GB of memory for this job, and the recipe needs 561"),
        ({"shared_memory": 64 << 20}, "0.1 GB free in /dev/shm"),
        ({"first_ephemeral_port": 1024}, "hands out ports from 1024"),
        ({"without_ibgda": "it has none"}, "cannot run DeepEP between nodes: it has none"),
    ],
)
def test_a_limit_that_would_stop_the_235b_is_a_failure(change, message):
    needs = needs_of(load_recipe("qwen3_235b"), Site(), 1)
    assert [verdict[:2] for verdict in verdicts(SOUND, needs)] == ["ok"]
    [verdict] = verdicts(replace(SOUND, **change), needs)
    assert verdict.startswith("FAIL") and message in verdict


def test_a_recipe_without_deepep_does_not_need_it():
    needs = needs_of(load_recipe("qwen3_4b"), Site(), 2)
    assert "deepep" not in needs.trials and not needs.ibgda and {"sglang", "nvcc_kernel"} < set(needs.trials)


def test_ibgda_needs_a_network_card_and_the_drivers_settings(tmp_path):
    for folder in ("dev/shm", "proc/sys/net/ipv4", "proc/driver/nvidia", "sys/class/infiniband"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/sys/net/ipv4/ip_local_port_range").write_text("32768\t60999\n")
    assert "no InfiniBand" in Limits.read(tmp_path).without_ibgda
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir()
    assert "PeerMappingOverride" in Limits.read(tmp_path).without_ibgda
    settings = 'EnableStreamMemOPs: 1\nRegistryDwords: "PeerMappingOverride=1;"\n'
    (tmp_path / "proc/driver/nvidia/params").write_text(settings)
    assert "PeerMappingOverride" not in (Limits.read(tmp_path).without_ibgda or "")


@pytest.mark.parametrize("free", [64 << 20, 3 << 30, 400 << 30])
def test_rays_store_is_one_that_ray_accepts(free, monkeypatch):
    from ray._private.ray_constants import REQUIRE_SHM_SIZE_THRESHOLD

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    monkeypatch.setattr(session.psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 40))
    assert 1 << 30 < session.object_store_bytes() <= max(free, REQUIRE_SHM_SIZE_THRESHOLD)


@pytest.mark.slow
def test_a_trial_that_fails_is_a_failure_with_its_output(monkeypatch):
    """This environment has no Transformer Engine."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    probe = Inline("milepost.doctor.probe:Probe", "cpu", 0, "127.0.0.1")
    [(verdict, text)] = try_kernels([probe], Needs(trials=("transformer_engine",)))
    assert verdict == "FAIL" and "No module named" in text.splitlines()[0] and "Traceback" in text


@pytest.mark.slow
def test_it_runs_as_the_site_says_and_writes_one_file_without_keys(tmp_path):
    project, report = Project(tmp_path), tmp_path / "milepost-doctor.txt"
    site = {"setup": ["export NCCL_DEBUG=WARN HF_TOKEN=s3cret"], "environment": {"WANDB_API_KEY": "s3cret"}}
    (tmp_path / "slurm/site.yaml").write_text(yaml.safe_dump(site | {"gpus_per_node": 64}))
    output = project.call("milepost", "doctor", status=1)
    assert "FAIL  torch can use" in output and "ok    Every device computes rightly" in output
    assert all(part in report.read_text() for part in ("64 are needed", "NCCL_DEBUG=WARN", "torch=="))
    assert "s3cret" not in report.read_text() + output

    (tmp_path / "slurm/site.yaml").write_text("python: /bin/false")
    project.call("milepost", "doctor", status=1)
    assert "FAIL  Milepost did not start" in report.read_text()


def test_gpus_are_required_where_the_site_or_the_driver_has_them():
    recipe = load_recipe("qwen3_235b_vllm", [f"rollout.python={sys.executable}"])
    needs = needs_of(recipe, Site(gpus_per_node=8), 2)
    assert (needs.gpus, needs.vllm) == (8, sys.executable)
    hardware = {"name": "n", "cores": 1, "memory_gib": 1, "gpus": ["H100, 535.0"]}
    assert [verdict for verdict, _ in check_hardware(0, hardware, 0, Needs())] == ["ok", "FAIL"]
