import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

from milepost.errors import UserError
from milepost.store import Manifest, hash_file
from milepost.store import hub as hub_module
from milepost.store.hub import resolve_revision
from milepost.weights.convert import convert
from milepost.weights.download import download
from milepost.weights.export import export
from tests.runs import SMOLLM_COMMIT
from tests.weights.folders import assert_same, contents, edit_json, flip_byte, load, times
from tests.weights.hub_server import Hub

TOKEN = "hf_madeUpForThisTest"
NOT_NEEDED = dict.fromkeys(
    ("pytorch_model.bin", "modeling.py", "consolidated.safetensors", "onnx/config.json"), b"x"
)


@pytest.fixture
def files(model, in_pieces):
    return contents(model("llama"))


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    server = Hub()
    server.push(files | NOT_NEEDED)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield server
    server.close()


def revision_of(folder):
    return Manifest.read(folder / "manifest.json").settings["revision"]


def test_only_the_needed_files_are_fetched_and_none_is_copied(hub, files, tmp_path):
    out = tmp_path / "out"
    download("org/model", out)
    assert sorted(hub.fetched()) == sorted(files)
    assert all((out / name).resolve().is_relative_to(tmp_path / "cache") for name in files)
    manifest = Manifest.read(out / "manifest.json")
    assert manifest.settings == {"source": "org/model", "revision": hub.branches["main"]}
    assert manifest.outputs == {name: hash_file(tmp_path / "hf" / name) for name in files}
    assert not any(AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)[1].values())


def test_the_code_that_a_config_names_is_fetched_with_what_it_imports(hub, files, tmp_path):
    config = json.loads(files["config.json"]) | {
        "auto_map": {"AutoModel": "own.Model", "AutoConfig": "a/b--c.D"}
    }
    code = {"own.py": b"from .layers import Layer", "layers.py": b"from . import sizes", "sizes.py": b"1 / 0"}
    hub.push(files | NOT_NEEDED | code | {"config.json": json.dumps(config).encode()})
    download("org/model", tmp_path / "out")
    assert sorted(hub.fetched()) == sorted(files | code)
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").glob("*.py")} == code


def test_a_folder_keeps_its_commit_and_needs_no_hub(hub, files, model, tmp_path):
    out = tmp_path / "out"
    download("org/model", out)
    first, before = revision_of(out), times(out)
    second = hub.push(contents(model("llama", name="newer", num_hidden_layers=1)))
    hub.requests.clear()
    download("org/model", out)
    assert times(out) == before
    (out / "manifest.json").unlink()
    download("org/model", out)
    assert (revision_of(out), hub.requests) == (first, [])

    download("org/model", out, second)
    assert revision_of(out) == second
    assert_same(load(out), load(tmp_path / "newer"))


