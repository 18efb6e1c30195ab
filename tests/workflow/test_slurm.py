"""The workflow on a real Slurm. One run meets every fault in turn, and must end as if it had met none."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml
from huggingface_hub import snapshot_download

from milepost.recipe import load_recipe
from milepost.store import MANIFEST, Manifest, is_locked
from tests.runs import SMOLLM_COMMIT, column, layout, tiny_settings, train, untimed
from tests.workflow.project import BIN, Project, wait_for
from tests.workflow.slurm import INTERFACE, NODES, private_slurm

pytestmark = pytest.mark.slow

WITH_SACCT = ["--profile", "slurm", "--slurm-init-seconds-before-status-checks", "1"]
WITH_SACCT += ["--seconds-between-status-checks", "1"]
PROFILE = [*WITH_SACCT, "--slurm-status-command", "squeue"]
SMALL_FILES = ["*.json", "*.safetensors", "merges.txt"]
GATE = "tests.workflow.gate:keep"


@pytest.fixture(scope="module")
def slurm():
    with private_slurm() as slurm:
        yield slurm


def project_on(slurm, folder, **site):
    project = Project(folder, slurm.prefix(folder), slurm.environment)
    (folder / "profiles" / "slurm" / "site.yaml").write_text(yaml.safe_dump({"interface": INTERFACE} | site))
    return project


def test_the_235b_asks_for_16_nodes_of_8_gpus_and_starts_16_launchers(slurm, tmp_path):
    """Its inputs are marked as made, and a program that only reports stands where the launchers' Python would."""
    (tmp_path / "reporter").write_text(
        f'#!/bin/sh\necho "$SLURMD_NODENAME $SLURM_PROCID $4" >> {tmp_path}/started\nsleep 60\n'
    )
    (tmp_path / "reporter").chmod(0o755)
    project = project_on(slurm, tmp_path, python=str(tmp_path / "reporter"), gpu_partition="all")
    pinned = [
        "--config",
        "set=" + " ".join(f"{key}.revision={'0' * 40}" for key in ("model", "data", "eval.aime-2024")),
    ]
    dry = project.snakemake(*PROFILE, "train_qwen3_235b", "-n", *pinned)
    for rule in (
        "download",
        "quantize",
        "convert",
        "plan",
        "prepare",
        "train",
        "export",
        "evaluate",
        "report",
    ):
        assert f"rule {rule}:" in dry
    for line in dry.splitlines():
        if line.strip().startswith("output:") and not any(
            word in line for word in ("trained", "step3000", "report")
        ):
            path = tmp_path / line.split()[1]
            path.parent.mkdir(parents=True, exist_ok=True)
            Manifest(step="stand-in").write(path)

    controller = project.start("snakemake", *PROFILE, "train_qwen3_235b", *pinned)
    try:
        started = tmp_path / "started"
        wait_for(lambda: started.exists() and started.read_text().count("\n") == 16, 90)
        assert slurm.job("train", "%D %b %l") == "16 gres:gpu:8 1-00:00:00"
        nodes, ranks, commands = zip(*map(str.split, started.read_text().splitlines()), strict=True)
        assert (
            len(set(nodes)) == 16 and sorted(map(int, ranks)) == list(range(16)) and set(commands) == {"node"}
        )
    finally:
        os.killpg(controller.pid, signal.SIGKILL)
        slurm("scancel", "--user=root")
        wait_for(lambda: not slurm("squeue", "--noheader"))
    dry = (*PROFILE, "train_qwen3_235b", "-n")
    assert "allows 8" in project_on(slurm, tmp_path, max_nodes=8).snakemake(*dry, status=2)
    assert "gone/python, which is not here" in project_on(slurm, tmp_path, python="gone/python").snakemake(
        *dry
    )


