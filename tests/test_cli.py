import tomllib
from pathlib import Path

from typer.testing import CliRunner

from milepost.cli import app


def test_the_version_is_the_project_s():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"milepost {project['version']}\n")
