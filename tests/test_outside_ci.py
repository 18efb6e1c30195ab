"""The benchmarks and the checks of the GPU environment do not run in CI, so a move could break them unseen."""

import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[1]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("milepost"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["bench", "tests/gpu", "tests/gpu_environment"])
def test_what_they_import_from_the_package_exists(folder):
    names = {name for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)}
    assert names
    for name in sorted(names):
        resolve_name(name)
