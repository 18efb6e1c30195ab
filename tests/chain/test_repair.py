"""A written checkpoint is safe, and a damaged file is made again or named as lost."""

import os
import shutil
import signal
import time

import pytest

from milepost.chain import stopping
from milepost.errors import MilepostError, UserError
from milepost.maintenance.status import statuses
from milepost.maintenance.verifying import verify
from milepost.store import link
from tests.standin import PHASES, WEIGHTS, Killed, Tiny, fail_at, outcome


@pytest.mark.parametrize("phase", PHASES)
def test_a_run_that_is_killed_in_any_phase_ends_as_an_undisturbed_one(tiny, undisturbed, phase):
    with pytest.raises(Killed):
        tiny.go(reach=fail_at(phase, 1 if phase in ("start", "export") else 2))
    assert outcome(run := tiny.go()) == undisturbed and verify(run)[1] == []


@pytest.mark.parametrize("background", ["false", "true"])
@pytest.mark.parametrize(("phase", "time"), [("send", 2), ("eval", 1)])
def test_a_checkpoint_is_whole_before_what_follows_it_can_fail(tiny, phase, time, background):
    with pytest.raises(Killed):
        tiny.go(f"train.async_save={background}", reach=fail_at(phase, time))
    assert tiny.name()[1].saved_steps() == [2]


def test_an_evaluation_that_always_fails_does_not_block_training(tiny):
    def reach(phase):
        if phase == "eval":
            raise UserError("It cannot be graded.")

    for saved in ([2], [2, 4]):
        with pytest.raises(UserError, match="cannot be graded"):
            tiny.go(reach=reach)
        assert tiny.name()[1].saved_steps() == saved
    assert [row.get("eval/held", "not due") for row in tiny.go(reach=reach).read_metrics()] == [
        "not due",
        None,
    ] * 2


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_the_step_and_a_second_stops_at_once(tiny, undisturbed, number, ending):
    def signalled(times):
        def reach(phase):
            for again in range(times) if phase == "train" else ():
                time.sleep(0.4 * again)
                os.kill(os.getpid(), number)

        return reach

    for times, saved in ((2, []), (1, [1])):
        with pytest.raises(ending):
            tiny.go(reach=signalled(times))
        assert tiny.name()[1].saved_steps() == saved
    assert outcome(tiny.go()) == undisturbed


def test_ctrl_c_does_not_wait_for_a_long_step(tiny, monkeypatch):
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(KeyboardInterrupt):
        tiny.go(
            reach=lambda phase: phase == "train" and (os.kill(os.getpid(), signal.SIGINT), time.sleep(100))
        )
    assert tiny.name()[1].saved_steps() == []


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    (tiny := Tiny(tmp_path_factory.mktemp("finished"))).go()
    return tiny


def copy_of(finished, folder):
    return Tiny(shutil.copytree(finished.path, folder / "copy", symlinks=True))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "garbled"])
@pytest.mark.parametrize(
    "name",
    [
        "run.json", "recipe.yaml", "metrics.jsonl", "progress.json", "attempts.jsonl", "chat_template.jinja",
        "code/reward/part.py", "code/reward/manifest.json", "data/train.jsonl", "data/train.manifest.json",
        "eval/*/problems.jsonl", "eval/*/step0/responses.jsonl", "eval/*/step4/manifest.json",
        "eval/*/step4/problems.jsonl", "eval/*/live2/responses.jsonl", "models/step4/model.safetensors",
        "models/step4/manifest.json", "trained/step4.json", "trained/step4.metrics.jsonl", "scores.json",
    ],
)  # fmt: skip
def test_the_same_command_makes_a_damaged_file_again(finished, undisturbed, tmp_path, name, fault):
    tiny = copy_of(finished, tmp_path)
    [file] = tiny.name()[1].path.glob(name)
    file.unlink() if fault == "missing" else file.write_bytes(b"\xff{\n")
    assert len(statuses(tiny.results)) == 1
    assert outcome(run := tiny.go(reach=fail_at("train"))) == undisturbed and verify(run)[1] == []


def test_a_last_checkpoint_that_is_damaged_before_its_export_is_trained_again(tiny, undisturbed):
    with pytest.raises(Killed):
        tiny.go(reach=fail_at("export"))
    (tiny.name()[1].checkpoint(4) / "weights").write_text("other")
    assert outcome(tiny.go()) == undisturbed


@pytest.mark.parametrize("lost", ["*/manifest.json", "*/weights"])
def test_weights_that_nothing_leads_to_are_named_as_lost(finished, tmp_path, lost):
    run = (tiny := copy_of(finished, tmp_path)).name()[1]
    for file in run.checkpoints.glob(lost):
        file.unlink()
    (run.export(4) / WEIGHTS).unlink()
    assert [status.stage for status in statuses(tiny.results)] == ["damaged"]
    with pytest.raises(MilepostError, match=r"weights of step 4 are lost: .*model.safetensors is missing"):
        tiny.go()
    assert run.scores.exists() and list(run.path.glob("eval/*/step4/responses.jsonl"))


def test_a_folder_without_its_record_is_not_taken_for_another_run(finished, tmp_path):
    from milepost.chain.freeze import freeze

    run = (tiny := copy_of(finished, tmp_path)).name()[1]
    run.record.unlink()
    with pytest.raises(UserError, match="nothing else shows"):
        freeze(tiny.name("seed=1")[0], run)


@pytest.mark.parametrize(("name", "text"), [("metrics.jsonl", "{\n"), ("recipe.yaml", "")])
def test_one_damaged_run_hides_no_other(finished, tmp_path, name, text):
    run = (tiny := copy_of(finished, tmp_path)).name()[1]
    (shutil.copytree(run.path, run.path.with_name("0")) / name).write_text(text)
    damaged, whole = statuses(tiny.results)
    assert (damaged.stage, whole.stage) == ("damaged", "finished") and name in damaged.failure


def test_a_copy_that_followed_the_links_goes_on(finished, undisturbed, tmp_path):
    tiny = Tiny(shutil.copytree(finished.path, tmp_path / "copy"))
    shutil.copytree((run := tiny.name()[1]).path, run.path.with_name("latest"))
    link(run.path.with_name("latest"), run.path)
    assert outcome(tiny.go()) == undisturbed and len(statuses(tiny.results)) == 1
