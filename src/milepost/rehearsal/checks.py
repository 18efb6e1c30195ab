"""The rehearsal's comparison of the trainer with transformers, on a small model with the real one's config keys."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, logging

from milepost.cluster.here import here
from milepost.cluster.placement import Placement
from milepost.errors import MilepostError
from milepost.models import Architecture, read_config
from milepost.models.shrinking import shrink_sizes
from milepost.recipe import Recipe, Training
from milepost.trainer.batch import Example
from milepost.trainer.group import TrainerGroup
from milepost.weights.generate import generate_model
from milepost.weights.text_config import transformers_config

LIMIT = 1e-4
_TOKENS = 500


def compare_with_transformers(rehearsed: Training) -> str:
    """Return a sentence on the largest difference in fp32, or raise if it is over the limit."""
    sizes = rehearsed.model.sizes or {}
    if (exact := Architecture.from_config(sizes).exact) is None:
        return "transformers has no such model to compare the trainer with."
    sizes = shrink_sizes(sizes, 2, narrow=True) | dict(exact)
    recipe = Recipe.model_validate(
        {
            "model": {"source": "generated", "sizes": sizes},
            "data": {"source": "arithmetic"},
            "train": {"precision": "fp32"},
            "cluster": {"device": "cpu"},
        }
    )
    tokens = torch.randint(256, [_TOKENS], generator=torch.Generator().manual_seed(0))
    logging.disable_progress_bar()
    with TemporaryDirectory() as name, here("cpu") as nodes:
        generate_model(sizes, folder := Path(name), dtype=torch.float32)
        config = transformers_config(read_config(folder))
        model = AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=torch.float32
        ).requires_grad_(False)
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        trainer = TrainerGroup(nodes, Placement.of_training(recipe), recipe)
        trainer.build(folder, None)
        [found] = trainer.logprobs([Example(tokens.int().numpy(), 1)], 1.0)
    gaps = np.abs(found - expected.numpy())
    if not gaps.max() <= LIMIT:
        raise MilepostError(
            f"With this model's config the trainer and transformers differ by up to {gaps.max():.2g}, from "
            f"position {np.argmax(~(gaps <= LIMIT))} on. Some key of config.json is not honoured: do not train it."
        )
    return f"Over {_TOKENS} tokens the trainer and transformers differ by at most {gaps.max():.2g}."