def test_snakemake_ends_with_the_cause_when_a_job_is_cancelled_or_preempted(slurm, tmp_path):
    """The job's node runs the site's setup, and then a program that only waits."""
    (tmp_path / "waiter").write_text(f'#!/bin/sh\necho "$GREETING" >> {tmp_path}/started\nsleep 600\n')
    (tmp_path / "waiter").chmod(0o755)
    setup = ["greet() { export GREETING=$1; }", "greet 'set up'"]
    project = project_on(slurm, tmp_path, python=str(tmp_path / "waiter"), setup=setup)
    project.recipe("small", tiny_settings())
    (started := tmp_path / "started").touch()
    preempt = [
        "sbatch",
        "--partition=urgent",
        f"--nodes={NODES}",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=true",
    ]
    for count, ending in enumerate(("was cancelled", "was preempted"), 1):
        controller = project.start("snakemake", *WITH_SACCT, "train_small")
        try:
            wait_for(lambda: controller.poll() is not None or started.read_text().count("\n") == count)  # noqa: B023
            assert started.read_text() == "set up\n" * count, project.log.read_text()[-4000:]
            job = slurm.job("train")
            slurm("scancel", job) if count == 1 else slurm(*preempt)
            assert controller.wait(120) == 1
        finally:
            controller.kill()
            slurm("scancel", "--user=root")
        assert f"train stopped: Slurm job {job} {ending}" in project.log.read_text()
    assert "CANCELLED by 0" in slurm("sacct", "--parsable2", "--format=State")

    project_on(slurm, tmp_path, setup=["true", "no-such-module load gcc"])
    output = project.snakemake(*WITH_SACCT, "train_small", status=1)
    assert "line 2 of setup in the site file failed" in output and "Requeueing" not in output


@pytest.mark.long
def test_smollm2_trains_on_dapo_math_through_sglang_and_is_scored_on_aime(slurm, shared, tmp_path):
    """So small a model earns no reward there, so an entropy bonus makes its weights move."""
    project = project_on(slurm, tmp_path)
    aime = {"source": str(shared / "data/aime/aime24_qwq.jsonl"), "samples": 1, "max_tokens": 8}
    recipe = {
        "extends": "quickstart_aime",
        "data": {
            "source": str(shared / "data/miles/dapo_math_first2000_rebuilt.jsonl"),
            "max_prompt_tokens": 160,
        },
        "algorithm": {"entropy": 0.01},
        "rollout": {"engine": "sglang", "fp8": False, "prompts": 2, "samples": 2, "max_tokens": 16},
        "train": {"steps": 2},
        "cluster": {"device": "cpu"},
        "eval": {"aime-2024": aime},
    }
    # The cluster reaches no hub.
    model = load_recipe("quickstart").model.source
    recipe["model"] = {"source": snapshot_download(model, revision=SMOLLM_COMMIT, allow_patterns=SMALL_FILES)}
    project.recipe("main", recipe)
    project.snakemake(*WITH_SACCT, "train_main", timeout=1200)
    run = project.run("main")
    assert min(column(run, "grad_norm")) > 0 and max(column(run, "logprob_gap")) < 1e-4
    answered = [len(file.read_text().splitlines()) for file in run.path.glob("eval/*/step*/responses.jsonl")]
    assert answered == [30, 30] and "aime-2024" in run.report.read_text()
    assert {slurm.job(rule, "%T") for rule in ("convert", "train", "export", "evaluate")} == {"COMPLETED"}


class Ordeal:
    """A run on two nodes, which saves every second step and waits at the step that the test names."""

    STEPS = 14
    SETTINGS = (
        f"train.steps={STEPS}",
        "train.save_every=2",
        "rollout.fp8=true",
        f"algorithm.group_filter={GATE}",
    )

    def __init__(self, slurm, folder):
        self.slurm, self.project = slurm, project_on(slurm, folder, save_minutes=20)
        settings = tiny_settings() | {
            "parallel": {"ep": 2},
            "eval": {"sums": {"source": "arithmetic", "max_tokens": 2}},
        }
        settings["cluster"]["nodes"] = 2
        self.project.recipe("small", settings)
        self.command = [*PROFILE, "train_small", "--config", f"set={' '.join(self.SETTINGS)}"]

    @property
    def run(self):
        return self.project.run("small")

    def hold_at(self, step):
        progress = self.project.path / "results" / "runs" / "small" / "latest" / "progress.json"
        (self.project.path / "gate").write_text(json.dumps({"progress": str(progress), "step": step}))

    def starts(self):
        lines = self.run.attempts.read_text().splitlines() if self.run.attempts.exists() else []
        return [json.loads(line) for line in lines]

    def reach(self, step, start):
        """Let the run go on to `step`, and wait until its `start`-th start is there."""
        self.hold_at(step)
        wanted = {"step": step, "phase": "sample"}
        wait_for(
            lambda: (
                self._alive()
                and len(self.starts()) == start
                and json.loads(self.run.progress.read_text()) == wanted
            )
        )

    def start(self):
        self.controller = self.project.start("snakemake", *self.command)

    def _alive(self):
        assert self.controller.poll() is None, self.project.log.read_text()[-4000:]
        return True

    def ranks(self):
        writers = []
        for process in self.slurm.processes("ray::_Shell"):
            with suppress(psutil.Error):
                writers += [process] if "trainer" in Path(f"/proc/{process.pid}/fd/1").readlink().name else []
        return writers


