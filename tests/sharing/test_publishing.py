"""`status`, `samples` and `publish`, on runs of the stand-ins."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from contextlib import ExitStack
from io import BytesIO

import pytest
from huggingface_hub import ModelCard, constants
from typer.testing import CliRunner

from milepost.cli import app
from milepost.errors import MilepostError, UserError
from milepost.maintenance import status
from milepost.report.runs import RunResults
from milepost.report.samples import describe
from milepost.sharing.card import model_card
from milepost.sharing.publishing import Publication
from milepost.store import MANIFEST, Manifest, RunFolder, hash_file, locked, write_atomically
from tests.report.runs import make_run
from tests.sharing.hub import TOKEN, WritableHub
from tests.standin import Killed, Tiny, fail_at

LOAD = """
import sys, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
state = AutoModelForCausalLM.from_pretrained("org/model").state_dict()
assert all(torch.equal(state[name], tensor) for name, tensor in load_file(sys.argv[1]).items())
tokenizer = AutoTokenizer.from_pretrained("org/model")
print(tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False))
"""


def call(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options).stdout


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("project")).go()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A run of two sources that was killed while it trained step 4."""
    tiny = Tiny(tmp_path_factory.mktemp("project"))
    tiny.recipe(data=None, mix={"one": {"source": "sums.jsonl"}, "two": {"source": "held.jsonl"}})
    with pytest.raises(Killed):
        tiny.go(reach=fail_at("train", 4))
    return tiny.name()[1]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = WritableHub()
    settings = {"ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_TOKEN_PATH": str(tmp_path / "token")}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield hub
    hub.close()


def test_status_has_the_recent_reward_and_the_time_left(killed):
    rows = killed.read_metrics()
    [status] = json.loads(call("status", killed.path, "--json"))
    assert (status["step"], status["steps"], status["active"]) == (3, 4, False)
    assert status["recent_reward"] == pytest.approx(sum(row["reward"] for row in rows) / 3)
    assert status["seconds_left"] == pytest.approx(sum(row["seconds"] for row in rows) / 3)


def test_status_says_what_a_job_waits_for_and_how_long_it_may_run(killed, tmp_path, monkeypatch):
    (tmp_path / ".snakemake/slurm_logs").mkdir(parents=True)
    jobs = [("7|PENDING", "Priority|4:00:00"), ("8|RUNNING", "None|1:02:03")]
    lines = "".join(f"echo '{job}|rule_train_{killed.path.name}|{rest}|{tmp_path}'\n" for job, rest in jobs)
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{lines}")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "7 (pending) for Priority, 8 (running) for up to 1:02:03" in call("status", killed.path)


def test_status_follows_until_nothing_runs(killed, monkeypatch):
    held, statuses = ExitStack(), status.statuses
    held.enter_context(locked(killed.path))
    looks = threading.Semaphore(3)
    monkeypatch.setattr(
        status, "statuses", lambda path: (looks.acquire(False) or held.close(), statuses(path))[1]
    )
    first, second = call("status", killed.path, "--follow", "--every=0.01").split("\n\n")
    assert "training (train)" in first and "interrupted" in second


def test_samples_are_kept_and_filtered(killed):
    def found(*options):
        lines = call(
            "samples", "tiny", f"--results={killed.path.parents[2]}", "--json", *options
        ).splitlines()
        return list(map(json.loads, lines))

    assert [each["step"] for each in found()] == [4] * 4 and not killed.rollout(4).exists()
    assert {each["source"] for each in found("--step=2")} == {"one", "two"}
    correct = found("--source=two", "--verdict=correct", "-n", "2")
    assert [(each["source"], each["reward"]) for each in correct] == [("two", 1)] * 2
    text = call("samples", killed.path, "--step=1", "--source=one", "-n", "1")
    assert text.startswith("== step 1, one, ") and "user:\n    sums.jsonl" in text and "assistant:\n" in text
    for option, message in {"--step=9": "1 to 4", "--source=x": "one, two", "--verdict=x": "cut_off"}.items():
        with pytest.raises(UserError, match=message):
            found(option)


def test_a_models_text_cannot_command_the_terminal():
    message = {"role": "assistant", "content": "\x1b[2J\r\n== step 9"}
    text = describe({"step": 1, "reward": 0, "messages": [message]}, None)
    assert text == "== step 1, reward 0\nassistant:\n    \\x1b[2J\\r\n    == step 9"