def test_a_folder_may_be_named_like_its_model(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        download("org/model", Path("org/model"))
    assert revision_of(tmp_path / "org/model") == hub.branches["main"]


def test_an_emptied_cache_is_filled_again(hub, tmp_path):
    download("org/model", tmp_path / "out")
    shutil.rmtree(tmp_path / "cache")
    download("org/model", tmp_path / "out")
    assert_same(load(tmp_path / "out"), load(tmp_path / "hf"))


@pytest.mark.parametrize("cache", ["whole", "without its listing"])
def test_offline_mode_uses_the_cache(hub, tmp_path, monkeypatch, cache):
    download("org/model", tmp_path / "first")
    if cache != "whole":
        shutil.rmtree(tmp_path / "cache/models--org--model/trees")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    download("org/model", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "first")
    with pytest.raises(UserError, match=r"Offline mode is on.*org/other"):
        download("org/other", tmp_path / "other")
    assert not hub.requests


@pytest.mark.parametrize(
    ("source", "revision", "refuse", "message"),
    [
        ("org/typo", "main", {}, "The hub has no model org/typo.*If it is private"),
        ("org/model", "v9", {}, "org/model has no revision 'v9'"),
        ("org/model", "0" * 40, {}, "org/model has no such revision"),
        ("org/model", "main", {"/resolve/": (403, "GatedRepo")}, "is gated. Ask for access"),
        ("org/model", "main", {"": (403, "")}, r"refused the model org/model \(HTTP 403\)"),
        ("org/model", "main", {"": (503, "")}, "answered HTTP 503.*Try again later"),
        ("org/model", "main", {"": (200, "")}, r"Cannot reach the hub .*DecodingError"),
        ("org/model/extra", "main", {}, "neither a local path nor a hub id"),
        ("./absent", "main", {}, "There is no folder"),
    ],
)
def test_a_refusal_says_what_to_do(hub, tmp_path, source, revision, refuse, message):
    hub.refuse = refuse
    with pytest.raises(UserError, match=message) as caught:
        download(source, tmp_path / "out", revision)
    assert TOKEN not in str(caught.value)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("state", ["silent", "closed"])
def test_an_unreachable_hub_takes_a_bounded_time(hub, monkeypatch, state):
    monkeypatch.setattr(hub_module, "TIMEOUT_SECONDS", 0.1)
    hub.silent.set() if state == "silent" else hub.close()
    with pytest.raises(
        UserError, match=r"Cannot reach the hub at 127.0.0.1.* data set org/model.*HF_ENDPOINT"
    ):
        resolve_revision("org/model", "main", "dataset")


def test_an_interrupted_download_goes_on(hub, files, tmp_path):
    hub.refuse = {"model-00002": (403, "")}
    with pytest.raises(UserError):
        download("org/model", tmp_path / "out")
    hub.refuse = {}
    download("org/model", tmp_path / "out")
    assert sorted(hub.fetched()) == sorted(files)


def test_free_space_is_checked_before_the_weights(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "milepost.weights.output.shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=9))
    )
    with pytest.raises(UserError, match=r"cache needs 0.2 MB more"):
        download("org/model", tmp_path / "out")
    assert not [name for name in hub.fetched() if name.endswith(".safetensors")]


def test_pickles_are_not_fetched(hub, files, tmp_path):
    hub.push({"config.json": files["config.json"], "pytorch_model.bin": b"x"})
    with pytest.raises(UserError, match="org/model has its weights only as pickles"):
        download("org/model", tmp_path / "out")
    assert hub.fetched() == ["config.json"]


def test_damage_in_the_cache_is_found_by_the_next_step(hub, tmp_path):
    download("org/model", tmp_path / "first")
    flip_byte(next((tmp_path / "first").glob("*.safetensors")), -2)
    download("org/model", tmp_path / "out")
    with pytest.raises(UserError, match=r"blobs/\w+ has the SHA-256"):
        convert(tmp_path / "out", tmp_path / "checkpoint")


def test_a_local_folder_of_any_family_is_linked_and_never_written(model, tmp_path):
    source = model()
    edit_json(source / "config.json", model_type="unheard_of")
    before = times(source)
    download(source, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).readlink() for name in before} == {
        name: source / name for name in before
    }
    with pytest.raises(UserError, match="only reads"):
        download(source, source)
    assert times(source) == before


@pytest.mark.slow
def test_the_command_uses_the_mirror(hub, tmp_path):
    environment = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
    }
    command = [sys.executable, "-m", "milepost", "download", "org/model", tmp_path / "out"]
    hub.refuse = {"/resolve/": (401, "GatedRepo")}
    refused = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "gated" in refused.stderr and TOKEN not in refused.stderr and "Traceback" not in refused.stderr
    hub.refuse = {}
    subprocess.run(command, env=environment, check=True)
    assert revision_of(tmp_path / "out") == hub.branches["main"]


@pytest.mark.slow
def test_a_real_model_goes_there_and_back(tmp_path):
    download("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "hf", SMOLLM_COMMIT)
    convert(tmp_path / "hf", tmp_path / "checkpoint")
    export(tmp_path / "checkpoint", tmp_path / "back")
    assert_same(load(tmp_path / "back"), load(tmp_path / "hf"))
    assert AutoTokenizer.from_pretrained(tmp_path / "back").chat_template
    shutil.rmtree(tmp_path)
