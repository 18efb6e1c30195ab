"""Time an RL step of `milepost train` against TRL's GRPOTrainer, on this machine's CPU.

    python bench/step.py SCRATCH_DIR [--trl DIR] [--release CHECKOUT] [--workloads short long] [--precisions fp32 bf16]

DIR holds TRL, from `pip install --no-deps --target DIR trl accelerate datasets dill multiprocess pandas xxhash`,
so both sides use the same torch and transformers. They run one after the other, on the same prompts.
A Milepost step includes the transfer of the weights that it samples with, and
neither side's includes a save.
"""

import argparse
import json
import os
import shutil
import sys
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
import yaml
from huggingface_hub import snapshot_download
from step_memory import watched

from milepost.data import Chat, read_problems
from milepost.devices.products import by_onednn, product_dtype
from milepost.devices.tuning import tune_cpu
from milepost.models import Architecture
from milepost.recipe import Recipe, load_recipe
from milepost.store import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOISE = "milepost.chain.noise:reward"
TOPICS = ("glaciers", "the printing press", "bees", "railways", "tides", "chess", "volcanoes", "bread")
FORMS = ("Write a long and detailed essay about {}.", "Tell a long story, in many chapters, about {}.")
PHASES = ("sample", "train", "send")


@dataclass(frozen=True)
class Workload:
    reward: str
    prompts: int
    samples: int
    max_tokens: int
    warm_up: int
    """Steps that are not timed. Both sides' heaps grow in them, and fresh memory is slow to touch."""
    steps: int
    trl_micro_batches: tuple[int, ...]
    """TRL runs once with each. On short responses, 32 is both slower and larger than 8."""


WORKLOADS = {
    "short": Workload(
        "last_number", prompts=4, samples=8, max_tokens=24, warm_up=2, steps=7, trl_micro_batches=(8,)
    ),
    # Two samples are the fewest that have an advantage, and under this reward all do.
    "long": Workload(NOISE, prompts=4, samples=2, max_tokens=256, warm_up=1, steps=3, trl_micro_batches=(4,)),
}


def download_model() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def write_recipe(folder: Path, model: Path, name: str, precision: str) -> Path:
    """The quickstart, without FP8 and its correction, which TRL lacks."""
    workload, source = WORKLOADS[name], "arithmetic"
    if name == "long":
        source = str(folder / "essays.jsonl")
        rows = ({"prompt": form.format(topic), "label": topic} for form in FORMS for topic in TOPICS)
        Path(source).write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "extends": "quickstart",
        "model": {"source": str(model)},
        "data": {"source": source},
        "reward": workload.reward,
        "algorithm": {"tis": False},
        "rollout": {"fp8": False} | {k: getattr(workload, k) for k in ("prompts", "samples", "max_tokens")},
        "train": {"steps": workload.steps, "precision": precision, "save_every": workload.steps},
        "cluster": {"device": "cpu"},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
    return folder / "recipe.yaml"


def train(recipe: Path, run: RunFolder, shared: Path) -> list:
    return [sys.executable, "-m", "milepost", "train", recipe, run.path, "--no-export", "--results", shared]


def timed_steps(run: RunFolder) -> list[dict[str, float]]:
    """All but the first, each with the transfer that came before it in place of its own."""
    rows, steps = run.read_metrics(), []
    for before, row in pairwise(rows):
        seconds = row["seconds"] - row["seconds/save"] - row.get("seconds/send", 0) + before["seconds/send"]
        steps.append(row | {"seconds": seconds, "seconds/send": before["seconds/send"]})
    return steps


def matrix_throughput(precision: str) -> float:
    """FLOP/s of the best of torch's own product and oneDNN's, on all cores."""
    tune_cpu(len(os.sched_getaffinity(0)))
    dtype = product_dtype({"fp32": torch.float32, "bf16": torch.bfloat16}[precision])
    a, b = torch.randn(2, 1536, 1536, dtype=dtype)
    seconds = []
    for product in (torch.mm, by_onednn) * 8:
        began = time.perf_counter()
        product(a, b)
        seconds.append(time.perf_counter() - began)
    return 2 * 1536**3 / min(seconds)


