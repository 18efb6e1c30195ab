"""miles' flags. It grew from slime, and the two agree on these."""

import re
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.importing import megatron, miles_extensions, pacing
from milepost.importing.ledger import Ledger
from milepost.importing.miles_needless import NEEDLESS
from milepost.importing.sources import data_source, is_public, put_model
from milepost.importing.words import SECRET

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
# The flags that retype config.json, by its keys.
_SIZES = {
    "--num-layers": "num_hidden_layers",
    "--hidden-size": "hidden_size",
    "--ffn-hidden-size": "intermediate_size",
    "--num-attention-heads": "num_attention_heads",
    "--num-query-groups": "num_key_value_heads",
    "--kv-channels": "head_dim",
    "--vocab-size": "vocab_size",
    "--num-experts": "num_experts",
    "--moe-router-topk": "num_experts_per_tok",
    "--moe-ffn-hidden-size": "moe_intermediate_size",
    "--moe-shared-expert-intermediate-size": "moe_shared_expert_intermediate_size",
    "--moe-router-topk-scaling-factor": "routed_scaling_factor",
    "--rotary-base": "rope_theta",
    "--norm-epsilon": "rms_norm_eps",
}


def read(ledger: Ledger, program: str | None) -> None:
    script = Path(program or "train.py").name
    if script == "train_async.py":
        ledger.put("rollout.ahead", True)
    elif script != "train.py":
        ledger.leave_out(script, "Only the flags of train.py and train_async.py are known.")
    config = _model(ledger)
    ledger.carry(_NUMBERS)
    _problems(ledger)
    _algorithm(ledger)
    _training(ledger)
    megatron.put_layout(ledger, _flag, experts=megatron.has_experts(config), sequence=False)
    megatron.put_model_settings(
        ledger, _flag, dropout=0.0 if "fsdp" in ledger.given.get("--train-backend", ()) else 0.1
    )
    megatron.put_optimizer_offload(ledger, _flag)
    _nodes(ledger)
    _engines(ledger)
    _logging(ledger)
    miles_extensions.read(ledger, config)
    for why, patterns in NEEDLESS.items():
        ledger.pass_over(why, *patterns.split())


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _needed(ledger: Ledger, name: str, value: Any) -> Any:
    if value is None:
        raise UserError(f"{ledger.origin} needs {name}, and so does the recipe.")
    return value


def _model(ledger: Ledger) -> dict[str, Any]:
    """The engines start from --hf-checkpoint. The trainer starts from --load if that exists, or --ref-load."""
    served = _needed(ledger, "--hf-checkpoint", ledger.text("--hf-checkpoint")).rstrip("/")
    path = served.removesuffix("-FP8")
    config = put_model(ledger, path, "--hf-checkpoint")
    if path != served:
        here = Path(served).expanduser()
        ledger.put(
            "model.fp8_source",
            str(here.absolute()) if here.is_dir() else f"{ledger.settings['model']['source']}-FP8",
        )
        ledger.put("rollout.fp8", True)
    elif "quantization_config" in config:
        ledger.leave_out(
            "--hf-checkpoint", "It is quantised. Make it model.fp8_source, and the original model.source."
        )
    ledger.put(
        "model.load", ledger.choose("--megatron-to-hf-mode", "raw", {"raw": "torch_dist", "bridge": "bridge"})
    )
    for name in ("--ref-load", "--load"):
        start = ledger.given.get(name, [path])
        resumes = name == "--load" and list(map(Path, start)) == list(
            map(Path, ledger.given.get("--save", ()))
        )
        names = [re.sub(r"[-_](torch[-_]dist|miles|slime)$", "", Path(each).name).lower() for each in start]
        if not resumes and names != [Path(path).name.lower()]:
            ledger.leave_out(
                name, "By its name it holds other weights than --hf-checkpoint. Set model.source to them."
            )
    ledger.pass_over(
        "Milepost converts the model, and saves and resumes in the run's folder",
        "--ref-load",
        "--load",
        "--save",
    )
    for name, key in _SIZES.items():
        if name in ledger.given and config.get(key) is not None and ledger.number(name) != config[key]:
            ledger.leave_out(name, f"The model's config.json decides, and its {key} is {config[key]}.")
    if (
        "--moe-router-enable-expert-bias" in ledger.given
        and "--moe-router-bias-update-rate" not in ledger.given
    ):
        ledger.leave_out(
            "--moe-router-bias-update-rate", "It is 0.001 by default, and in RL the bias is frozen."
        )
    ledger.pass_over("The model's config.json decides", *_SIZES)
    if ledger.words("--spec"):
        ledger.notes.append(
            "--spec builds the model with miles' own code. `plan` says whether Milepost knows its family."
        )
    return config or {"num_experts": "--num-experts" in ledger.given}


