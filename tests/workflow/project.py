"""A copy of the workflow in a folder of its own, driven as a user drives it."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from milepost.chain import training
from milepost.store import RunFolder
from tests.forked import forked_nodes
from tests.runs import write_recipe

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


class Project:
    def __init__(self, path, prefix=(), environment=None):
        self.path, self.prefix, self.bin = path, list(prefix), BIN
        self.environment = (
            os.environ | {"PYTHONPATH": str(ROOT), "MARK_OF_TEST": str(path)} | (environment or {})
        )
        path.mkdir(parents=True, exist_ok=True)
        if not (path / "Snakefile").exists():
            for name in ("workflow", "config", "profiles"):
                shutil.copytree(ROOT / name, path / name)
            for name in ("Snakefile", "slurm"):
                shutil.copy(ROOT / name, path / name, follow_symlinks=False)

    def recipe(self, name, settings):
        write_recipe(self.path / "config" / "recipes" / f"{name}.yaml", settings)

    def start(self, program, *arguments):
        self.log = self.path / f"output-{time.monotonic_ns()}.txt"
        with self.log.open("w") as file:
            command = [
                *self.prefix,
                str(self.bin / program) if (self.bin / program).exists() else program,
                *map(str, arguments),
            ]
            return subprocess.Popen(
                command,
                cwd=self.path,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def call(self, program, *arguments, status=0, timeout=600):
        process = self.start(program, *arguments)
        log = self.log
        try:
            process.wait(timeout)
        finally:
            process.kill()
        assert process.returncode == status, log.read_text()[-6000:]
        return log.read_text()

    def snakemake(self, *arguments, **options):
        return self.call("snakemake", *arguments, **options)

    def run(self, name):
        return RunFolder((self.path / "results" / "runs" / name / "latest").resolve())

    def processes(self):
        """Those that a command of this project started, wherever they were moved to since."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.status() != "zombie" and (
                    process.environ().get("MARK_OF_TEST") == str(self.path)
                    or Path(process.cwd()) == self.path
                ):
                    found.append(process)
        return found


def train_recipe(recipe, folder):
    """Train or resume without Snakemake and Ray, which saves the start of their processes."""
    with patch.object(training, "open_nodes", forked_nodes):
        training.train(recipe, folder, folder.parent / "shared", then_export=False)
    return RunFolder(folder)


def wait_for(condition, seconds=400, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return found
