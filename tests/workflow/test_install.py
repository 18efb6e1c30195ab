"""Milepost as a stranger gets it: installed outside the checkout, from a wheel or a git URL."""

import json
import shutil
import subprocess

import pytest

from milepost.data.arithmetic import arithmetic
from tests.docs.pages import blocks, follow, write_files
from tests.runs import SMOLLM_COMMIT, tiny_settings
from tests.workflow.project import BIN, ROOT, Project

pytestmark = pytest.mark.slow

UV = BIN.parent / "uv" / "bin" / "uv"
QUICKSTART = {"extends": "quickstart", "model": {"revision": SMOLLM_COMMIT}}


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that what is not committed yet is tested too."""
    folder = tmp_path_factory.mktemp("source") / "milepost"
    ignored = shutil.ignore_patterns(".*", "results", "dist", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    for command in (
        "init -q",
        "add -A",
        "-c user.name=test -c user.email=test@example.invalid commit -qm test",
    ):
        run("git", *command.split(), cwd=folder)
    return folder


def new_project(folder, requirement):
    """With the pinned versions, which are in the cache, of the dependencies that the package declares."""
    run(UV, "venv", "--quiet", "--python", BIN / "python", folder / "tool")
    lock = ROOT / "envs" / "milepost.lock"
    pins = [line for line in lock.read_text().splitlines() if not line.startswith("antlr4")]
    (folder / "pins.txt").write_text("\n".join(pins))
    run(UV, "pip", "install", "--quiet", "--python", folder / "tool", "-c", folder / "pins.txt", requirement)
    run(folder / "tool" / "bin" / "milepost", "init", "my project", cwd=folder)
    shutil.rmtree(folder / "tool")
    # Compiling only what is imported saves a minute.
    environment = {"PYTHONPATH": "", "BYTECODE": "", "PYTHONDONTWRITEBYTECODE": ""}
    project = Project(folder / "my project", environment=environment)
    project.bin = project.path / ".venv" / "bin"
    assert not (project.path / "workflow").exists()
    return project


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(UV, "build", "--quiet", "--wheel", "--out-dir", folder / "dist", repository)
    project = new_project(folder, *(folder / "dist").glob("*.whl"))
    shutil.rmtree(folder / "dist")
    project.recipe("quickstart", QUICKSTART)
    yield project
    shutil.rmtree(project.path)


def test_a_wheel_runs_the_quickstart_and_the_model_learns(from_wheel):
    """The real model is trained in full, and scored on a third of the held-out sums."""
    rows = [row.cells for row in arithmetic("test")][::3]
    (from_wheel.path / "few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shorter = {"eval": {"arithmetic": {"source": "few.jsonl"}}, "train": {"save_every": 10}}
    from_wheel.recipe("quickstart", QUICKSTART | shorter)
    output = from_wheel.call("make", "run", timeout=1200)
    assert "On arithmetic, accuracy rose from" in output
    assert json.loads(from_wheel.run("quickstart").scores.read_text())["arithmetic"]["gain"]["low"] > 0.2
    assert "Nothing to be done" in from_wheel.call("make", "run")


def test_a_wheel_runs_the_calculator_as_the_guide_to_sft_and_rl_says(from_wheel):
    """Recipes of the same names hide the shipped ones, and shrink them."""
    project, guide = from_wheel, "docs/guides/sft-then-rl.md"
    model = tiny_settings("llama", num_hidden_layers=1, max_position_embeddings=1024)["model"]
    small = {"train": {"steps": 1}, "rollout": {"max_tokens": 2, "fp8": False}}
    first = {"model": model | {"load": "bridge"}, "chats": {"length": 1024}}
    project.recipe("calculator_sft", {"extends": "calculator_sft"} | small | first)
    project.recipe("calculator", {"extends": "calculator", "model": {"load": "bridge"}} | small)
    project.call("make", "env")
    write_files(guide, project)
    printed = follow(guide, project)
    assert blocks(guide, "text")[0].removeprefix("...\n") in printed["snakemake prepare_calculator_sft"]
    trained = printed["snakemake train_calculator"]
    assert "all stages: from" in trained and "how to mark the answer" not in trained
    stages = json.loads(project.run("calculator").scores.read_text())["products"]["stages"]
    assert [stage["name"] for stage in stages] == ["calculator_sft", "calculator"]
    assert "⟦It is " in printed["snakemake prepare_backwards_sft"]
    assert printed["snakemake train_backwards --dry-run"].count("rule train:") == 2


def test_a_git_url_plans_the_quickstart_and_the_calculator(repository, tmp_path):
    project = new_project(tmp_path, f"git+{repository.as_uri()}")
    project.call("make", "env")
    assert "/my project/.venv/" in project.call("python", "-c", "import milepost; print(milepost)")
    for name, stages in (("quickstart", 1), ("calculator", 2)):
        assert "parameters" in project.call("milepost", "plan", name)
        assert project.snakemake(f"train_{name}", "--dry-run").count("rule train:") == stages
    shutil.rmtree(project.path)
