"""A transformers model whose weights can be replaced by Hugging Face name, from plain or FP8 tensors."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from milepost.data.transformers_import import import_model_base, import_transformers
from milepost.errors import GuardError, UserError
from milepost.models import read_config
from milepost.models.architecture import family_of
from milepost.models.tensors import loaded_name
from milepost.rollout.local.packed import PackedLinear, pack_linears
from milepost.weights.fp8 import dequantize
from milepost.weights.plain import PlainTensors
from milepost.weights.shards import SCALE
from milepost.weights.text_config import transformers_config

_ROUTER_BIAS = ".e_score_correction_bias"
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")


def load_model(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    model = _read(folder, dtype, device)
    if (family := family_of(read_config(folder))) and (own := family.part("engine")):
        own.adapt(model)
    elif device.type == "cpu":
        pack_linears(model)
    return model


def _read(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    transformers = import_transformers()
    import_model_base()
    from transformers.initialization import no_init_weights

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stated = read_config(folder)
    family = family_of(stated)
    config = (
        transformers_config(stated)
        if family and not family.converted_by_bridge
        else transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    )
    if "quantization_config" not in stated:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if report["missing_keys"]:  # transformers would carry on with random ones.
            raise UserError(f"{folder} lacks {', '.join(sorted(report['missing_keys'])[:4])}.")
        return model.to(device).eval().requires_grad_(False)
    # transformers dequantises wrongly, or not at all, when a size is no multiple of the block.
    vars(config).pop("quantization_config", None)
    with no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    for name, bias in model.named_buffers():
        # As `from_pretrained` keeps it. Rounded, it would choose other experts.
        if name.endswith(_ROUTER_BIAS):
            bias.data = bias.data.float()
    loader = Loader(model.eval().requires_grad_(False))
    tensors = PlainTensors(folder)
    for name in tensors.trained:
        loader.put(name, tensors.read(name, dtype))
    loader.finish()
    return model


class Loader:
    """One replacement of all the weights."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.packed = {name: part for name, part in model.named_modules() if isinstance(part, PackedLinear)}
        self.targets: dict[str, Tensor | PackedLinear] = {
            **_targets(model),
            **{f"{name}.weight": part for name, part in self.packed.items() if part.source is None},
        }
        self.halves: dict[str, Tensor] = {}

    def put(self, name: str, tensor: Tensor) -> None:
        """Load one tensor. An FP8 weight and its scale may come in either order."""
        if (weight := loaded_name(name).removesuffix(SCALE)) not in self.targets:
            raise GuardError(f"The engine's model has no tensor {name}, or got it twice.")
        name = loaded_name(name)
        tensor = tensor.to(self.targets[weight].device)
        if name != weight or tensor.dtype == torch.float8_e4m3fn:
            self.halves[name] = tensor
            if weight not in self.halves or weight + SCALE not in self.halves:
                return
            tensor = dequantize(
                self.halves.pop(weight), self.halves.pop(weight + SCALE), self.targets[weight].dtype
            )
        target = self.targets.pop(weight)
        if target.shape != tensor.shape:
            raise GuardError(f"{weight} is {list(tensor.shape)}, and the engine needs {list(target.shape)}.")
        target.copy_(tensor)

    def finish(self) -> None:
        if self.targets:
            raise GuardError(f"The engine did not get {', '.join(list(self.targets)[:4])}.")
        for part in self.packed.values():
            if part.source is not None:
                part.copy_(part.source)


def _targets(model: Any) -> dict[str, Tensor]:
    """Return where each tensor goes. transformers keeps a layer's experts in one tensor; files name each."""
    targets = {}
    biases = [(name, bias) for name, bias in model.named_buffers() if name.endswith(_ROUTER_BIAS)]
    for name, parameter in (named := dict((*model.named_parameters(), *biases))).items():
        # gpt-oss's experts, which have biases, are in one tensor in its files too.
        if not (match := _FUSED_EXPERTS.fullmatch(name)) or f"{name}_bias" in named:
            targets[name] = parameter.data
            continue
        parts = match[2].split("_")
        for expert, weights in enumerate(parameter.data):
            for part, view in zip(parts, weights.chunk(len(parts)), strict=True):
                targets[f"{match[1]}.{expert}.{part}_proj.weight"] = view
    return targets