def _problems(ledger: Ledger) -> None:
    source = data_source(ledger, _needed(ledger, "--prompt-data", ledger.text("--prompt-data")), "train")
    prompt, label = ledger.text("--input-key", "input"), ledger.text("--label-key")
    _put_set(ledger, "data", source, prompt, label)
    ledger.require("--apply-chat-template", False, True, "Prompts always go through the chat template.")
    if not ledger.switch("--rollout-shuffle"):
        ledger.notes.append("--rollout-shuffle is not given. Milepost shuffles the prompts, by its seed.")
    ledger.put(
        "prompt.template", ledger.value("--apply-chat-template-kwargs"), "--apply-chat-template-kwargs"
    )
    ledger.put("seed", ledger.number("--rollout-seed", ledger.number("--seed")), "--seed")
    if {"--seed", "--rollout-seed"} <= ledger.given.keys():
        ledger.notes.append("Milepost has one seed, which is --rollout-seed here and not --seed.")
    ledger.put("rollout.top_k", ledger.limit("--rollout-top-k"))
    length = "--rollout-max-response-len"
    ledger.put("rollout.max_tokens", _needed(ledger, length, ledger.count(length)))

    sets = ledger.words("--eval-prompt-data") or []
    if len(sets) == 1:
        sets = ["aime", *sets]
    if len(sets) % 2:
        raise UserError(f"{ledger.shown('--eval-prompt-data')}: this takes a name and a path for each set.")
    rollout = ledger.settings["rollout"]
    for name, path in zip(sets[::2], sets[1::2], strict=True):
        section = f"eval.{name.replace('.', '-')}"
        columns = ledger.text("--eval-input-key", prompt), ledger.text("--eval-label-key", label)
        _put_set(ledger, section, data_source(ledger, path, "test"), *columns)
        protocol = {
            "--n-samples-per-eval-prompt": (f"{section}.samples", 1),
            "--eval-max-response-len": (f"{section}.max_tokens", None),
            "--eval-max-prompt-len": (f"{section}.max_prompt_tokens", None),
            "--eval-temperature": (f"{section}.temperature", rollout["temperature"]),
            "--eval-top-p": (f"{section}.top_p", rollout["top_p"]),
        }
        ledger.carry(protocol)
        ledger.put(
            f"{section}.top_k",
            ledger.limit("--eval-top-k" if "--eval-top-k" in ledger.given else "--rollout-top-k"),
        )
    if ledger.words("--eval-config"):
        ledger.notes.append("--eval-config is not read. State its sets under eval.")
    if not sets:
        ledger.settings["train"].pop("eval_every", None)
        ledger.pass_over("There is no evaluation set", "--eval-*", "--n-samples-per-eval-prompt")
    ledger.pass_over("Each set is evaluated before and after training", "--skip-eval-before-train")


def _put_set(ledger: Ledger, section: str, source: str, prompt: str, label: str | None) -> None:
    ledger.put(f"{section}.source", source)
    if is_public(source) and (prompt, label) != ("prompt", "label"):
        ledger.notes.append(
            f"The script's copy of {source} has the column {prompt}. Set prompt.instruction, if that held one."
        )
    elif not is_public(source):  # The hub's columns are found anyway.
        ledger.put(f"{section}.prompt_column", prompt)
        ledger.put(f"{section}.label_column", label)


