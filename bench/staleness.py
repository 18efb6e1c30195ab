"""Simulate a cluster, to compare the steps an hour of the synchronous loop with those of `rollout.ahead`.

    python -m bench.staleness SCRATCH_DIR [--ahead 0 1 4] [--release DIR]

The loop, the sampler, the episodes and the learner are Milepost's own. The engines and the trainer are stand-ins that
only take time, on a clock that runs SPEED times as fast as the real one. One of their tokens stands for GRAIN real
ones, so that the driver's own work is not magnified by that clock.
"""

import argparse
import asyncio
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean
from unittest.mock import MagicMock, patch

import numpy as np
import yaml
from scipy.stats import ks_2samp

from milepost.chain import training
from milepost.recipe import load_recipe
from milepost.rl import run as rl
from milepost.rollout.engine import Completion
from milepost.store import RunFolder
from milepost.trainer.batch import Update

SPEED, GRAIN = 100, 32
SAMPLES, SLOTS, TOKENS_A_SECOND = 512, 512, 40
MEDIAN, SIGMA, LIMIT = 4000, 0.8, 32768
TRAIN_SECONDS, UPDATE_SECONDS = 120, 10
STEPS = {0: 6, 1: 6}
"""By `ahead`. A stream takes STREAM_STEPS, as its first step waits as long as a synchronous one."""
STREAM_STEPS = 31
SIZES = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_hidden_layers": 1,
    "hidden_size": 64,
}
SIZES |= {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"vocab_size": 320, "max_position_embeddings": 2048, "tie_word_embeddings": True}


def length_of(seed: int) -> int:
    return math.ceil(min(LIMIT, random.Random(seed).lognormvariate(math.log(MEDIAN), SIGMA)) / GRAIN)


def completion(length: int, *versions: tuple[int, int]) -> Completion:
    further = {"versions": versions} if versions else {}
    return Completion(
        [random.randrange(32, 58) for _ in range(length)], np.zeros(length, np.float32), False, **further
    )


class Engines:
    """SLOTS sequences at once, in the order of their requests. All stand still during an update."""

    def __init__(self) -> None:
        self.updates, self.paused_at, self.paused_for, self.marks = 0, None, 0.0, []
        self.slots = asyncio.Semaphore(SLOTS)

    def clock(self) -> float:
        """Return the simulated seconds in which the engines have not been paused."""
        return ((self.paused_at or time.monotonic()) - self.paused_for) * SPEED

    async def complete(self, request, sampling) -> Completion:
        length = min(length_of(request.seed), sampling.max_tokens)
        seconds = 1 / TOKENS_A_SECOND * (GRAIN if sampling.max_tokens * GRAIN == LIMIT else 1)
        async with self.slots:
            began = self.clock()
            while (left := began + length * seconds - self.clock()) > 0:
                await asyncio.sleep(max(left / SPEED, 0.002))
        versions = np.searchsorted(self.marks, began + seconds * np.arange(1, length + 1))
        return completion(
            length, *zip(*(each.tolist() for each in np.unique(versions, return_counts=True)), strict=True)
        )

    def load_weights(self) -> None:
        self.paused_at = time.monotonic()
        self.marks.append(self.clock())
        time.sleep(UPDATE_SECONDS / SPEED)
        self.paused_for, self.paused_at = self.paused_for + time.monotonic() - self.paused_at, None
        self.updates += 1

    def open(self, groups) -> list:
        return [self] * len(groups)

    def generate(self, requests, sampling):
        """For a release whose loop asks for whole batches."""
        began = self.clock()
        for length, index in sorted((length_of(request.seed), n) for n, request in enumerate(requests)):
            time.sleep(max(0, began + length * GRAIN / TOKENS_A_SECOND - self.clock()) / SPEED)
            yield index, completion(length)

    def close(self, *_, **__) -> None: ...

    connect = sleep = wake = close


