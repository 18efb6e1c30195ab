"""What quantize, convert and export promise of the folder that they write."""

import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from milepost.errors import UserError
from milepost.store import Manifest, hash_file, locked
from milepost.weights import shards, streaming
from milepost.weights.convert import convert
from milepost.weights.export import export
from milepost.weights.quantize import quantize
from tests.weights.folders import contents, flip_byte, times

STEPS = {"quantize": quantize, "convert": convert, "export": export}
KILLED_IN_THE_THIRD_SHARD = """
import itertools, os, signal, threading
from milepost.cli import main
from milepost.weights import blocks, shards, streaming

blocks.SLICE_ELEMENTS, shards.SHARD_BYTES = 1, 150_000
write, count, turn = streaming._Writers._write, itertools.count(), threading.Lock()

def write_or_die(*arguments):
    with turn:
        if next(count) == 2:
            streaming.Stream.sync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        write(*arguments)

streaming._Writers._write = write_or_die
main()
"""


@pytest.fixture(params=STEPS)
def step(request, model, in_pieces, tmp_path):
    """A step with its source, which `make` can make again in another way."""

    def make(**changes):
        shutil.rmtree(tmp_path / "hf", ignore_errors=True)
        source = model(**changes)
        if request.param == "export":
            convert(source, source := tmp_path / "checkpoint")
        return source

    source = make()
    run = partial(STEPS[request.param], source)
    return SimpleNamespace(name=request.param, source=source, make=make, run=run, out=tmp_path / "out")


def large_files(folder):
    names = (name for name in times(folder) if name.endswith((".safetensors", ".distcp")))
    return {name: times(folder)[name] for name in sorted(names) if "__0_0" not in name}


def test_the_manifest_has_the_hash_of_every_file(step):
    step.run(step.out)
    manifest = Manifest.read(step.out / "manifest.json")
    written = {name for name in contents(step.out) if not name.startswith(".")} - {"manifest.json"}
    assert manifest.outputs == {name: hash_file(step.out / name) for name in written}
    if step.name == "export":
        assert manifest.inputs["manifest.json"] == hash_file(step.source / "manifest.json")
    else:
        read = set(contents(step.source)) - {"model.safetensors.index.json"}
        assert manifest.inputs == {name: hash_file(step.source / name) for name in read}


def test_a_second_run_writes_only_a_lost_manifest(step):
    step.run(step.out)
    before, manifest = times(step.out), (step.out / "manifest.json").read_bytes()
    step.run(step.out)
    assert times(step.out) == before
    (step.out / "manifest.json").unlink()
    step.run(step.out)
    assert {name for name, _ in times(step.out).items() ^ before.items()} <= {"manifest.json"}
    assert (step.out / "manifest.json").read_bytes() == manifest


@pytest.mark.slow
def test_after_sigkill_only_unfinished_shards_are_written(step, tmp_path):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_THE_THIRD_SHARD, step.name, step.source, step.out]
    )
    assert killed.returncode == -signal.SIGKILL
    finished = large_files(step.out)
    assert len(finished) == 2
    assert {name for name in times(step.out) if not name.startswith(".")} == set(finished)
    assert list(step.out.glob(".milepost/*.partial"))

    step.run(step.out)
    step.run(tmp_path / "uninterrupted")
    assert finished.items() < large_files(step.out).items()
    assert contents(step.out) == contents(tmp_path / "uninterrupted")


def test_a_lost_or_changed_shard_is_written_again(step):
    step.run(step.out)
    before = contents(step.out)
    (lost, _), (changed, _), *others = large_files(step.out).items()
    (step.out / lost).unlink()
    flip_byte(step.out / changed, -1)
    step.run(step.out)
    assert contents(step.out) == before
    assert others and set(others) < large_files(step.out).items()


@pytest.mark.parametrize("changes", [{"seed": 1}, {"num_hidden_layers": 1}], ids=["values", "shards"])
def test_a_changed_source_leaves_nothing_of_the_old(step, tmp_path, changes):
    step.run(step.out)
    old = contents(step.out)
    step.make(**changes)
    step.run(step.out)
    step.run(tmp_path / "fresh")
    assert contents(step.out) == contents(tmp_path / "fresh") != old


def test_a_source_that_changes_during_the_run_is_refused(step, monkeypatch):
    sync = streaming.Stream.sync

    def touch_and_sync(stream):
        for name in large_files(step.source):
            (step.source / name).touch()
        sync(stream)

    monkeypatch.setattr(streaming.Stream, "sync", touch_and_sync)
    with pytest.raises(UserError, match="changed while it ran"):
        step.run(step.out)
    assert not (step.out / "manifest.json").exists()


def test_the_bytes_do_not_depend_on_the_cores(step, tmp_path):
    cores = torch.get_num_threads()
    try:
        for count in (1, 8):
            torch.set_num_threads(count)
            step.run(tmp_path / str(count))
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(cores)
    assert contents(tmp_path / "1") == contents(tmp_path / "8")


def test_a_second_writer_is_refused(step):
    with locked(step.out), pytest.raises(UserError, match="Another command is writing"):
        step.run(step.out)
    assert list(contents(step.out)) == [".lock"]


def test_free_space_is_checked_first(step, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(UserError, match=r"needs 0.\d MB more, but its disk has 0.1 MB free"):
        step.run(step.out)
    assert not large_files(step.out)


def test_a_failed_write_names_the_file_and_leaves_no_part_of_it(step, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(streaming.Stream, "_write", disk_full)
    with pytest.raises(OSError, match=f"No space left on device: '{step.out}"):
        step.run(step.out)
    assert set(contents(step.out)) == {".lock", ".milepost/claim.json"}


def test_no_other_files_are_overwritten(step, model, tmp_path):
    other = model(name="other")
    quantize(other, tmp_path / "fp8")
    convert(other, tmp_path / "converted")
    before = contents(tmp_path)
    refusals = {
        step.source: "only reads",
        step.source / "inside": "only reads",
        other: "already holds",
        tmp_path / ("converted" if step.name == "quantize" else "fp8"): "holds the output of `milepost",
    }
    for folder, message in refusals.items():
        with pytest.raises(UserError, match=message):
            step.run(folder)
    assert contents(tmp_path) == before


def test_a_log_shows_the_rate_and_the_time_left(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(streaming, "LOG_SECONDS", 0.001)
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    quantize(model(), tmp_path / "out")
    assert re.search(
        r"quantize: [\d.]+ MB of 0.3 MB written, [\d.]+ MB/s, \d+s left", capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_mistake_at_the_command_line_exits_with_2(tmp_path):
    command = [sys.executable, "-m", "milepost", "export", tmp_path, tmp_path / "out", "--dtype", "int4"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "--dtype is 'int4'" in result.stderr
