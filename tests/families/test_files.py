"""Every family's table against transformers, and its files through `convert`, `export` and `quantize`."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from milepost.errors import UserError
from milepost.models import Architecture, read_config
from milepost.models.architecture import families
from milepost.models.keys import check_keys, unknown_keys
from milepost.plan.sizes import sizes_of
from milepost.recipe import load_recipe
from milepost.rollout.buckets import Bucketer
from milepost.weights import read_tensors
from milepost.weights.convert import convert
from milepost.weights.download import download
from milepost.weights.export import export
from milepost.weights.plain import PlainTensors
from milepost.weights.quantize import quantize
from tests.families.folders import UNTRAINED, in_transformers, published
from tests.models.tiny import EVERY_FAMILY
from tests.weights.conftest import in_pieces  # noqa: F401
from tests.weights.folders import assert_same, edit_json, load

pytestmark = pytest.mark.usefixtures("in_pieces")


def round_trip(source):
    convert(source, converted := source.with_name(f"{source.name}-converted"))
    export(converted, back := source.with_name(f"{source.name}-back"))
    return back


def counted_by_transformers(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).num_parameters()


def test_the_suite_has_every_family():
    assert {families()[config["model_type"]] for config in EVERY_FAMILY.values()} == set(families().values())


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_export_gives_back_the_bytes_that_convert_took(tmp_path, family):
    tensors = published(family, tmp_path / "hf", torch.bfloat16)
    assert_same(load(back := round_trip(tmp_path / "hf")), tensors)
    assert (back / "config.json").read_bytes() == (tmp_path / "hf" / "config.json").read_bytes()


@pytest.mark.parametrize("family", UNTRAINED)
def test_a_source_in_fp8_keeps_what_is_not_trained(tmp_path, family):
    tensors = published(family, tmp_path / "hf", torch.bfloat16)
    quantize(tmp_path / "hf", tmp_path / "fp8")
    small, kept = (
        load(tmp_path / "fp8"),
        read_config(tmp_path / "fp8")["quantization_config"]["modules_to_not_convert"],
    )
    for name in (name for name, tensor in small.items() if name.endswith(".weight") and tensor.ndim == 2):
        assert "embed" in name or (small[name].dtype == torch.float8_e4m3fn) != (
            name.removesuffix(".weight") in kept
        )
    back, plain = dict(read_tensors(round_trip(tmp_path / "fp8"))), PlainTensors(tmp_path / "fp8")
    assert_same(back, {name: plain.read(name) for name in plain.stored})
    assert all(
        small[name].equal(tensors[name]) and back[name].equal(tensors[name]) for name in UNTRAINED[family]
    )
    in_transformers(tmp_path / "fp8-back")


def test_an_export_has_the_code_that_the_original_loads_with_and_none_of_it_has_run(
    tmp_path, monkeypatch, capsys
):
    tensors, ran = published("kimi_k2", hf := tmp_path / "hf"), tmp_path / "ran"
    code = {
        "settings.py": "import transformers\nclass Config(transformers.DeepseekV3Config): model_type = 'kimi_k2'",
        "mark.py": f"from pathlib import Path\nPath({str(ran)!r}).touch()",
        "network.py": "import transformers\nfrom .mark import Path\nfrom .settings import Config\n"
        "class Model(transformers.DeepseekV3ForCausalLM): config_class = Config",
    }
    for name, text in (code | {"unrelated.py": ""}).items():
        (hf / name).write_text(text)
    edit_json(
        hf / "config.json",
        auto_map={"AutoConfig": "settings.Config", "AutoModelForCausalLM": "network.Model"},
    )
    download(hf, tmp_path / "downloaded")
    back = round_trip(tmp_path / "downloaded")
    assert {file.name: file.read_text() for file in back.glob("*.py")} == code and not ran.exists()

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [*sys.path])
    model = AutoModelForCausalLM.from_pretrained(back, trust_remote_code=True)
    assert ran.exists() and model.lm_head.weight.equal(tensors["lm_head.weight"])

    (tmp_path / "downloaded-converted" / "hf" / "network.py").unlink()
    export(tmp_path / "downloaded-converted", tmp_path / "without")
    assert "lacks network.py" in capsys.readouterr().err


def test_a_multi_token_head_in_fp8_is_exported_dequantised(tmp_path):
    published("deepseek_v3", tmp_path / "hf", torch.bfloat16)
    quantize(tmp_path / "hf", tmp_path / "fp8")
    (tmp_path / "fp8" / "manifest.json").unlink()
    tensors, name = load(tmp_path / "fp8"), "model.layers.4.self_attn.o_proj.weight"
    head = {
        name: torch.full((64, 64), 1.5).to(torch.float8_e4m3fn),
        f"{name}_scale_inv": torch.full((1, 1), 4.0),
    }
    save_file(
        {key: value.clone() for key, value in tensors.items()} | head, tmp_path / "fp8" / "model.safetensors"
    )
    back = load(round_trip(tmp_path / "fp8"))
    assert back[name].equal(torch.full((64, 64), 6.0).bfloat16()) and f"{name}_scale_inv" not in back


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    plain, packed = published("gpt_oss", hf := tmp_path / "hf", torch.bfloat16), {}
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = plain[name].shape
        blocks = packed[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = packed[f"{name}_scales"] = torch.randint(118, 128, blocks.shape[:3], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(
        {name: value for name, value in plain.items() if not name.endswith("_proj")} | packed,
        hf / "model.safetensors",
    )
    (hf / "config.json").write_text(
        json.dumps(read_config(hf) | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    download(hf, tmp_path / "downloaded")
    for folder in (round_trip(hf), tmp_path / "downloaded"):
        assert_same(load(folder), plain)
        assert "quantization_config" not in read_config(folder)
    assert PlainTensors(hf).read(name).equal(plain[name])
    with pytest.raises(UserError, match="no engine reads in block FP8"):
        quantize(hf, tmp_path / "fp8")


def test_a_text_model_that_transformers_saved_is_read(tmp_path):
    config = AutoConfig.for_model(**EVERY_FAMILY["qwen3_5_moe"] | {"model_type": "qwen3_5_moe_text"})
    (model := AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path / "hf")
    assert_same(in_transformers(round_trip(tmp_path / "hf")).state_dict(), model.state_dict())


def test_so_is_one_that_it_loaded_from_a_published_folder(tmp_path):
    """Only then does it save the names that the tensors have beside a vision tower."""
    published("qwen3_5_moe", tmp_path / "published")
    (model := in_transformers(tmp_path / "published")).save_pretrained(tmp_path / "hf")
    assert "model.language_model.norm.weight" in load(tmp_path / "hf")
    assert_same(in_transformers(round_trip(tmp_path / "hf")).state_dict(), model.state_dict())


def test_no_bucket_parts_the_projections_that_sglang_joins(tmp_path):
    published("deepseek_v3", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    tensors = [(name, stored[name]) for name in Architecture.read(tmp_path).tensors()]
    for bucket in Bucketer(tmp_path, True, 1).buckets(tensors):
        joined = [
            entry.name for entry in bucket.entries if "q_a_proj" in entry.name or "kv_a_proj" in entry.name
        ]
        assert len(joined) in (0, 4)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "gpt-oss-20b"])
def test_a_published_config_has_the_parameters_that_transformers_counts(shared, name):
    config = json.loads((shared / "models" / name / "config.json").read_text())
    check_keys(config)
    assert unknown_keys(config) == []
    model = Architecture.from_config(config)
    assert Architecture.from_config(sizes_of(config)) == model
    assert model.parameters == counted_by_transformers(config)


def test_so_has_the_recipe_of_glm():
    sizes = load_recipe("glm4_5_355b").model.sizes
    assert Architecture.from_config(sizes).parameters == counted_by_transformers(sizes)
