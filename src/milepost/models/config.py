"""Reading a model's small JSON files, and the sizes in them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from milepost.errors import UserError

CONFIG = "config.json"
ADAPTER = "adapter_config.json"
MAX_JSON_BYTES = 100 << 20  # What safetensors allows a header.
LFS_POINTER = b"version https://git-lfs"


def read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    refuse_adapter(folder)
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} has no {CONFIG}, so it is not a Hugging Face model.")
    return text_model(read_object(folder / CONFIG))


def text_model(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config with the keys of any `text_config` at its top level, where the outer ones win."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    return text | {key: value for key, value in config.items() if key != "text_config" and value is not None}


def tokenizer_problems(folder: Path) -> Iterator[str]:
    """Yield a problem if only the model's own code can build its tokenizer, as with Kimi-K2 and Moonlight."""
    file = folder / "tokenizer_config.json"
    config = read_object(file) if file.is_file() else {}
    named = config.get("auto_map") or {}  # Older files list the tokenizer's classes with no key.
    if (isinstance(named, list) or "AutoTokenizer" in named) and not (folder / "tokenizer.json").is_file():
        yield (
            f"The tokenizer in {folder} is the model's own code ({config.get('tokenizer_class')}), which Milepost "
            "does not run; use a folder that has a tokenizer.json."
        )


def refuse_adapter(place: Path | str, files: Iterable[str] | None = None) -> None:
    """Refuse a model with a PEFT adapter, which some libraries apply and others drop. `files` are a hub model's."""
    if files is None:
        found = (file for pattern in (ADAPTER, f"*/{ADAPTER}") for file in Path(place).glob(pattern))
        files = (str(file.relative_to(place)) for file in found)
    for name in (name for name in files if name.split("/")[-1] == ADAPTER and name.count("/") < 2):
        raise UserError(
            f"{place} holds a PEFT adapter ({name}). To use it, merge it into the model with PEFT's "
            "merge_and_unload() and save that. To use the model without it, give a folder that lacks it."
        )


def read_object(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise UserError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}.")
    return parse_object(path.read_bytes(), str(path))


def parse_object(text: bytes, origin: str) -> dict[str, Any]:
    refuse_lfs_pointer(text, origin)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{origin} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{origin} should hold a JSON object, not a {type(value).__name__}.")
    return value


def refuse_lfs_pointer(start: bytes, origin: str) -> None:
    if start.startswith(LFS_POINTER):
        raise UserError(f"{origin} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")


def size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise UserError(f"{key} is missing.")
    if type(value) is not int or not 0 < value < 1 << 31:
        raise UserError(f"{key} is {value!r}, but should be a whole number from 1 to 2^31 - 1.")
    return value


def count(config: dict[str, Any], key: str) -> int:
    """Return a size that may be 0."""
    return 0 if config.get(key) == 0 else size(config, key)


def refuse_unless(config: dict[str, Any], harmless: Mapping[str, Any]) -> None:
    for key, value in harmless.items():
        if config.get(key) not in (None, value):
            raise UserError(
                f"{key} is {config[key]!r}, and Milepost builds a {config.get('model_type')} only with {value!r}."
            )


def positive(config: dict[str, Any], key: str) -> float:
    value = config.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise UserError(f"{key} is {value!r}, but should be a number above 0.")
    return value


def layer_pattern(config: dict[str, Any], key: str, symbols: str) -> str:
    value = config.get(key)
    if not isinstance(value, str) or not value or set(value) - set(symbols):
        raise UserError(f"{key} is {value!r}, but should have one of {' '.join(symbols)} for each layer.")
    return value


def switch(config: dict[str, Any], key: str) -> bool:
    value = config.get(key) or False
    if not isinstance(value, bool):
        raise UserError(f"{key} is {value!r}, but should be true or false.")
    return value