def _algorithm(ledger: Ledger) -> None:
    losses = {name: name for name in ("grpo", "gspo", "cispo")}
    ledger.put("algorithm.name", ledger.choose("--advantage-estimator", "grpo", losses))
    ledger.put("algorithm.old_logprobs", "engine" if ledger.switch("--use-rollout-logprobs") else None)
    ledger.put("algorithm.average", "token" if ledger.switch("--calculate-per-token-loss") else "sample")
    ledger.put("algorithm.divide_by_std", not ledger.switch("--disable-grpo-std-normalization"))
    ledger.put("algorithm.tis", ledger.switch("--use-tis"))
    ledger.require("--tis-clip-low", 0, 0, "The weight of importance sampling is capped only from above.")
    ledger.require("--kl-coef", 0, 0, "KL is a loss, and never part of the reward.")
    ledger.require(
        "--loss-type", "policy_loss", "policy_loss", "Write another loss as algorithm.policy_loss."
    )
    if ledger.switch("--use-kl-loss"):
        ledger.carry({"--kl-loss-coef": ("algorithm.kl", 0.0)})
        if ledger.number("--kl-loss-coef") or ledger.given.get("--kl-loss-type") == ["low_var_kl"]:
            ledger.require("--kl-loss-type", "k1", "low_var_kl", "The KL estimate is low_var_kl.")
        else:
            ledger.notes.append("The KL that is logged is low_var_kl, whatever --kl-loss-type is.")
    ledger.pass_over("They have no effect on the loss here", "--kl-loss-coef", "--kl-loss-type")
    if path := ledger.text(name := "--dynamic-sampling-filter-path"):
        if path.endswith(".check_reward_nonzero_std"):
            pacing.put_endless_resampling(ledger, name)
            ledger.pass_over("Each round draws rollout.prompts", "--over-sampling-batch-size")
        else:
            ledger.leave_out(name, "Write the filter as algorithm.group_filter.")


