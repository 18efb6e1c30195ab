"""verl's advantage, loss, corrections, filter and teacher."""

import math
import re

from milepost.importing import pacing
from milepost.importing.ledger import Ledger
from milepost.importing.sources import put_model
from milepost.importing.verl.keys import ACTOR

_LOSSES = {"vanilla": "grpo", "gspo": "gspo", "cispo": "cispo", "sapo": "sapo"}
_AVERAGES = {"token-mean": "token", "seq-mean-token-mean": "sample", "seq-mean-token-sum-norm": "constant"}
_CORRECTION = "algorithm.rollout_correction."


def read(ledger: Ledger, scale: float, *, bypass: bool) -> None:
    """Translate the loss. `scale` is our reward's range as a share of verl's, and `bypass` the program's default."""
    ledger.choose("algorithm.adv_estimator", "gae", {"grpo": "grpo"})
    _loss(ledger)
    ledger.put("algorithm.divide_by_std", divides := ledger.switch("algorithm.norm_adv_by_std_in_grpo", True))
    if scale != 1 and not divides:
        ledger.notes.append(
            "verl rewards this data with −1 and 1, and we with 0 and 1, so advantages are half as large."
        )
    ledger.require("algorithm.use_kl_in_reward", False, False, "KL is a loss, and never part of the reward.")
    if ledger.switch(f"{ACTOR}use_kl_loss"):
        ledger.carry({f"{ACTOR}kl_loss_coef": ("algorithm.kl", 0.001)})
        ledger.choose(f"{ACTOR}kl_loss_type", "low_var_kl", {"low_var_kl": True, "k3": True})
    _corrections(ledger, bypass)
    _filter(ledger)
    _teacher(ledger)
    idle = (
        f"{ACTOR}clip_ratio*",
        f"{ACTOR}kl_loss_*",
        f"{ACTOR}tau_*",
        "algorithm.kl_ctrl.*",
        "algorithm.kl_penalty",
    )
    unused = ("algorithm.gamma", "algorithm.lam", "critic.*", f"{_CORRECTION}*_threshold")
    ledger.pass_over("With the other settings they have no effect in verl", *idle, *unused)
    ledger.require("trainer.critic_warmup", 0, 0, "There is no critic.")
    ledger.require(f"{ACTOR}ppo_epochs", 1, 1, "Each sample is trained on once.")


def _loss(ledger: Ledger) -> None:
    ledger.put("algorithm.name", name := ledger.choose(f"{ACTOR}policy_loss.loss_mode", "vanilla", _LOSSES))
    mode = f"{ACTOR}loss_agg_mode"
    if name == "sapo":
        ledger.carry(
            {"tau_pos": ("algorithm.sapo_positive", 1.0), "tau_neg": ("algorithm.sapo_negative", 1.05)}, ACTOR
        )
        ledger.pass_over("verl averages SAPO's loss per sample", mode)
        return
    # clip_ratio counts only for a side that is set to null.
    for side, key in (("low", "clip"), ("high", "clip_high")):
        bound = f"{ACTOR}clip_ratio_{side}"
        bound = bound if ledger.value(bound, 0.2) is not None else f"{ACTOR}clip_ratio"
        ledger.carry({bound: (f"algorithm.{key}", 0.2)})
    if name not in ("gspo", "cispo"):
        ledger.carry({f"{ACTOR}clip_ratio_c": ("algorithm.dual_clip", 3.0)})
    usual = "seq-mean-token-mean" if name == "gspo" else "token-mean"
    ledger.put("algorithm.average", ledger.choose(mode, usual, _AVERAGES))
    if name == "gspo" and ledger.given.get(mode) != [usual]:
        ledger.notes.append(
            "Many versions of verl average GSPO's loss per sample, whatever loss_agg_mode is. See algorithm.average."
        )
    longest = ledger.settings["rollout"]["max_tokens"]
    if ledger.count(factor := f"{ACTOR}loss_scale_factor", longest) != longest:
        ledger.leave_out(factor, "Dr. GRPO's sum is divided by rollout.max_tokens.")
    ledger.require(f"{ACTOR}use_token_level_loss", True, True, "Set algorithm.average.")


