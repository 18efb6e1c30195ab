"""Small RL runs of generated models, with a reward that varies within a group."""

import json
from unittest.mock import patch

import yaml

from milepost.chain import training
from milepost.recipe import load_recipe
from milepost.store import RunFolder
from tests.forked import forked_nodes
from tests.models.tiny import tiny_config

NOISE = "milepost.chain.noise:reward"
# The tests name the commit of the quickstart's model, so that they get the same bytes wherever its branch moves.
SMOLLM_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def tiny_settings(family="qwen3_moe", **sizes):
    return {
        "model": {"source": "generated", "sizes": tiny_config(family, **sizes)},
        "data": {"source": "arithmetic"},
        "reward": NOISE,
        "rollout": {"prompts": 4, "samples": 4, "max_tokens": 12},
        "train": {"steps": 3, "updates": 2, "lr": 1e-3, "precision": "fp32", "tokens_per_device": 128},
        "cluster": {"device": "cpu", "timeout_minutes": 3},
        "logging": {"rollouts": True},
    }


def write_recipe(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(settings))
    return path


def tiny_recipe(folder, *overrides, family="qwen3_moe", **sizes):
    return load_recipe(write_recipe(folder / "tiny.yaml", tiny_settings(family, **sizes)), overrides)


def train(folder, *overrides, family="qwen3_moe", export=False, **sizes):
    """Trains or resumes in `folder`. Runs in neighbouring folders share their model."""
    recipe = tiny_recipe(folder.parent, *overrides, family=family, **sizes)
    with patch.object(training, "open_nodes", forked_nodes):
        training.train(recipe, folder, folder.parent / "shared", then_export=export)
    return RunFolder(folder)


def layout(ranks, **parallel):
    return [f"cluster.devices={ranks}", *(f"parallel.{key}={value}" for key, value in parallel.items())]


def sampled(run):
    files = sorted((run.path / "rollouts").iterdir())
    return [[json.loads(line)["tokens"] for line in file.read_text().splitlines()] for file in files]


def untimed(run):
    return [
        {k: v for k, v in row.items() if not k.startswith(("seconds", "tflops"))}
        for row in run.read_metrics()
    ]


def column(run, name):
    return [row[name] for row in run.read_metrics()]