def test_a_run_survives_every_fault(slurm, tmp_path):
    ordeal = Ordeal(slurm, tmp_path / "project")
    project, results = ordeal.project, tmp_path / "project" / "results"
    ordeal.hold_at(1)
    ordeal.start()
    ordeal.reach(1, start=1)
    job, run = slurm.job("train"), ordeal.run
    assert slurm.job("train", "%D") == "2" and len(ordeal.ranks()) == 2
    assert slurm.processes("ray.util.client") == []
    for rank in ordeal.ranks():  # In Slurm's order of the nodes.
        assert Path(f"/proc/{rank.pid}/fd/1").readlink().stem == f"trainer{rank.environ()['SLURM_PROCID']}"

    # The time limit: Slurm's own warning comes, and the run saves a step that it would not have saved.
    slurm("scontrol", "update", f"job={job}", "TimeLimit=20")
    wait_for(lambda: "near its time limit" in (run.logs / "train.log").read_text())
    slurm("scontrol", "update", f"job={job}", "TimeLimit=120")
    ordeal.reach(3, start=2)

    # SIGKILL of the controller: the next one waits for the live job. Then a requeue, as in a preemption.
    os.killpg(ordeal.controller.pid, signal.SIGKILL)
    ordeal.start()
    wait_for(lambda: f"Waiting for job {job}" in project.log.read_text())
    assert "Another Snakemake" in project.snakemake(*ordeal.command, status=2)
    assert f"{job} (running)" in project.call("milepost", "status")
    slurm("scontrol", "requeue", job)
    wait_for(lambda: not is_locked(run.path))
    ordeal.reach(5, start=3)

    # A dead node: its launcher and all below it are gone, and Slurm finds the node down.
    project_on(slurm, project.path, save_minutes=20, stall_minutes=1.5)  # Each start reads the site anew.
    second = slurm("scontrol", "show", "hostnames", slurm.job("train", "%N")).split()[1]
    [launcher] = [p for p in slurm.processes("milepost node") if p.environ().get("SLURMD_NODENAME") == second]
    for process in (*launcher.children(recursive=True), launcher):
        with suppress(psutil.Error):
            process.kill()
    slurm("scontrol", "update", f"nodename={second}", "state=down", "reason=test")
    wait_for(lambda: not is_locked(run.path))
    ordeal.reach(7, start=4)
    assert second not in slurm("scontrol", "show", "hostnames", slurm.job("train", "%N")).split()

    # A frozen rank: every rank's stack is dumped. It is woken for that, and must not get to the next save.
    project_on(slurm, project.path, save_minutes=20)
    ordeal.ranks()[1].suspend()
    ordeal.hold_at(8)
    wait_for(lambda: not is_locked(run.path))
    ordeal.reach(9, start=5)
    assert all("most recent call first" in (run.logs / f"trainer{rank}.log").read_text() for rank in range(2))
    assert "was stopped by a signal" in (run.logs / "train.log").read_text()

    # SIGKILL during a save.
    ranks = ordeal.ranks()
    ordeal.hold_at(11)
    psutil.Process().nice(-15)  # The save takes a fraction of a second, and this must not miss it.
    wait_for(lambda: any(run.checkpoint(10).glob("*.distcp")), pause=0.001)
    for rank in ranks:
        rank.kill()
    psutil.Process().nice(0)
    assert not (run.checkpoint(10) / MANIFEST).exists()
    ordeal.reach(11, start=6)
    assert slurm.job("train") == job

    # A full disk: the job fails and says why, is not requeued, and the same command goes on once there is room.
    kept = run.checkpoints.rename(results / "kept")
    run.checkpoints.mkdir()
    size = sum(path.stat().st_size + 4096 for path in kept.rglob("*"))
    fill = f"mount -t tmpfs -o size={size + 200_000} none '{run.checkpoints}' && cp -a '{kept}'/. '{run.checkpoints}'"
    subprocess.run([*slurm.enter, "sh", "-c", fill], check=True)
    ordeal.hold_at(99)
    wait_for(lambda: ordeal.controller.poll() is not None and slurm.job("train", "%T") == "FAILED", 400)
    assert "The disk is full" in project.call("milepost", "status")
    subprocess.run([*slurm.enter, "mount", "-o", "remount,size=1G", run.checkpoints], check=True)
    project.snakemake(*ordeal.command)

    assert [start["from_step"] for start in ordeal.starts()][:7] == [0, 1, 2, 4, 6, 8, 10]
    assert column(run, "step") == list(range(1, ordeal.STEPS + 1))
    calm = train(tmp_path / "calm" / "run", *ordeal.SETTINGS, *layout(2, ep=2), export=True)
    assert untimed(run) == untimed(calm)
    assert Manifest.read(run.model / MANIFEST).outputs == Manifest.read(calm.model / MANIFEST).outputs
    assert "sums" in json.loads(run.scores.read_text())
    assert slurm.processes("ray") == []