def simulate(folder: Path, ahead: int) -> None:
    """Train in `folder`, and write there the length of every trained response."""
    settings = {
        "model": {"source": "generated", "sizes": SIZES, "load": "bridge"},
        "data": {"source": "arithmetic"},
        "reward": "last_number",
        "algorithm": {"entropy": 0.01},  # So that every sample is trained on.
        "rollout": {"prompts": SAMPLES // 8, "max_tokens": LIMIT // GRAIN, "nodes": 1, "ahead": ahead},
        "train": {"steps": STEPS.get(ahead, STREAM_STEPS), "precision": "fp32"},
        "cluster": {"device": "cpu"},
        "guards": {"logprob_gap": None, "steps_without_signal": None},
    }
    folder.mkdir(parents=True)
    (folder / "simulated.yaml").write_text(yaml.safe_dump(settings))
    lengths: list[int] = []

    def update(examples, loss) -> Update:
        lengths.extend(GRAIN * (len(each.tokens) - each.start) for each in examples)
        time.sleep(TRAIN_SECONDS / SPEED)
        return Update({"loss": 0.0, "tokens": 1}, 1.0, 1.0)

    trainer = MagicMock(update=update, measure=lambda *_: {"tokens": 1})
    saves = MagicMock(
        **{"return_value.find_start.return_value": None, "return_value.resume.return_value": None}
    )
    with ExitStack() as stack:
        for module, name, replacement in (
            (training, "_nodes", lambda *_: training.here("cpu")),
            (training, "mark_trained", MagicMock()),
            (rl, "TrainerGroup", lambda *_: trainer),
            (rl, "Saves", saves),
            (rl, "Monitor", MagicMock(**{"return_value.training": lambda *_: ExitStack()})),
            (rl, "start_fleet", lambda *_: Engines()),
        ):
            stack.enter_context(patch.object(module, name, replacement, create=True))
        if ahead > 1 or hasattr(rl, "WeightSync"):
            from milepost.rollout.engine import SessionEngine

            SessionEngine.register(Engines)
        stack.enter_context(suppress(StopIteration))  # The release ends by looking for a checkpoint.
        training.train(load_recipe(folder / "simulated.yaml"), folder / "run", then_export=False)
    (folder / "lengths.json").write_text(json.dumps(lengths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--ahead", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument(
        "--release", type=Path, metavar="DIR", help="A checkout, whose synchronous loop is timed too."
    )
    parser.add_argument("--only", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only is not None:
        return simulate(options.scratch, options.only)
    cases = {f"ahead {ahead}": (ahead, {}) for ahead in options.ahead}
    cases |= {"the release": (0, {"PYTHONPATH": str(options.release / "src")})} if options.release else {}
    lines, first = [], None
    for name, (ahead, variables) in cases.items():
        shutil.rmtree(folder := options.scratch.absolute() / name, ignore_errors=True)
        command = [sys.executable, "-m", "bench.staleness", folder, f"--only={ahead}"]
        subprocess.run(command, env=os.environ | variables, check=True)
        rows, lengths = (
            RunFolder(folder / "run").read_metrics(),
            json.loads((folder / "lengths.json").read_text()),
        )
        rates = [3600 / SPEED / fmean(row["seconds"] for row in part) for part in (rows[1:], rows)]
        first = first or (rates[0], lengths)
        # The seeds follow from the step, so the steps that both took have the same lengths. The others are new draws.
        p = ks_2samp(first[1], lengths[len(first[1]) :] or lengths).pvalue
        cells = [name, len(rows), f"{rates[0]:.2f}", f"{rates[0] / first[0]:.2f}", f"{rates[1]:.2f}"]
        cells += [
            f"{np.median(lengths):,.0f}",
            f"{fmean(lengths):,.0f}",
            f"{np.percentile(lengths, 99):,.0f}",
        ]
        cells += [
            sorted(lengths[: len(first[1])]) == sorted(first[1]),
            f"{p:.2f}",
            max(row.get("max_staleness", 0) for row in rows),
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    print("| Loop | Steps | An hour, after the first | Ratio | With the first | Median | Mean | p99 ", end="")
    print("| Same lengths | KS p | Oldest |\n" + "|---" * 11 + "|", *lines, sep="\n")
    return None


if __name__ == "__main__":
    main()
