"""The states that Snakemake's Slurm plugin is handed. `test_slurm.py` has the same on a real Slurm."""

import asyncio
from types import SimpleNamespace

import pytest

from milepost.launch import slurm
from milepost.workflow.slurm_plugins import JobStates, gres_flag


@pytest.mark.parametrize(
    ("answers", "live", "last"),
    [
        (["RUNNING", "CANCELLED by 1234"], set(), "CANCELLED"),
        (["RUNNING", "PREEMPTED"], set(), "PREEMPTED"),
        (["PREEMPTED", "PREEMPTED"], set(), "CANCELLED"),
        (["PREEMPTED", "PREEMPTED"], {"7"}, "PREEMPTED"),
        (["NODE_FAIL", "NODE_FAIL"], set(), "CANCELLED"),
        (["NODE_FAIL", "NODE_FAIL"], {"7"}, "NODE_FAIL"),
        (["RUNNING", None, None], set(), "UNKNOWN"),
        (["RUNNING", None, None], {"7"}, None),
    ],
)
def test_a_job_has_ended_unless_slurm_still_has_it_in_its_queue(answers, live, last, monkeypatch):
    monkeypatch.setattr(slurm, "live_ids", lambda: live)
    states = JobStates(None)
    assert [states.settle({"7": state} if state else {}) for state in answers][-1].get("7") == last
    assert ("7" in states.endings) == (last == "CANCELLED")


def test_without_a_job_database_squeue_is_asked():
    async def ask(command, logger):
        return (
            ({"7": "COMPLETED"}, 0.1)
            if command.startswith("squeue") and command.endswith(" id")
            else (None, None)
        )

    assert asyncio.run(JobStates(ask).query("sacct -X --name id", None)) == ({"7": "COMPLETED"}, 0.1)


def test_a_gpus_type_may_have_hyphens():
    resources = {"gres": "gpu:A100-SXM4-40GB:8"}
    job = SimpleNamespace(resources=SimpleNamespace(**resources, get=resources.get))
    assert gres_flag(job) == " --gres=gpu:A100-SXM4-40GB:8"
