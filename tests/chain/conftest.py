import pytest

from tests.standin import Tiny, outcome


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Tiny(tmp_path / "project")


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    return outcome(Tiny(tmp_path_factory.mktemp("undisturbed")).go())
