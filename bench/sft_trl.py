"""TRL's side of `sft.py`: SFTTrainer on the batches of a finished Milepost run.

python bench/sft_trl.py RECIPE RUN_DIR METRICS_FILE MICRO_BATCH FLATTENED
"""

import json
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch
from datasets import Dataset
from step_trl import share_fast_products
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from milepost.devices.tuning import tune_cpu
from milepost.recipe import Sft, load_recipe
from milepost.sft.batches import ChatBatches
from milepost.store import RunFolder


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_, **__) -> None:
        self.began = time.monotonic()

    def on_step_end(self, *_, **__) -> None:
        self.seconds.append(time.monotonic() - self.began)


def main(recipe: Sft, run: RunFolder, metrics: Path, micro_batch: int, flattened: bool) -> None:
    tune_cpu(len(os.sched_getaffinity(0)))
    share_fast_products()
    with ExitStack() as stack:
        batches, train = ChatBatches(recipe, run, stack), recipe.train
        rows = [
            {
                "input_ids": each.tokens.tolist(),
                "completion_mask": [0] * each.start + each.mask.astype(int).tolist(),
            }
            for step in range(train.steps)
            for each in batches.get("train", step)
        ]
    config = SFTConfig(
        output_dir=str(metrics.parent / "trl"),
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        # The same work.
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
        max_steps=train.steps,
        learning_rate=train.lr,
        lr_scheduler_type="constant",
        adam_beta2=train.betas[1],
        weight_decay=train.weight_decay,
        # Settings for speed.
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        padding_free=flattened,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=recipe.chats.batch // micro_batch,
    )
    trainer = SFTTrainer(
        recipe.model.source, config, train_dataset=Dataset.from_list(rows), callbacks=[clock := Clock()]
    )
    trainer.train()
    lines = zip(clock.seconds, trainer.state.log_history, strict=False)
    metrics.write_text(
        "".join(json.dumps({"seconds": seconds, "loss": row["loss"]}) + "\n" for seconds, row in lines)
    )


if __name__ == "__main__":
    main(
        load_recipe(sys.argv[1]),
        RunFolder(Path(sys.argv[2])),
        Path(sys.argv[3]),
        int(sys.argv[4]),
        sys.argv[5] == "1",
    )
