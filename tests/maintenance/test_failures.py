from types import SimpleNamespace
from unittest.mock import patch

from milepost.errors import Symptom
from milepost.maintenance.failures import explain, slurm_log

KILLED = "slurmstepd-node3: error: Detected 1 oom-kill event(s) in StepId=7.0.\nExiting\n"


def test_slurms_log_is_read_when_the_step_gave_no_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own, folder = tmp_path / "train.log", tmp_path / ".snakemake/slurm_logs/rule_train/mine_abc_10"
    assert slurm_log("train", ["mine", "abc", "10"]) is None
    folder.mkdir(parents=True)
    (folder / "7.log").write_text("python: command not found\n")
    slurms = slurm_log("train", ["mine", "abc", "10"])
    assert "command not found" in explain(own, slurms)

    own.write_text("step 3/10\n")
    assert "step 3/10" in explain(own, slurms)
    slurms.write_text(KILLED)
    assert explain(own, slurms).startswith("Slurm says: Detected 1 oom-kill")
    own.write_text("Error: The disk is full.\n")
    assert explain(own, slurms) == f"The disk is full.\nIts log is {own}"


def test_a_full_disk_explains_an_empty_log(tmp_path):
    with patch("shutil.disk_usage", return_value=SimpleNamespace(free=0)):
        assert "is full" in explain(tmp_path / "logs" / "export.log")


def test_running_out_of_memory_points_to_the_manual(tmp_path):
    (own := tmp_path / "train.log").write_text("step 3/10\n")
    (slurms := tmp_path / "7.log").write_text(KILLED)
    assert Symptom.memory.advice in explain(own, slurms)
    own.write_text("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n")
    assert Symptom.memory.advice in explain(own)
