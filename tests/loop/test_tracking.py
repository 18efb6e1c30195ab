"""The real W&B client, against a port of this machine on which nobody listens."""

import os
import socket
import subprocess
import sys

import pytest

START = """
import sys, pathlib
from milepost.recipe import load_recipe
from milepost.store import RunFolder
from milepost.loop.tracking import start_wandb
run = start_wandb(RunFolder(pathlib.Path(sys.argv[1])), load_recipe("quickstart", ["logging.wandb.project=test"]))
run.log({"step": 1})
print(run.settings.mode, run.settings.finish_timeout)
run.finish()
"""


@pytest.mark.slow
def test_a_run_goes_on_offline_in_an_outage_and_its_end_has_a_limit(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_API_KEY": "0" * 40}
        settings = {"WANDB_MODE": "online", "WANDB_INIT_TIMEOUT": "2", "HOME": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, "-c", START, tmp_path],
            env=os.environ | server | settings,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert "offline 120.0" in done.stdout and "wandb sync" in done.stderr
    assert any(tmp_path.glob("wandb/offline-run-*/*.wandb"))