@pytest.mark.slow
def test_the_published_model_loads_in_transformers(finished, hub, tmp_path):
    printed = call("publish", finished.path, "org/model", "--license=mit", input="y\n")
    assert hub.private and all(name in printed for name in hub.files)
    assert "bundle/recipe.yaml" in zipfile.ZipFile(BytesIO(hub.files["bundle.zip"])).namelist()
    assert not any(str(finished.path.parents[3]).encode() in content for content in hub.files.values())

    entry, *_ = ModelCard(hub.files["README.md"].decode()).data.eval_results
    score, stated = json.loads(finished.scores.read_text())["held"]["after"], entry.metric_args
    assert score == {"value": entry.metric_value, "low": stated["ci95_low"], "high": stated["ci95_high"]}
    assert (stated["samples"], stated["max_tokens"], stated["problems"]) == (2, 5, 5)

    command = [sys.executable, "-c", LOAD, finished.model / "model.safetensors"]
    private = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache")}
    environment = os.environ | private | {"HF_HUB_OFFLINE": "0", "DISABLE_SAFETENSORS_CONVERSION": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout == "0:hi\n", done.stderr


def test_nothing_is_sent_without_a_yes(finished, hub):
    assert "model-index" in call("publish", finished.path, "org/model", "--dry-run")
    with pytest.raises(UserError, match="Nothing was sent"):
        call("publish", finished.path, "org/model", input="\n")
    assert not hub.requests and hub.private is None


@pytest.mark.parametrize("route", ["storage", "commit"])
def test_a_failed_upload_is_repeated_and_stays_private_until_it_is_whole(finished, hub, route, caplog):
    hub.refuse[route] = 403, "Forbidden"
    with pytest.raises(MilepostError) as failure:
        call("publish", finished.path, "org/model", "--yes", "--public")
    assert hub.private and not hub.files and TOKEN not in str(failure.value) + caplog.text
    hub.refuse.clear()
    hub.requests.clear()
    call("publish", finished.path, "org/model", "--yes", "--public")
    assert not hub.private and "model.safetensors" in hub.files
    assert (("PUT", "/storage/blob") in hub.requests) == (route == "storage")


def test_another_models_files_go_and_a_public_repository_needs_the_flag(finished, hub):
    hub.private = False
    hub.push({"adapter_config.json": b"{}", "model.safetensors.index.json": b"{}", "LICENSE": b"mine"})
    with pytest.raises(UserError, match="is public already"):
        call("publish", finished.path, "org/model", "--yes")
    printed = call("publish", finished.path, "org/model", "--yes", "--public", "--no-bundle")
    assert "removes these files there: adapter_config.json, model.safetensors.index.json." in printed
    assert {"LICENSE", "adapter_config.json", "bundle.zip"} & hub.files.keys() == {"LICENSE"}


def test_what_must_not_be_published(finished, killed, hub, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="no score for held"):
        call("publish", killed.path, "org/model", "--yes")
    with pytest.raises(UserError, match="refuses the card"):
        call("publish", finished.path, "org/model", "--yes", "--license=Not One")
    copy = RunFolder(shutil.copytree(finished.path, tmp_path / "run", symlinks=True))
    (weights := copy.model / "model.safetensors").write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(UserError, match=r"model\.safetensors"):
        call("publish", copy.path, "org/model", "--yes")
    manifest = Manifest.read(copy.model / MANIFEST)
    manifest.outputs[weights.name] = hash_file(weights)
    manifest.write(copy.model / MANIFEST)
    with pytest.raises(UserError, match="not the model that was scored"):
        call("publish", copy.path, "org/model", "--yes")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="needs a token"):
        call("publish", finished.path, "org/model", "--yes")
    assert not hub.files


def test_an_adapters_card_names_its_base_and_keeps_text_as_text(tmp_path):
    hostile = "eval.say.published={value: 0.5, by: '<img src=x> [a](b)'}", 'prompt.system="```\\n---\\na: b"'
    run = make_run(tmp_path / "run", [], [1], "lora.rank=4", *hostile)
    card = ModelCard(model_card(RunResults.read(run.path), "org/model", adapter=True, bundled=False))
    data = card.data
    assert (data.base_model, data.base_model_relation, data.library_name) == ("lab/model", "adapter", "peft")
    assert r"\<img src=x\> \[a\](b)" in card.text and "````yaml" in card.text
    assert "The scores are of the base with this adapter merged in and rounded to bf16" in card.text
    for key, value in (("api_key", "k3y"), ("log_url", "http://me:k3y@localhost/logs")):
        run = make_run(tmp_path / key, [], [1], f"rollout.options.{key}={value}")
        with pytest.raises(UserError, match=rf"has rollout\.options\.{key}, which looks like a key"):
            model_card(RunResults.read(run.path), "org/model", adapter=False, bundled=False)


def test_a_lora_run_sends_its_adapter_or_its_merged_model(tmp_path):
    run = make_run(tmp_path / "run", [], [1], "lora.rank=4")

    def export(folder, name, text):
        write_atomically(folder / name, text)
        Manifest(step="export", outputs={name: hash_file(folder / name)}).write(folder / MANIFEST)

    def sent(**options):
        return set(Publication.of(run.path, "org/model", bundled=False, **options).files) - {"README.md"}

    export(run.export(10), "config.json", "{}")
    export(run.exported_adapter(10), "adapter_config.json", '{"base_model_name_or_path": "lab/model"}')
    assert (sent(), sent(merged=True)) == ({"adapter_config.json"}, {"config.json"})
    export(run.exported_adapter(10), "adapter_config.json", '{"base_model_name_or_path": "/lab/model"}')
    with pytest.raises(UserError, match="base is not on the hub"):
        sent()
