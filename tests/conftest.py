import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
os.environ |= {"WANDB_MODE": "offline", "GOMP_SPINCOUNT": "5000"}
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """Public data sets and model configs, which are kept beside the repository and not in it."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the public files in ../shared are absent")
    return folder


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """A project whose runs have stand-ins for their ranks and engines."""
    from tests.standin import Tiny

    monkeypatch.chdir(tmp_path)
    return Tiny(tmp_path / "project")


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    from tests.standin import Tiny, outcome

    return outcome(Tiny(tmp_path_factory.mktemp("undisturbed")).go())


def pytest_collection_modifyitems(items):
    """`make test` hands out whole files to two processes. With the longest first, both end together."""
    first = ("test_slurm.py", "test_install.py")
    items.sort(key=lambda item: (item.path.name not in first, item.path.parent.name != "workflow"))
