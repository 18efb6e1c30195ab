"""Export from checkpoints that torch itself wrote. Those of Megatron are in test_megatron.py."""

import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from transformers import AutoModelForCausalLM

from milepost.errors import UserError
from milepost.models import read_config
from milepost.weights.convert import convert
from milepost.weights.export import export
from tests.families.folders import published
from tests.weights.folders import assert_same, edit_json, flip_byte, load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
EMBEDDING, FC2 = "embedding.word_embeddings.weight", "decoder.layers.mlp.experts.experts.linear_fc2.weight"


@pytest.fixture
def converted(model, in_pieces, tmp_path):
    convert(model(dtype=torch.float32, num_experts=2), tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.fixture
def state(converted):
    return read_state(converted)


def read_state(converted):
    """Return Megatron's whole, stacked tensors."""
    entries = dcp.FileSystemReader(converted / "release").read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size) for key, e in entries.items() if isinstance(e, TensorStorageMetadata)}
    dcp.load(state, checkpoint_id=converted / "release", no_dist=True)
    return state


def export_state(state, tmp_path, **options):
    dcp.save(state, checkpoint_id=tmp_path / "saved", no_dist=True)
    export(tmp_path / "saved", tmp_path / "back", tmp_path / "hf", **options)
    return load(tmp_path / "back")


def test_padding_and_the_optimizer_are_left_behind(state, tmp_path):
    state[EMBEDDING] = torch.cat([state[EMBEDDING], torch.full((64, 64), torch.nan)])
    state |= {f"optimizer.state.exp_avg.{FC2}": torch.ones(3), "chained_1.optimizer.step": torch.ones(1)}
    assert_same(export_state(state | {"iteration": 7}, tmp_path), load(tmp_path / "hf"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "back").dtype == torch.float32


def test_megatrons_multi_token_head_gives_way_to_the_originals(tmp_path, capsys):
    """Release 62fdca2 builds and saves one for GLM-4.5 on Transformer Engine's layers."""
    tensors = published("glm4_moe", tmp_path / "hf")
    convert(tmp_path / "hf", tmp_path / "checkpoint")
    state = read_state(tmp_path / "checkpoint") | {"mtp.layers.0.enorm.weight": torch.ones(64)}
    assert_same(export_state(state, tmp_path), tensors)
    assert "multi-token head" in capsys.readouterr().err


def test_a_chunk_may_have_any_strides_and_a_key_a_module(state, tmp_path):
    state[FC2] = state[FC2].mT.contiguous().mT
    assert_same(
        export_state({f"module.{key}": t for key, t in state.items()}, tmp_path), load(tmp_path / "hf")
    )


def test_a_cast_is_rounded_once_and_stated_in_the_config(converted, tmp_path):
    export(converted, tmp_path / "back")
    export(converted / "release", tmp_path / "back", dtype="bf16")
    assert_same(load(tmp_path / "back"), {name: t.bfloat16() for name, t in load(tmp_path / "hf").items()})
    assert read_config(tmp_path / "back")["torch_dtype"] == "bfloat16"


def test_a_cast_that_overflows_is_refused(state, tmp_path):
    state[FC2][1, 0, 2, 3] = 1e5
    message = r"layers.1.mlp.experts.0.down_proj.weight, as float16, is not finite: it has inf at \[2, 3\]"
    with pytest.raises(UserError, match=message):
        export_state(state, tmp_path, dtype="float16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, r"has the shape \[2, 64\], but config.json gives \[1, 64\]"),
        ({"num_experts": 4}, r"router.weight has the shape \[2, 2, 64\]"),
        ({"vocab_size": 321}, r"\[320, 64\], but config.json gives \[321, 64\]"),
        ({"tie_word_embeddings": True}, "holds output_layer.weight, which the model has no place for"),
        ({"attention_bias": True}, "lacks decoder.layers.self_attention.linear_proj.bias"),
    ],
)
def test_the_config_of_another_model_is_refused(converted, tmp_path, changes, message):
    edit_json(tmp_path / "hf/config.json", **changes)
    with pytest.raises(UserError, match=message):
        export(converted, tmp_path / "back", tmp_path / "hf")


def with_chunks(change):
    def damage(release):
        metadata = pickle.loads((release / ".metadata").read_bytes())
        change(metadata.state_dict_metadata[FC2].chunks)
        (release / ".metadata").write_bytes(pickle.dumps(metadata))

    return damage


FILE = "__2_0.distcp"
FAULTS = {
    "flipped bit": (lambda release: flip_byte(release / FILE, 5000), f"{FILE} is damaged, in a chunk of"),
    "broken zip": (lambda release: flip_byte(release / FILE, 0), f"{FILE} is damaged"),
    "cut file": (lambda release: os.truncate(release / FILE, 5000), f"{FILE} is truncated: it has 5,000"),
    "lost file": (lambda release: (release / FILE).unlink(), f"{FILE} is missing"),
    "lost expert": (with_chunks(list.pop), rf"{FC2}\[1, 1\] leave a gap"),
    "doubled expert": (with_chunks(lambda chunks: chunks.append(chunks[0])), rf"{FC2}\[0, 0\] .* overlap"),
    "cut metadata": (lambda release: os.truncate(release / ".metadata", 500), ".metadata is damaged"),
    "unfinished": (lambda release: (release / ".metadata").unlink(), "not a finished torch_dist checkpoint"),
    "zarr": (
        lambda release: edit_json(release / "metadata.json", sharded_backend="zarr"),
        "zarr.*torch_dist",
    ),
    "no config": (lambda release: (release.parent / "hf").rename(release / "gone"), "with --hf"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(converted, tmp_path, fault):
    damage, message = FAULTS[fault]
    damage(converted / "release")
    with pytest.raises(UserError, match=message):
        export(converted, tmp_path / "back")
    assert not [*tmp_path.glob("back/manifest.json"), *tmp_path.glob("back/config.json")]


def test_a_flipped_bit_is_found_in_a_chunk_that_is_read_out_of_order(state, tmp_path):
    qkv = state["decoder.layers.self_attention.linear_qkv.weight"]
    dcp.save(state, checkpoint_id=tmp_path / "saved", no_dist=True)
    file = tmp_path / "saved/__0_0.distcp"
    flip_byte(file, file.read_bytes().index(qkv[1, 200].numpy().tobytes()))
    with pytest.raises(UserError, match=r"damaged, in a chunk of .*linear_qkv.weight"):
        export(tmp_path / "saved", tmp_path / "back", tmp_path / "hf")


def test_nothing_in_the_metadata_is_run(converted, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = converted / "release/.metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.planner_data = MakesFolder()
    path.write_bytes(pickle.dumps(metadata))
    export(converted, tmp_path / "back")
    assert not (tmp_path / "ran").exists()
    assert_same(load(tmp_path / "back"), load(tmp_path / "hf"))
