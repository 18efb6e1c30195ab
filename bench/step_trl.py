"""TRL's side of `step.py`: GRPOTrainer on the prompts, reward and settings of a finished Milepost run.

    python bench/step_trl.py RECIPE RUN_DIR METRICS_FILE MICRO_BATCH

It writes one line a step, under the names that Milepost's metrics have.
"""

import json
import os
import sys
import time
from pathlib import Path
from statistics import fmean

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from milepost.data import read_problems
from milepost.devices.products import product_dtype, use_fast_products
from milepost.devices.tuning import tune_cpu
from milepost.grading import Grader
from milepost.recipe import Recipe, load_recipe
from milepost.rl.sampler import problem_at
from milepost.store import RunFolder


class Steps(TrainerCallback):
    """The clock and the reward. Sampling ends when the rewards are known."""

    def __init__(self, recipe: Recipe, grader: Grader, file: Path) -> None:
        self.rollout, self.grader, self.file = recipe.rollout, grader, file

    def on_step_begin(self, *_, **__) -> None:
        self.began = time.monotonic()

    def reward(self, completions, completion_ids, label, **_) -> list[float]:
        grades = [
            self.grader.submit(
                messages[0]["content"],
                answer,
                {},
                cut=len(tokens) == self.rollout.max_tokens,
                opened_thinking=False,
            )
            for messages, tokens, answer in zip(completions, completion_ids, label, strict=True)
        ]
        rewards = [grade.result().reward for grade in grades]
        groups = torch.tensor(rewards).view(-1, self.rollout.samples)
        self.row = {
            "seconds/sample": time.monotonic() - self.began,
            "length": fmean(map(len, completion_ids)),
            "signal": int((groups != groups.mean(1, keepdim=True)).sum()),
        }
        return rewards

    def on_step_end(self, *_, **__) -> None:
        seconds = time.monotonic() - self.began
        row = self.row | {"seconds": seconds, "seconds/train": seconds - self.row["seconds/sample"]}
        with self.file.open("a") as file:
            print(json.dumps(row), file=file)


def share_fast_products() -> None:
    """TRL gets Milepost's choice of kernels. Without bf16 instructions, torch's own takes minutes a step.

    That choice leaves products with `out` alone, and TRL's output layer asks for those.
    """
    use_fast_products()

    def mm(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
        if out is None or not out.numel() or out.dtype == product_dtype(out.dtype):
            return plain(left, right, out=out)
        return out.copy_(left @ right)

    plain, torch.mm = torch.mm, mm


def main(recipe: Recipe, run: RunFolder, metrics: Path, micro_batch: int) -> None:
    tune_cpu(len(os.sched_getaffinity(0)))
    share_fast_products()
    rollout, train, problems = recipe.rollout, recipe.train, read_problems(run.problems)
    places = range(train.steps * rollout.prompts)
    drawn = [problems[problem_at(place, len(problems), recipe.seed)] for place in places]
    config = GRPOConfig(
        output_dir=str(metrics.parent / "trl"),
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        # The same work.
        shuffle_dataset=False,
        max_steps=train.steps,
        num_generations=rollout.samples,
        max_completion_length=rollout.max_tokens,
        loss_type="grpo",
        learning_rate=train.lr,
        lr_scheduler_type="constant",
        adam_beta2=train.betas[1],
        weight_decay=train.weight_decay,
        # Settings for speed. In bf16 it keeps no fp32 weights, gradients or moments, which Milepost does.
        model_init_kwargs={"dtype": {"fp32": torch.float32, "bf16": torch.bfloat16}[train.precision]},
        bf16=False,
        beta=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        pad_to_multiple_of=None,
        use_cache=True,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rollout.prompts * rollout.samples // micro_batch,
    )
    with Grader(recipe.reward) as grader:
        steps = Steps(recipe, grader, metrics)
        data = Dataset.from_list([{"prompt": problem.prompt, "label": problem.label} for problem in drawn])
        GRPOTrainer(recipe.model.source, steps.reward, config, data, callbacks=[steps]).train()


if __name__ == "__main__":
    main(load_recipe(sys.argv[1]), RunFolder(Path(sys.argv[2])), Path(sys.argv[3]), int(sys.argv[4]))
