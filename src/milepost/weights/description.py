"""The files of a Hugging Face folder other than its weights: config, tokenizer, chat template and code."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from milepost.models import CONFIG, read_config
from milepost.models.config import refuse_lfs_pointer
from milepost.models.positions import with_rope
from milepost.store import write_atomically

PATTERNS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "tiktoken.model",
    "LICENSE*",
)
_CLASS = re.compile(r'"([\w-]+)\.\w+"')
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:(\w+)\s+import|\s*import\s+(\w+))", re.MULTILINE)


def code_files(hf_dir: Path) -> list[str]:
    """Return the Python files that an `auto_map` names and those that they import, whether or not they are here.

    Milepost only copies them, so that a result loads wherever the original did.
    """
    modules = []
    for file in sorted(hf_dir.glob("*config.json")):
        with suppress(
            OSError, ValueError, AttributeError
        ):  # Whoever needs the file says what is wrong with it.
            named = _CLASS.findall(json.dumps(json.loads(file.read_bytes()).get("auto_map")))
            modules += [module for module in named if "--" not in module]  # Those are another repository's.
    for module in modules:
        if (file := hf_dir / f"{module}.py").is_file():
            imported = (b"".join(found).decode() for found in _RELATIVE_IMPORT.findall(file.read_bytes()))
            modules += [name for name in imported if name not in modules]
    return sorted({f"{module}.py" for module in modules})


def description_files(hf_dir: Path) -> list[str]:
    """Return their paths from the folder. `config.json` comes last, as it makes a folder look like a model."""
    patterns = (*PATTERNS, *code_files(hf_dir))
    found = (path for pattern in patterns for path in sorted(hf_dir.glob(pattern)) if not path.is_dir())
    return [*(str(path.relative_to(hf_dir)) for path in found), CONFIG]


def read_description(hf_dir: Path) -> dict[str, bytes]:
    read_config(hf_dir)
    files = {name: (hf_dir / name).read_bytes() for name in description_files(hf_dir)}
    for name, content in files.items():
        refuse_lfs_pointer(content, str(hf_dir / name))
    return files


def with_config(
    description: dict[str, bytes], *, quantization: dict[str, Any] | None = None, dtype: str | None = None
) -> dict[str, bytes]:
    """Return the description of the same model, stored in another way. A config that stays keeps its bytes."""
    original = json.loads(description[CONFIG])
    config = {key: value for key, value in original.items() if key != "quantization_config"}
    if quantization:
        config["quantization_config"] = quantization
    if dtype:
        config |= _typed(config, dtype)
    return description if config == original else description | {CONFIG: json_bytes(config)}


def _typed(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the changes that state a type. transformers 5 writes the first name, and 4 the second."""
    changes: dict[str, Any] = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    if isinstance(text := config.get("text_config"), dict):
        return changes | {"text_config": text | _typed(text, dtype)}
    return changes or {"torch_dtype": dtype}


def with_rope_scaling(description: dict[str, bytes], scaling: dict[str, Any] | None) -> dict[str, bytes]:
    if scaling is None:
        return description
    return description | {CONFIG: json_bytes(with_rope(json.loads(description[CONFIG]), scaling))}


def copy_description(hf_dir: Path, folder: Path) -> None:
    """Copy the config, without its `quantization_config`, and the tokenizer's files."""
    for name, content in with_config(read_description(hf_dir)).items():
        write_atomically(folder / name, content)


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