def _corrections(ledger: Ledger, bypass: bool) -> None:
    if ledger.switch(f"{_CORRECTION}bypass_mode", bypass):
        ledger.put("algorithm.old_logprobs", "engine")
        ledger.choose(f"{_CORRECTION}loss_type", "ppo_clip", {"ppo_clip": True})
        ledger.pass_over("In bypass mode the ratio does their work", f"{_CORRECTION}rollout_is*")
    elif ledger.choose(f"{_CORRECTION}rollout_is", None, {"token": True, None: False}):
        key = f"{_CORRECTION}rollout_is_threshold"
        if band := re.fullmatch(r"(\d+\.?\d*)_(\d+\.?\d*)", ledger.text(key) or ""):
            ledger.put("algorithm.mis", {"low": float(band[1]), "high": float(band[2])}, key)
        else:
            ledger.put("algorithm.tis", True)
            ledger.carry({key: ("algorithm.tis_cap", 2.0)})
    if (cap := ledger.number(f"{ACTOR}tis_imp_ratio_cap", -1)) > 0:
        ledger.put("algorithm.tis", True)
        ledger.put("algorithm.tis_cap", cap)
    ledger.require(
        f"{_CORRECTION}rollout_rs", None, None, "No sample is rejected. algorithm.mis masks and weighs."
    )
    ledger.require(f"{_CORRECTION}rollout_is_batch_normalize", False, False, "Weights are not normalised.")
    ledger.pass_over("bypass_mode decides", f"{ACTOR}use_rollout_log_probs", f"{_CORRECTION}loss_type")


def _filter(ledger: Ledger) -> None:
    if ledger.switch("algorithm.filter_groups.enable"):
        prompts = ledger.count("data.train_batch_size", 1024)
        if rounds := ledger.limit(limit := "algorithm.filter_groups.max_num_gen_batches"):
            drawn = rounds * ledger.count("data.gen_batch_size", prompts)
            ledger.put("algorithm.resample", math.ceil(drawn / prompts) - 1)
        else:
            pacing.put_endless_resampling(ledger, limit)
        metrics = dict.fromkeys(("reward", "acc", "score", "seq_reward"))
        ledger.choose("algorithm.filter_groups.metric", "reward", metrics)
    ledger.pass_over("Each round draws rollout.prompts", "algorithm.filter_groups.*", "data.gen_batch_size")


def _teacher(ledger: Ledger) -> None:
    if not ledger.switch("distillation.enabled"):
        ledger.pass_over("Distillation is off", "distillation.*")
        return
    loss, model = "distillation.distillation_loss.", "distillation.teacher_models.teacher_model."
    if not (path := ledger.text(f"{model}model_path")):
        ledger.leave_out("distillation.enabled", f"There is one teacher, which {model}model_path must name.")
        return
    put_model(ledger, path.rstrip("/"), f"{model}model_path", "teacher")
    ledger.choose(f"{loss}loss_mode", "k3", {"k1": True, "kl": True})
    ledger.require(
        f"{loss}use_policy_gradient", False, True, "The teacher's term is part of each token's advantage."
    )
    ledger.put("teacher.nodes", ledger.limit("distillation.nnodes"))
    if ledger.switch(f"{loss}use_task_rewards", True):
        ledger.carry({f"{loss}distillation_loss_coef": ("teacher.weight", 1.0)})
        ledger.notes.append(
            "verl clips the reward's loss and the teacher's apart. Here they share one advantage."
        )
    else:
        taken, ledger.settings["reward"] = ledger.settings.get("reward"), None
        for source in ledger.settings.get("mix", {}).values():
            source.pop("reward", None)
        for name, protocol in ledger.settings.get("eval", {}).items():
            ledger.put(f"eval.{name}.reward", protocol.get("reward") or taken)
    ledger.require(f"{loss}loss_max_clamp", None, None, "The teacher's term is not clamped.")
    idle = (f"{loss}topk", f"{loss}distillation_loss_coef", f"{loss}log_prob_min_clamp")
    served = (f"{model}inference.*", f"{model}num_replicas", "distillation.n_gpus_per_node")
    ledger.pass_over("Megatron scores the sampled tokens with the teacher", *idle, *served)
