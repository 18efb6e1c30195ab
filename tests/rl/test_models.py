"""Whole runs of models with the quirks that real checkpoints have."""

import json
import subprocess
import sys
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from milepost.errors import GuardError
from milepost.models import read_config
from milepost.rl import run as rl
from milepost.weights.generate import generate_model
from milepost.weights.quantize import quantize
from tests.models.tiny import tiny_config
from tests.runs import column, sampled, tiny_settings, train, write_recipe

pytestmark = pytest.mark.slow


def train_from(source, *overrides, **options):
    settings = [f"model.source={source}", "model.sizes=null", "train.steps=2", "guards.logprob_gap=1e-4"]
    run = train(source.with_name("run"), *settings, *overrides, **options)
    assert min(column(run, "grad_norm")) > 0
    return run


@pytest.mark.parametrize("load", ["bridge", "torch_dist"])
def test_an_fp8_source_trains_on_either_path(tmp_path, load):
    generate_model(tiny_config("qwen3"), tmp_path / "plain")
    quantize(tmp_path / "plain", tmp_path / "fp8")
    train_from(tmp_path / "fp8", f"model.load={load}")


@pytest.mark.parametrize("load", ["bridge", "torch_dist"])
def test_nemotron_trains_as_transformers_saves_it(tmp_path, load):
    generate_model(tiny_config("nemotron"), tmp_path / "saved")
    tensors = load_file(file := tmp_path / "saved" / "model.safetensors")
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
    save_file(tensors, file, {"format": "pt"})
    train_from(tmp_path / "saved", f"model.load={load}")


def test_a_recipes_rope_scaling_reaches_the_trainer_the_engine_and_the_export(tmp_path):
    generate_model(tiny_config("qwen3", max_position_embeddings=64), tmp_path / "model")
    scaling = "model.rope_scaling={type: yarn, factor: 4}"
    run = train_from(tmp_path / "model", scaling, "rollout.max_tokens=70", "rollout.prompts=2", export=True)
    assert max(len(tokens) for step in sampled(run) for tokens in step) == 70
    config = AutoModelForCausalLM.from_pretrained(run.model).config
    assert (config.max_position_embeddings, config.rope_parameters["factor"]) == (256, 4)
    assert "rope_scaling" not in read_config(tmp_path / "model")
    assert all(
        mean < high < 1e-4
        for mean, high in zip(column(run, "logprob_gap"), column(run, "logprob_gap_p99"), strict=True)
    )


def test_the_probe_finds_an_engine_that_differs_only_at_far_positions(tmp_path):
    generate_model(tiny_config("qwen2"), tmp_path / "other")
    config = read_config(tmp_path / "other") | {
        "use_sliding_window": True,
        "sliding_window": 100,
        "max_window_layers": 0,
    }
    (tmp_path / "other" / "config.json").write_text(json.dumps(config))
    start = rl.start_fleet

    def start_another(nodes, placement, recipe, folder, logs):
        return start(nodes, placement, recipe, tmp_path / "other", logs)

    with (
        patch.object(rl, "start_fleet", start_another),
        pytest.raises(GuardError, match=r"Before any.*\(1\) rope"),
    ):
        train(tmp_path / "run", "rollout.max_tokens=200", family="qwen2")
    assert (tmp_path / "run" / "metrics.jsonl").exists() is False


def test_one_process_compares_each_cell_of_a_sweep_with_transformers(tmp_path):
    write_recipe(file := tmp_path / "cell.yaml", tiny_settings("qwen3"))
    script = (
        "import sys; from milepost.rehearsal.checks import compare_with_transformers as compare; "
        "from milepost.recipe import load_recipe; [print(compare(load_recipe(sys.argv[1]))) for _ in range(2)]"
    )
    done = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True, check=False)
    assert done.stdout.count("differ by at most") == 2, done.stderr
