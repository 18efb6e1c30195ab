"""Reading and exporting weights as Bridge's load path does, with no table of them."""

from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

from milepost.errors import UserError
from milepost.store import MANIFEST, Manifest, hash_file
from milepost.weights import read_tensors, whole
from milepost.weights.description import read_description
from milepost.weights.generate import generate_model
from milepost.weights.plain import PlainTensors
from tests.models.tiny import tiny_config


def test_a_tied_head_that_differs_from_the_embedding_is_refused(tmp_path):
    generate_model(tiny_config("qwen3", tie_word_embeddings=True), tmp_path)
    tensors, name = load_file(file := tmp_path / "model.safetensors"), "model.embed_tokens.weight"
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors | {"lm_head.weight": tensors[name].clone()}, file)
    assert PlainTensors(tmp_path).read(name).equal(tensors[name])
    save_file(tensors | {"lm_head.weight": tensors[name] + 1}, file)
    with pytest.raises(UserError, match="tie_word_embeddings"):
        PlainTensors(tmp_path).read(name)


def test_a_checkpoint_that_has_lost_a_shard_is_not_exported(tmp_path):
    generate_model(tiny_config("mistral"), source := tmp_path / "source")
    (checkpoint := tmp_path / "step1").mkdir()
    with patch.object(whole, "_SHARD_BYTES", 100_000):
        whole.save_tensors(read_tensors(source), source, saved := checkpoint / "hf")
    outputs = {f"hf/{file.name}": hash_file(file) for file in saved.iterdir()}
    Manifest(step="checkpoint", outputs=outputs).write(checkpoint / MANIFEST)
    whole.export_saved(checkpoint, saved, read_description(source), tmp_path / "whole")
    assert dict(read_tensors(tmp_path / "whole")).keys() == dict(read_tensors(source)).keys()
    (saved / "model-00002.safetensors").unlink()
    with pytest.raises(UserError, match=r"model-00002\.safetensors is missing"):
        whole.export_saved(checkpoint, saved, read_description(source), tmp_path / "torn")
