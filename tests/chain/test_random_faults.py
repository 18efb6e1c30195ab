"""Random sequences of edits, failures, deletions and cleaning, on stand-in ranks."""

import random
import re
import shutil
from contextlib import suppress
from functools import cache

import pytest

from milepost.errors import MilepostError, UserError
from milepost.maintenance.cleaning import find_spare, remove
from milepost.maintenance.verifying import verify
from tests.standin import PHASES, Killed, Tiny, fail_at, outcome

FILES = ("part.py", "chat.jinja", "sums.jsonl", "held.jsonl")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    @cache
    def of(versions):
        tiny = Tiny(tmp_path_factory.mktemp("undisturbed"))
        for name, version in versions:
            tiny.edit(name, version)
        return (run := tiny.go()).record.read_text(), outcome(run)

    return of


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_run_that_ends_well_equals_an_undisturbed_run_of_its_record(tiny, expected, seed):
    draw, versions, ended_well = random.Random(seed), dict.fromkeys(FILES, 0), 0
    edited = FILES[seed % len(FILES)]

    def edit_or_restore():
        versions[edited] ^= 1
        tiny.edit(edited, versions[edited])

    def delete():
        files = sorted(file for file in tiny.results.rglob("*") if file.is_file() and file.name != ".lock")
        files = [
            file for file in files if file.suffix != ".pyc"
        ]  # Whether there are any depends on the shell.
        for file in draw.sample(files, min(3, len(files))):
            file.unlink(missing_ok=True)

    def clean():
        with suppress(UserError):
            for spare in find_spare(tiny.results)[0]:
                remove(spare)

    def go(reach=lambda phase: None):
        nonlocal ended_well
        named = tuple(versions.items())
        try:
            run = tiny.go(reach=reach)
        except (Killed, MilepostError) as error:
            return error
        record, (metrics, *rest) = expected(named)
        found, *found_rest = outcome(run)
        assert (run.record.read_text(), found_rest) == (record, rest)
        spare = "/checkpoints/" if edited != "held.jsonl" else "/(checkpoints|eval)/"
        assert [fault for fault in verify(run)[1] if not re.search(spare, fault)] == []
        # An evaluation set is no part of the record, so a run keeps the scores of the set that it had then.
        unscored = {"eval/held": None} if edited == "held.jsonl" else {}
        assert [row | unscored for row in found] == [row | unscored for row in metrics]
        ended_well += 1
        return None

    def go_and_fail():
        go(fail_at(draw.choice(PHASES), draw.randint(1, 2), draw.choice([Killed, MilepostError])))

    def go_and_edit():
        phase = draw.choice(["named", *PHASES])
        go(lambda reached: reached == phase and edit_or_restore())

    go_and_fail()
    for act in draw.choices([edit_or_restore, delete, clean, go, go_and_fail, go_and_edit], k=10):
        act()
    error = go()
    if damaged := re.match(r"No checkpoint in (.*) is whole.*remove that folder", str(error)):
        shutil.rmtree(damaged[1])
        error = go()
    assert ended_well and (error is None or "lost" in str(error)), error
