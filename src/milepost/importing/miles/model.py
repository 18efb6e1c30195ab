"""miles' flags for the model."""

import re
from pathlib import Path
from typing import Any

from milepost.importing.ledger import Ledger
from milepost.importing.sources import put_model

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


def read(ledger: Ledger) -> dict[str, Any]:
    """Set the model, and return its config.

    The engines start from --hf-checkpoint. The trainer starts from --load if that exists, or --ref-load.
    """
    served = ledger.needed("--hf-checkpoint", ledger.text("--hf-checkpoint")).rstrip("/")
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
