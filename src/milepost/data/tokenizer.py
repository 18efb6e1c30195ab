"""Loading a model's tokenizer, and checking that it is the one that the model was trained with."""

import json
from pathlib import Path
from typing import Any

from milepost.data.transformers_import import import_tokenizer_class, import_transformers
from milepost.errors import UserError
from milepost.models.config import tokenizer_problems

_TEXT = "Let x = 12345.\n\nThen f(x), which isn't \\frac{1}{2}, is  \\boxed{-7}!"
_SPECIAL = ("bos_token", "eos_token")
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "glm4_moe", "deepseek_v3", "nemotron_h")
"""Those for which transformers adds no `bos_token` to a tokenizer of the generic class."""


def load_checked(folder: Path) -> Any:
    """Return `tokenizer.json` as it stands or, without that file, what transformers builds.

    A class that `tokenizer_config.json` names may rebuild the tokenizer in its own way. DeepSeek's vocabulary loses
    every space under Llama's class, and SmolLM2's splits the white space before a digit otherwise under GPT-2's.
    """
    if not (folder / "tokenizer_config.json").is_file():
        raise UserError(f"{folder} has no tokenizer_config.json. Give a Hugging Face model's folder.")
    for problem in tokenizer_problems(folder):
        raise UserError(problem)
    try:
        tokenizer = _from_file(folder) if _needs_no_class(folder) else _through_class(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from None
    if (found := _round_trip(tokenizer)) != _TEXT:
        raise UserError(f"The tokenizer in {folder} changes text: {_TEXT!r} comes back as {found!r}.")
    return tokenizer


def _needs_no_class(folder: Path) -> bool:
    """Say whether the files leave nothing to the class. Looking that up imports torch, which takes seconds."""
    config = _read(folder / "tokenizer_config.json")
    if "auto_map" in config or "eos_token" not in config or not (folder / "tokenizer.json").is_file():
        return False
    return "bos_token" in config or (
        config.get("tokenizer_class") in _GENERIC
        and _read(folder / "config.json").get("model_type") in FAMILIES
    )


def _read(file: Path) -> dict[str, Any]:
    content = json.loads(file.read_bytes()) if file.is_file() else {}
    return content if isinstance(content, dict) else {}


def _from_file(folder: Path, **special: str) -> Any:
    return import_tokenizer_class().from_pretrained(folder, local_files_only=True, **special)


def _through_class(folder: Path) -> Any:
    automatic = import_transformers().AutoTokenizer
    tokenizer = automatic.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    if not (folder / "tokenizer.json").is_file() or type(tokenizer) is import_tokenizer_class():
        return tokenizer
    # The class has defaults for the special tokens that no file names.
    special = {name: text for name in _SPECIAL if (text := getattr(tokenizer, name)) is not None}
    return _from_file(folder, **special)


def _round_trip(tokenizer: Any) -> str:
    tokens = tokenizer.encode(_TEXT, add_special_tokens=False)
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False).removeprefix(" ")


def require_same_vocabulary(folder: Path, other: Path) -> None:
    if load_checked(folder).get_vocab() != load_checked(other).get_vocab():
        raise UserError(
            f"{folder} and {other} have different vocabularies, so one cannot read the other's prompts."
        )