def test_two_jobs_share_the_nodes_of_an_allocation(slurm, tmp_path):
    """One is the workflow, whose guard stops it for good. The other is the doctor."""
    project = project_on(slurm, tmp_path)
    settings = tiny_settings() | {"guards": {"logprob_gap": 1e-12}}
    settings["rollout"]["nodes"] = 1
    project.recipe("small", settings)
    before = slurm("squeue", "--noheader", "--states=all").count("\n")
    script = f"{BIN}/milepost doctor --site slurm/site.yaml > doctor.txt 2>&1 & "
    script += f"{BIN}/snakemake {' '.join(PROFILE)} train_small; wait"
    output = project.call("salloc", "--nodes=2", "--mem=1G", "sh", "-c", script)
    assert slurm("squeue", "--noheader", "--states=all").count("\n") <= before + 1
    assert "guards.logprob_gap allows 1e-12" in output and "starts again" not in output
    [attempt] = map(json.loads, project.run("small").attempts.read_text().splitlines())
    assert len(attempt["hardware"]["nodes"]) == 2
    doctor = (tmp_path / "doctor.txt").read_text()
    assert (
        "All-reduce over 2 devices" in doctor
        and "Every node reads and writes" in doctor
        and "FAIL" not in doctor
    )


def test_a_command_that_stalls_shows_its_stack_and_restarts_only_so_often(slurm, tmp_path):
    """It waits for ever to read a pipe."""
    project = project_on(slurm, tmp_path, stall_minutes=0.1, restarts=1)
    os.mkfifo(tmp_path / "pipe")
    launch = [BIN / "milepost", "launch", "--site=slurm/site.yaml", "--watch=job", "--"]
    output = project.call("salloc", "--mem=1G", *launch, "launch", "--hostfile=pipe", "doctor", status=1)
    assert output.count("No progress for") == 2 and "in read_hostfile" in output
    assert "ended 2 times with nothing new saved" in output


def test_a_cluster_forms_over_ssh(slurm, tmp_path):
    """Through a real sshd in the namespace."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    (tmp_path / "sshd.conf").write_text(
        f"ListenAddress 127.0.0.1:2222\nHostKey {tmp_path}/host\nAuthorizedKeysFile {tmp_path}/user.pub\n"
        "StrictModes no\nPidFile none\n"
    )
    options = f"-F none -p 2222 -i {tmp_path}/user -o LogLevel=error"
    options += " -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    (slurm.folder / "bin" / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh {options} "$@"\n')
    (slurm.folder / "bin" / "ssh").chmod(0o755)
    Path("/run/sshd").mkdir(exist_ok=True)
    subprocess.run([*slurm.enter, "/usr/sbin/sshd", "-f", tmp_path / "sshd.conf"], check=True)
    project = project_on(slurm, tmp_path, start_minutes=1)
    (tmp_path / "hosts").write_text("# Two machines\r\n127.0.0.1 slots=8\r\n\r\nlocalhost\r\n")
    doctor = ["doctor", "--site", "slurm/site.yaml", "--hostfile", "hosts"]
    assert "All-reduce over 2 devices" in project.call("milepost", *doctor)
    assert slurm.processes("ray") == []
