"""The benchmarks and the checks of the GPU environment do not run in CI, so a move could break them unseen."""

import ast
from pathlib import Path

import pytest

from tests.ranks import on_ranks
from tests.releases import record

ROOT = Path(__file__).parents[1]


def _find_all(names):
    for name in names:
        record.find(name)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["bench", "tests/gpu", "tests/gpu_environment"])
def test_what_they_import_from_the_package_exists(folder):
    """On a rank, as some of the modules patch torch."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / folder).rglob("*.py")]
    names = {name for tree in trees for _, name in record.imports(ast.walk(tree))}
    assert names
    on_ranks(1, _find_all, sorted(names))
