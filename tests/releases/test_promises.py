"""Each release's interface still holds, and its runs still go on. `record.py` wrote down both."""

import json
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from milepost.maintenance.verifying import verify
from milepost.moved import MOVED
from milepost.recipe.functions import hash_function
from milepost.store import RunFolder
from tests.ranks import on_ranks
from tests.releases import record
from tests.runs import NOISE, sampled, train

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("release", ["62fdca2"])


def recorded(release, kind):
    return {
        name: value
        for each, name, value in json.loads((HERE / f"{release}.json").read_text())
        if each == kind
    }


def takes_the_same_calls(now, then):
    if then is None or [each[0] for each in now if each != "self"] == ["*"]:
        return True
    by_place = [[each.rstrip("?") for each in listed if each[0] not in "=*"] for listed in (now, then)]
    if by_place[0][: len(by_place[1])] != by_place[1]:
        return False
    now, then = ({each.lstrip("=") for each in listed} for listed in (now, then))
    return all(each in now or f"{each}?" in now for each in then) and all(
        "?" in each or "*" in each for each in now - then
    )


def _broken(names):
    broken = {}
    for name, then in names.items():
        try:
            now = record.parameters(record.find(name))
        except (ImportError, AttributeError):
            broken[name] = "is gone"
        else:
            broken |= {} if takes_the_same_calls(now or [], then) else {name: f"takes {now}, and took {then}"}
    return broken


def test_every_name_is_there_and_takes_the_same_arguments(release):
    """On a rank, as some of the modules patch torch."""
    assert on_ranks(1, _broken, recorded(release, "names")) == [{}]


def test_every_command_has_its_flags(release):
    now = record.commands()
    assert {
        name: flags for name, flags in recorded(release, "commands").items() if set(flags) - set(now[name])
    } == {}


def test_every_recipe_key_has_its_default(release):
    assert recorded(release, "keys").items() <= record.recipe_keys().items()


def test_every_shipped_recipe_has_its_id(release):
    assert recorded(release, "ids").items() <= record.run_ids().items()


def test_the_rehearsals_reward_has_its_hash(release):
    """It is part of the ID of every run that names it, so chain/noise.py can neither change nor move."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        assert json.load(archive.extractfile("run/run.json"))["inputs"]["reward"] == hash_function(NOISE)


def test_every_old_path_leads_to_a_module(release):
    assert [old for old in MOVED if not find_spec(find_spec(f"milepost.{old}").loader_state)] == []


def test_an_old_path_gives_the_same_module_as_the_new_one(release):
    from milepost.chain import inspection
    from milepost.maintenance import status

    assert inspection is status and status.__spec__.name == "milepost.maintenance.status"


@pytest.mark.slow
def test_a_run_that_sampled_ahead_goes_on_from_its_checkpoint(release, tmp_path):
    """The release took four steps. Its checkpoint of the second holds the third one's samples."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = RunFolder(tmp_path / "run")
    before, samples = run.read_metrics(), sampled(run)
    after = train(run.path, *record.STORED, export=True, **record.SIZES).read_metrics()
    assert after[:2] == before[:2] and after[2]["seconds"] != before[2]["seconds"]
    assert sampled(run) == samples and verify(run)[1] == []
    for name in ("reward", "loss", "grad_norm", "logprob_gap"):
        assert [row[name] for row in after] == pytest.approx(
            [row[name] for row in before], rel=1e-4, abs=1e-6
        )
