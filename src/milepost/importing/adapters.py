"""LoRA, whose targets each source names by transformers' modules, by Megatron's, or by groups."""

import re
from typing import Any

from milepost.importing import megatron
from milepost.importing.ledger import Ledger

_GROUPS = {"attention": {"q", "k", "v", "o"}, "mlp": {"gate", "up", "down"}}
_PROJECTIONS = {
    "all-linear": _GROUPS["attention"] | _GROUPS["mlp"],
    "attn": _GROUPS["attention"],
    "mlp": _GROUPS["mlp"],
    "linear_qkv": {"q", "k", "v"},
    "linear_proj": {"o"},
    "linear_fc1": {"gate", "up"},
    "linear_fc2": {"down"},
}


def put_lora(ledger: Ledger, rank: int, alpha: float, name: str, config: dict[str, Any]) -> None:
    """Set up LoRA.

    `name` is the setting that lists the targets. In a mixture, the MLP's names also reach the experts.
    """
    modules = re.findall(r"[\w.*-]+", " ".join(ledger.words(name) or ["all-linear"]))
    adapted = {part for each in modules for part in _PROJECTIONS.get(each, {each.removesuffix("_proj")})}
    targets = [group for group, parts in _GROUPS.items() if parts <= adapted]
    if adapted != {part for group in targets for part in _GROUPS[group]}:
        ledger.leave_out(name, "An adapter covers all of attention's projections, all of the MLP's, or both.")
    by_name = re.search(r"-A\d+(\.\d+)?B", ledger.settings["model"]["source"])
    if "mlp" in targets and (
        megatron.has_experts(config) or ledger.settings.get("parallel", {}).get("ep", 1) > 1 or by_name
    ):
        targets[-1] = "experts"
        ledger.notes.append(
            "The model is a mixture, so each expert gets an adapter. Add mlp for any dense layers."
        )
    ledger.put("lora", {"rank": rank, "alpha": alpha} | ({"targets": targets} if targets else {}))


def note_initialization(ledger: Ledger, name: str) -> None:
    if ledger.words(name):
        ledger.notes.append(
            f"{ledger.shown(name)}: Milepost draws the adapter's first values in its own way."
        )
