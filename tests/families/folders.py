"""A family's tiny model, with the tensors that its published folder has outside the text model."""

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from milepost.models import Architecture, read_config
from milepost.weights.generate import generate_model
from milepost.weights.text_config import transformers_config
from tests.models.tiny import EVERY_FAMILY
from tests.weights.folders import edit_json, load

_HEAD = {"model.layers.4.eh_proj.weight": (64, 128), "model.layers.4.enorm.weight": (64,)}
_TOWER = {"model.visual.patch_embed.proj.weight": (8, 3, 2, 4, 4), "mtp.fc.weight": (64, 128)}
UNTRAINED = {
    "glm4_moe": _HEAD,
    "deepseek_v3": _HEAD,
    "qwen3_5": _TOWER,
    "qwen3_5_moe": _TOWER | {"mtp.layers.0.mlp.experts.down_proj": (8, 64, 48)},
}


def published(family, folder, dtype=torch.float32):
    """Write the model as its makers would, and return its tensors."""
    config = EVERY_FAMILY[family]
    generate_model(config | dict(Architecture.from_config(config).exact or {}), folder, dtype=dtype)
    tensors = {name: tensor.clone() for name, tensor in load(folder).items()}
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    if family == "qwen3_5_moe":
        for experts in {name.rsplit(".", 3)[0] for name in tensors if ".experts." in name}:
            for fused, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
                each = [
                    torch.cat([tensors.pop(f"{experts}.{n}.{x}_proj.weight") for x in parts])
                    for n in range(8)
                ]
                tensors[f"{experts}.{fused}_proj"] = torch.stack(each)
    tensors |= {name: torch.randn(shape).bfloat16() for name, shape in UNTRAINED.get(family, {}).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def with_code(folder):
    """Give a model code of its own, and return the file that would exist if that had run."""
    ran = folder.with_name("ran")
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()")
    classes = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
    edit_json(folder / "config.json", auto_map=dict.fromkeys(classes, "own.Own"))
    return ran


def in_transformers(folder):
    """Load it as a user would. transformers has no `kimi_k2`, and is told that it is a DeepSeek-V3."""
    stated = read_config(folder)
    config = {"config": transformers_config(stated)} if stated["model_type"] == "kimi_k2" else {}
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **config
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False)
