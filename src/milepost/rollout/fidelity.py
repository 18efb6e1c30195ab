"""The settings of a model that a served engine would silently ignore."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.models import CONFIG, Architecture, read_config
from milepost.models.positions import read_rope, sliding_window, usable_context

_CHECKED = ("qwen2", "qwen3", "qwen3_moe", "mistral")
"""The families whose code in the engines has been read. vLLM has a window in all layers or none, and SGLang in none."""


def ignored_window(config: dict[str, Any], engine: str) -> int | None:
    """Return the length past which the engine sees more than the model does, if there is one."""
    if (
        engine == "local"
        or config.get("model_type") not in _CHECKED
        or not (window := sliding_window(config))
    ):
        return None
    return None if engine == "vllm" and all(window[1]) else window[0]


def ignored_settings(config: dict[str, Any], engine: str) -> Iterator[str]:
    rope: dict[str, Any] = {}
    with suppress(UserError):  # An engine can evaluate kinds of scaling that the trainer refuses.
        rope = read_rope(config)
    if engine != "local" and "attention_factor" in rope:
        yield f"{engine} ignores rope_scaling.attention_factor; remove it, or set rollout.engine to local."
    latent = config.get("model_type") in ("deepseek_v3", "kimi_k2")
    if engine != "local" and latent and (epsilon := config.get("rms_norm_eps", 1e-6)) != 1e-6:
        yield (
            f"{engine} gives the norms of latent attention rms_norm_eps={epsilon}, and the model has 1e-6 there; "
            "set rollout.engine to local."
        )


def check_servable(folder: Path, engine: str) -> int | None:
    """Refuse a folder that the engine would misread. Return the length that no sequence may outgrow, if any."""
    from milepost.weights.shards import read_shards

    for fault in ignored_settings(config := _config(folder), engine):
        raise UserError(fault)
    family = config.get("model_type")
    if family == "nemotron_h" or (engine == "sglang" and family in ("qwen3_5_text", "qwen3_5_moe_text")):
        aliases = Architecture.read(folder).aliases()
        for name in aliases.keys() & {each.name for shard in read_shards(folder) for each in shard.tensors}:
            raise UserError(
                f"{folder} has {name}, and {engine} would sample without it. `milepost convert` and then "
                f"`milepost export` give a folder that has it as {aliases[name]}."
            )
    return ignored_window(config, engine)


def served_context(folder: Path) -> int | None:
    """Return the context that an engine must be told: it would not stretch the stated one as transformers does."""
    return usable_context(_config(folder))


def _config(folder: Path) -> dict[str, Any]:
    """Return the folder's config. Without one it is for the engine to complain."""
    return read_config(folder) if (folder / CONFIG).is_file() else {}
