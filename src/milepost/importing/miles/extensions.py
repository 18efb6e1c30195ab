"""miles' flags for rewards, LoRA, teachers and asynchronous sampling."""

import re
from typing import Any

from milepost.importing import adapters
from milepost.importing.ledger import Ledger
from milepost.importing.sources import put_model

_REWARDS = {"deepscaler": "deepscaler", "math": "math", "dapo": "math", "gpqa": "choice"}
_OWN_CODE = {
    "--custom-rm-path": "It takes miles' args and Sample. Write it as reward, a function of the response and label.",
    "--custom-generate-function-path": "It calls miles' router. Write it as tools, or as an environment.",
    "--custom-reward-post-process-path": "Write it as algorithm.advantage.",
    "--custom-tis-function-path": "See algorithm.mis.",
}
_AHEAD = 4


def read(ledger: Ledger, config: dict[str, Any]) -> None:
    for name in _OWN_CODE.keys() & ledger.given.keys():
        ledger.leave_out(name, _OWN_CODE[name])
    _teacher(ledger)
    _reward(ledger)
    _lora(ledger, config)
    _staleness(ledger)
    ledger.put("rollout.stop", ledger.words("--rollout-stop"))
    if ledger.words(name := "--rollout-stop-token-ids"):
        ledger.notes.append(
            f"{ledger.shown(name)}: a reply ends at the stop tokens of the model and its template."
        )


def _reward(ledger: Ledger) -> None:
    if "--rm-type" not in ledger.given and "teacher" in ledger.settings:
        ledger.settings["reward"] = None
    elif "--rm-type" in ledger.given or "--custom-rm-path" not in ledger.given:
        ledger.put("reward", ledger.choose("--rm-type", None, _REWARDS))
    if ledger.given.get("--rm-type") == ["dapo"]:
        ledger.notes.append(
            "miles' dapo matches text and gives −1 or 1. math compares values and gives 0 or 1."
        )
        ledger.pass_over("The reward is one number", "--reward-key", "--eval-reward-key")


def _teacher(ledger: Ledger) -> None:
    if not ledger.switch("--use-opd"):
        ledger.pass_over("Distillation is off", "--opd-*")
    elif ledger.text("--opd-type") != "megatron" or not (path := ledger.text("--opd-teacher-load")):
        ledger.leave_out(
            "--opd-type", "The teacher is a model that Milepost loads, not a server. Set teacher.source."
        )
    else:
        put_model(
            ledger, re.sub(r"([-_]torch[-_]dist)?/*$", "", path, count=1), "--opd-teacher-load", "teacher"
        )
        ledger.notes.append(
            "teacher.source must be the Hugging Face model that --opd-teacher-load was made from."
        )
        ledger.carry({"--opd-kl-coef": ("teacher.weight", 1.0)})
        ledger.require("--opd-log-prob-top-k", 0, 0, "The teacher scores only the sampled tokens.")


def _lora(ledger: Ledger, config: dict[str, Any]) -> None:
    if not (rank := ledger.limit("--lora-rank")):
        ledger.pass_over("LoRA is off", "--lora-*", "--target-modules")
        return
    adapters.put_lora(ledger, rank, ledger.number("--lora-alpha", 16), "--target-modules", config)
    adapters.note_initialization(ledger, "--lora-A-init-method")
    ledger.require("--lora-dropout", 0, 0, "An adapter has no dropout.")
    ledger.choose("--lora-type", "lora", {"lora": True, "canonical_lora": True})
    options = ledger.settings["rollout"].get("options", {})
    for key in [key for key in options if "lora" in key]:
        del options[key]
        ledger.needless.setdefault("The engines get merged weights", []).append(
            f"--sglang-{key.replace('_', '-')}"
        )


def _staleness(ledger: Ledger) -> None:
    function = ledger.text(name := "--rollout-function-path") or ""
    if function and "fully_async" not in function:
        ledger.leave_out(name, "Write the episode as an environment.")
    if ledger.switch("--fully-async") or "fully_async" in function:
        ledger.put("rollout.ahead", (limit := ledger.count("--max-weight-staleness")) or _AHEAD)
        if not limit:
            ledger.notes.append(
                f"miles puts no limit on a sample's age. rollout.ahead allows {_AHEAD} steps."
            )
        if not any(ledger.settings["algorithm"].get(key) for key in ("tis", "old_logprobs")):
            ledger.notes.append(
                "With rollout.ahead above 1, the loss corrects for older weights as algorithm.tis does."
            )
    ledger.require("--update-weights-interval", 1, 1, "The engines get the weights of every step.")
