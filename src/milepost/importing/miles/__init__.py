"""miles' flags. It grew from slime, and the two agree on these."""

from pathlib import Path
from typing import Any

from milepost.importing import megatron
from milepost.importing.ledger import Ledger
from milepost.importing.miles import algorithm, engine, extensions, model, problems, training
from milepost.importing.miles.needless import NEEDLESS

# Each flag's place in a recipe, and its default in miles or in Megatron.
_NUMBERS: dict[str, tuple[str, Any]] = {
    "--rollout-temperature": ("rollout.temperature", 1.0),
    "--rollout-top-p": ("rollout.top_p", 1.0),
    "--rollout-max-prompt-len": ("data.max_prompt_tokens", None),
    "--rollout-num-gpus-per-engine": ("rollout.engine_devices", 1),
    "--sglang-mem-fraction-static": ("rollout.memory_fraction", None),
    "--eps-clip": ("algorithm.clip", 0.2),
    "--eps-clip-high": ("algorithm.clip_high", None),
    "--eps-clip-c": ("algorithm.dual_clip", None),
    "--entropy-coef": ("algorithm.entropy", 0.0),
    "--tis-clip": ("algorithm.tis_cap", 2.0),
    "--lr": ("train.lr", 1e-6),
    "--min-lr": ("train.min_lr", 0.0),
    "--adam-eps": ("train.epsilon", 1e-8),
    "--weight-decay": ("train.weight_decay", 0.01),
    "--clip-grad": ("train.grad_clip", 1.0),
    "--eval-interval": ("train.eval_every", None),
    "--decoder-first-pipeline-num-layers": ("parallel.first_stage", None),
    "--decoder-last-pipeline-num-layers": ("parallel.last_stage", None),
    "--num-virtual-stages-per-pipeline-rank": ("parallel.vp", None),
    "--distributed-timeout-minutes": ("cluster.timeout_minutes", None),
}

_DUMPS = ("--dump-details", "--save-debug-rollout-data")


def read(ledger: Ledger, program: str | None) -> None:
    script = Path(program or "train.py").name
    if script == "train_async.py":
        ledger.put("rollout.ahead", True)
    elif script != "train.py":
        ledger.leave_out(script, "Only the flags of train.py and train_async.py are known.")
    config = model.read(ledger)
    ledger.carry(_NUMBERS)
    problems.read(ledger)
    algorithm.read(ledger)
    training.read(ledger)
    megatron.put_layout(ledger, _flag, experts=megatron.has_experts(config), sequence=False)
    megatron.put_model_settings(
        ledger, _flag, dropout=0.0 if "fsdp" in ledger.given.get("--train-backend", ()) else 0.1
    )
    megatron.put_optimizer_offload(ledger, _flag)
    engine.read_nodes(ledger)
    engine.read(ledger)
    _logging(ledger)
    extensions.read(ledger, config)
    for why, patterns in NEEDLESS.items():
        ledger.pass_over(why, *patterns.split())


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _logging(ledger: Ledger) -> None:
    ledger.put("logging.tensorboard", ledger.switch("--use-tensorboard"))
    ledger.put("logging.rollouts", bool(list(filter(ledger.words, _DUMPS))))
    if ledger.switch("--use-wandb") and (mode := ledger.text("--wandb-mode")) != "disabled":
        ledger.put("logging.wandb.project", ledger.text("--wandb-project", "miles"))
        ledger.put("logging.wandb.entity", ledger.text("--wandb-team"))
        ledger.put("logging.wandb.name", ledger.text("--wandb-group"))
        ledger.put("logging.wandb.mode", mode, "--wandb-mode")
    ledger.pass_over(
        "W&B is set up by its own variables, such as WANDB_API_KEY",
        "--wandb-*",
        "--disable-wandb-random-suffix",
    )
