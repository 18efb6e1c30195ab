"""Megatron-Bridge's map between Megatron's weights and a Hugging Face folder's, made to fit real folders."""

import copy
import re
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from milepost.errors import UserError
from milepost.trainer.bridge import AutoBridge, MegatronMappingRegistry, StateDict, StateSource
from milepost.weights.plain import PlainTensors
from milepost.weights.source import check_accounts

_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class _Source(StateSource):
    """Bridge's own reader takes FP8 values without their scales, and knows only one name for each tensor."""

    def __init__(self, folder: Path) -> None:
        self.tensors = cache(lambda: PlainTensors(folder))  # A config alone is enough to build the model.

    def get_all_keys(self) -> list[str]:
        return list(self.tensors().trained)

    def load_tensors(self, keys: list[str]) -> dict[str, Tensor]:
        return {name: self.tensors().read(name) for name in keys}


def open_bridge(folder: Path) -> Any:
    try:
        bridge = AutoBridge.from_hf_pretrained(folder)
    except ValueError as error:
        raise UserError(f"Megatron-Bridge cannot build the model in {folder}: {error}") from None
    bridge.hf_pretrained._state_dict_accessor = StateDict(_Source(folder))
    return bridge


def check_names(tasks: list[Any], stored: set[str], folder: Path) -> None:
    """Refuse a folder that lacks a tensor or has one too many. A rank's tasks have only its own experts."""
    needed: dict[str, str] = {}
    for task in tasks:
        names = task.mapping.hf_param
        needed |= dict.fromkeys([names] if isinstance(names, str) else names.values(), task.global_param_name)
    kinds = {_EXPERT.sub("", name) for name in needed}
    missing = [f"{name} (for {needed[name]})" for name in needed.keys() - stored]
    check_accounts(folder, missing, [name for name in stored if _EXPERT.sub("", name) not in kinds])


def _with_local_experts(registry: Any, *mappings: Any) -> None:
    """Most of Bridge's families name only the experts of Transformer Engine's grouped layers."""
    named, further = {mapping.megatron_param for mapping in mappings}, []
    for mapping in mappings:
        name = re.sub(r"experts\.(linear_fc\d\.\w+)\*", r"experts.local_experts.*.\1", mapping.megatron_param)
        if name not in named:
            further.append(copy.copy(mapping))
            further[-1].megatron_param = name
    _register(registry, *mappings, *further)


_register, MegatronMappingRegistry.__init__ = MegatronMappingRegistry.__init__, _with_local_experts