def needed_flops(recipe: Recipe, run: RunFolder, row: dict[str, float]) -> float:
    """A forward pass to sample, and a forward and a backward pass for the samples that have a gradient.

    A group's prompt counts once, and without logits.
    """
    folder, rollout = Path(recipe.model.source), recipe.rollout
    model, chat = Architecture.read(folder), Chat(folder, recipe.prompt)
    prompt = fmean(len(chat.encode(problem)) for problem in read_problems(run.problems))
    token = model.flops_per_token(round(prompt + row["length"])) / 3
    group = prompt * (token - 2 * model.vocab * model.hidden) + rollout.samples * row["length"] * token
    return group * (rollout.prompts + 3 * row["signal"] / rollout.samples)


def compare(
    scratch: Path, model: Path, name: str, precision: str, trl: Path | None, release: Path | None
) -> None:
    folder = scratch / f"{name}-{precision}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    file, run = write_recipe(folder, model, name, precision), RunFolder(folder / "run")
    recipe, throughput = load_recipe(file), matrix_throughput(precision)
    warm_up = WORKLOADS[name].warm_up
    sides = {"Milepost": (watched(train(file, run, scratch / "shared"))[0], timed_steps(run)[warm_up - 1 :])}
    shutil.rmtree(run.checkpoints)
    if release:
        old, environment = RunFolder(folder / "release"), os.environ | {"PYTHONPATH": str(release / "src")}
        peak = watched(train(file, old, scratch / "shared-release"), environment)[0]
        sides["The release"] = peak, timed_steps(old)[warm_up - 1 :]
        shutil.rmtree(old.checkpoints)
    for size in WORKLOADS[name].trl_micro_batches if trl else ():
        metrics, script = folder / f"trl{size}.jsonl", Path(__file__).with_name("step_trl.py")
        environment = os.environ | {"PYTHONPATH": str(trl), "THP_MEM_ALLOC_ENABLE": "1"}
        peak = watched([sys.executable, script, file, run.path, metrics, size], environment)[0]
        rows = [json.loads(line) for line in metrics.read_text().splitlines()[warm_up:]]
        sides[f"TRL, {size} at a time"] = peak, rows

    print(f"\n| {name}, {precision} | Seconds | × Milepost | Each step | Sample | Train | Send ", end="")
    print(f"| Of {throughput / 1e9:.0f} GFLOP/s | Tokens a response | With a gradient | Peak GB |")
    print("|---" * 11 + "|")
    ours = fmean(row["seconds"] for row in sides["Milepost"][1])
    for side, (peak, rows) in sides.items():
        mean = {key: fmean(row[key] for row in rows) for key in rows[0]}
        flops = fmean(needed_flops(recipe, run, row) for row in rows)
        cells = [
            side,
            f"{mean['seconds']:.1f}",
            f"{mean['seconds'] / ours:.2f}",
            ", ".join(f"{row['seconds']:.1f}" for row in rows),
            *(f"{mean.get(f'seconds/{phase}', 0):.1f}" for phase in PHASES),
            f"{flops / mean['seconds'] / throughput:.0%}",
            f"{mean['length']:.1f}",
            f"{mean['signal']:.0f} of {recipe.rollout.prompts * recipe.rollout.samples}",
            f"{peak / 1e9:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--trl", type=Path, metavar="DIR")
    parser.add_argument("--release", type=Path, metavar="CHECKOUT")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "bf16"), default=["fp32", "bf16"])
    options = parser.parse_args()
    model = download_model()
    for name in options.workloads:
        for precision in options.precisions:
            compare(options.scratch.absolute(), model, name, precision, options.trl, options.release)


if __name__ == "__main__":
    main()
