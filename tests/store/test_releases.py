"""What a release wrote must open in every later one. The release's own code, from git, writes it here."""

import os
import shutil
import subprocess
import sys

import pytest

from milepost.maintenance.verifying import verify
from milepost.store import RunFolder
from milepost.store.manifest import FORMAT
from tests.runs import sampled, tiny_settings, train, write_recipe
from tests.workflow.project import ROOT

COMMIT_WITH_FORMAT = {1: "8dbabe9"}


def check_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the repository lacks the commit {commit}")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def test_each_format_has_its_commit():
    assert list(COMMIT_WITH_FORMAT) == list(range(1, FORMAT + 1))


@pytest.mark.slow
@pytest.mark.parametrize("commit", COMMIT_WITH_FORMAT.values())
def test_a_run_of_an_earlier_release_is_whole_and_goes_on(tmp_path, commit):
    """The last step is taken again. Its second update shows whether Adam's moments came along."""
    release = check_out(commit, tmp_path / "release")
    recipe, run = write_recipe(tmp_path / "tiny.yaml", tiny_settings()), RunFolder(tmp_path / "run")
    command = ["train", recipe, run.path, "--results=shared", "--no-ray", "--set=train.save_every=1"]
    environment = os.environ | {"PYTHONPATH": f"{release}/src"}
    subprocess.run([sys.executable, "-m", "milepost", *command], env=environment, cwd=tmp_path, check=True)
    assert verify(run)[1] == []
    (*earlier, last), samples = run.read_metrics(), sampled(run)

    for folder in (run.checkpoint(3), run.export(3), run.trained(3).parent):
        shutil.rmtree(folder)
    *kept, again = train(run.path, export=True).read_metrics()
    assert kept == earlier and sampled(run) == samples and verify(run)[1] == []
    assert again["seconds"] != last["seconds"]
    for name in ("loss", "grad_norm"):
        assert again[name] == pytest.approx(last[name], rel=1e-4)