def _training(ledger: Ledger) -> None:
    prompts = _needed(ledger, "--rollout-batch-size", ledger.count("--rollout-batch-size"))
    samples = ledger.count("--n-samples-per-prompt", 1)
    ledger.put("rollout.prompts", prompts)
    ledger.put("rollout.samples", samples, "--n-samples-per-prompt")
    stated, whole = ledger.count("--num-steps-per-rollout"), prompts * samples
    updates = pacing.put_updates(
        ledger, whole, "--global-batch-size", max(1, whole // (stated or 1)), "samples"
    )
    if stated not in (None, updates):
        raise UserError(f"--num-steps-per-rollout is {stated}, and the batch sizes give {updates}.")
    if steps := ledger.count("--num-rollout"):
        ledger.put("train.steps", steps)
        ledger.pass_over("--num-rollout takes its place", "--num-epoch")
    else:
        ledger.put(
            "train.epochs", _needed(ledger, "--num-rollout or --num-epoch", ledger.count("--num-epoch"))
        )
    ledger.require("--optimizer", "adam", "adam", "The optimiser is Adam.")
    ledger.put("train.betas", [ledger.number("--adam-beta1", 0.9), ledger.number("--adam-beta2", 0.999)])
    schedules = {name: name for name in ("constant", "linear", "cosine")}
    ledger.put("train.schedule", ledger.choose("--lr-decay-style", "linear", schedules))
    warmup, rest = divmod(ledger.limit("--lr-warmup-iters") or 0, updates)
    if rest:
        ledger.leave_out(
            "--lr-warmup-iters", f"train.warmup counts whole rollouts, of {updates} updates each."
        )
    ledger.put("train.warmup", warmup)
    if ledger.switch("--use-dynamic-batch-size"):
        ledger.put(
            "train.tokens_per_device",
            _needed(ledger, "--max-tokens-per-gpu", ledger.count("--max-tokens-per-gpu")),
        )
    else:
        ledger.put("train.micro_batch", ledger.count("--micro-batch-size", 1))
    ledger.pass_over("One setting sizes the micro-batches", "--micro-batch-size", "--*max-tokens-per-gpu")
    ledger.put("train.logprob_chunk", ledger.limit("--log-probs-chunk-size"))
    ledger.put("train.async_save", ledger.switch("--async-save"))
    pacing.put_saving(
        ledger, steps, ledger.count("--save-interval"), ledger.count("--keep-recent-checkpoints")
    )
    if ledger.choose("--train-backend", "megatron", {"megatron": False, "fsdp": True}):
        ledger.notes.append(
            "miles would shard with FSDP. Here Megatron trains: `plan` says if it needs `parallel`."
        )
        ledger.put("train.recompute", ledger.switch("--gradient-checkpointing"))
        ledger.put("train.schedule", ledger.choose("--lr-decay-style", "constant", schedules))
        ledger.notes.append(
            "FSDP has its own defaults for the optimiser. Check those that the script leaves out."
        )
    always = (
        "--balance-data",
        "--bf16",
        "--accumulate-allreduce-grads-in-fp32",
        "--use-distributed-optimizer",
    )
    ledger.pass_over("Milepost does so anyway", *always, "--use-fault-tolerance")


def _nodes(ledger: Ledger) -> None:
    devices = ledger.count("--actor-num-gpus-per-node", 8)
    ledger.put("cluster.nodes", ledger.count("--actor-num-nodes", 1))
    ledger.put("cluster.devices", devices)
    ledger.put("cluster.device", "cuda")
    if ledger.switch("--colocate"):
        ledger.put("train.offload", False if ledger.switch("--no-offload-train") else None)
        shared = (
            "--rollout-num-gpus",
            "--num-gpus-per-node",
            "--offload",
            "--offload-train",
            "--offload-rollout",
        )
        ledger.pass_over("They follow from --colocate", *shared)
        return
    serving = _needed(ledger, "--rollout-num-gpus or --colocate", ledger.count("--rollout-num-gpus"))
    pacing.put_engine_nodes(ledger, serving, "--rollout-num-gpus")
    if ledger.count("--num-gpus-per-node", 8) != devices:
        ledger.notes.append(
            f"In place of --num-gpus-per-node, each node is asked for the trainer's {devices} devices."
        )


def _engines(ledger: Ledger) -> None:
    ledger.put("rollout.engine", "sglang")
    ledger.put("rollout.routing_replay", ledger.switch("--use-rollout-routing-replay"))
    ledger.put("rollout.bucket_mib", ledger.count("--update-weight-buffer-size", 512 << 20) / 2**20)
    ledger.put("rollout.deterministic", ledger.switch("--sglang-enable-deterministic-inference") or None)
    ledger.put("rollout.ep", ledger.count(ledger.either("--sglang-ep-size", "--sglang-expert-parallel-size")))
    ranks = ledger.count(dp := ledger.either("--sglang-dp-size", "--sglang-data-parallel-size"), 1)
    if ledger.switch("--sglang-enable-dp-attention"):
        ledger.put("rollout.attention_dp", ranks)
        ledger.pass_over("Milepost does so anyway", "--sglang-enable-dp-lm-head")
    elif ranks > 1:
        ledger.leave_out(dp, "Without DP attention, use more engines.")
    if ledger.switch("--sglang-enable-ep-moe"):  # This and the next are older spellings.
        ledger.put("rollout.ep", ledger.settings["rollout"]["engine_devices"])
    if ledger.switch("--sglang-enable-deepep-moe") or ledger.given.get("--sglang-moe-a2a-backend") == [
        "deepep"
    ]:
        ledger.words("--sglang-moe-a2a-backend")
        ledger.put("rollout.deepep", ledger.text("--sglang-deepep-mode", "auto"), "--sglang-deepep-mode")
        rollout = ledger.settings["rollout"]
        rollout.setdefault("ep", rollout["engine_devices"])  # As SGLang then sets it.
    if sizes := ledger.value(
        name := ledger.either("--sglang-cuda-graph-bs-decode", "--sglang-cuda-graph-bs")
    ):
        ledger.put("rollout.graph_sizes", sizes if isinstance(sizes, list) else [sizes], name)
    routing = ("--sglang-server-concurrency", "--sglang-router-*", "--use-miles-router", "--use-slime-router")
    ledger.pass_over("Milepost sends requests to the engines itself", *routing)
    for name in ledger.names("--sglang-*"):
        if not SECRET.search(name) and name != "--sglang-config":
            ledger.put(
                f"rollout.options.{name.removeprefix('--sglang-').replace('-', '_')}", ledger.value(name)
            )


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
