"""Megatron-Bridge, importable without Transformer Engine, and with no family that is not needed."""

import builtins
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any
from unittest.mock import MagicMock, patch

from milepost.data.transformers_import import import_model_base

_USUAL = ("llama.llama_bridge", "qwen.qwen2_bridge", "qwen.qwen3_bridge", "qwen.qwen3_moe_bridge")
HAVE_TRANSFORMER_ENGINE = find_spec("transformer_engine") is not None
_real_import = builtins.__import__


def _import(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Give Bridge's LoRA layers a placeholder for Transformer Engine, which they import unguarded.

    Only that module sees the placeholder: Megatron-Core chooses its layers by trying the same import.
    """
    importer = globals.get("__name__") if isinstance(globals, dict) else None
    if name.startswith("transformer_engine") and importer == "megatron.bridge.peft.lora_layers":
        return MagicMock(name=name)
    return _real_import(name, globals, *args, **kwargs)


def _open_package(name: str) -> None:
    """Make a package's modules importable without running its `__init__`, which imports every family in it."""
    if name not in sys.modules:
        spec = find_spec(name)
        assert spec is not None
        sys.modules[name] = module_from_spec(spec)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, sys.modules[name])


def register(module: str) -> None:
    """Import a module of `megatron.bridge.models`, which registers its family with `AutoBridge`."""
    for package in ("", ".models", f".models.{module.partition('.')[0]}"):
        _open_package(f"megatron.bridge{package}")
    import_module(f"megatron.bridge.models.{module}")


import_model_base()
with nullcontext() if HAVE_TRANSFORMER_ENGINE else patch.object(builtins, "__import__", _import):
    for _module in _USUAL:
        register(_module)
    from megatron.bridge.models import model_provider
    from megatron.bridge.models.conversion.auto_bridge import AutoBridge
    from megatron.bridge.models.conversion.mapping_registry import MegatronMappingRegistry
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.models.hf_pretrained.state import StateDict, StateSource
    from megatron.bridge.models.hybrid.hybrid_provider import HybridModelProvider
    from megatron.bridge.peft import utils as peft_utils
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.peft.lora_layers import LoRALinear

if not HAVE_TRANSFORMER_ENGINE:
    # Megatron then has placeholders for those layers. Bridge takes them for classes, and `isinstance` fails.
    peft_utils.HAVE_TE = False

model_provider._print_num_params = lambda *_, **__: None  # Without Ray it would print among the steps.


def within_stage() -> AbstractContextManager[Any]:
    """Keep Bridge from broadcasting each tensor that it converts to the other pipeline stages."""
    return patch.object(MegatronParamMapping, "pp_size", 1)


__all__ = [
    "HAVE_TRANSFORMER_ENGINE",
    "AutoBridge",
    "GPTModelProvider",
    "HybridModelProvider",
    "LoRA",
    "LoRALinear",
    "MegatronMappingRegistry",
    "StateDict",
    "StateSource",
    "register",
    "within_stage",
]
