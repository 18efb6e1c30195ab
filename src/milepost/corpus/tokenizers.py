"""The three kinds of tokenizer, each with the files by which transformers knows it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from milepost.data.chat import byte_symbols
from milepost.errors import UserError
from milepost.models.config import read_object
from milepost.recipe.pretraining import BYTES

# A base model has no turns: its prompt is the messages' text.
_PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] + '\\n' }}{% endfor %}"
_SETTINGS = "tokenizer_config.json"
_PROBE = "The 42 quick foxes jump.\nACGTacgt"


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[list[str]], Sequence[Any]]
    """From texts to their tokens. It adds no special token, and finds none in the text."""
    size: int
    end: int
    """Follows each document."""
    files: dict[str, bytes]

    def agrees_with(self, other: "Tokenizer") -> bool:
        ours, theirs = ((each.size, each.end, list(each.encode([_PROBE])[0])) for each in (self, other))
        return ours == theirs


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model"))


def load_tokenizer(name: str) -> Tokenizer:
    """Load a tokenizer: `bytes`, a file, or a Hugging Face folder."""
    if name == BYTES:
        return _bytes()
    path = Path(name)
    if path.is_dir() and has_tokenizer(path):
        path = path / "tokenizer.json" if (path / "tokenizer.json").is_file() else path / "tokenizer.model"
    if not path.is_file():
        raise UserError(
            f"There is no tokenizer at {name}. Set corpus.tokenizer to {BYTES}, a sentencepiece model or "
            "a tokenizer.json."
        )
    return _hugging_face(path) if path.suffix.lower() == ".json" else _sentencepiece(path)


def _bytes() -> Tokenizer:
    """Return Evo 2's tokenizer, in which a token is its byte's value and 0 ends a document."""
    vocabulary = {symbol: token for token, symbol in enumerate(["<|end|>", *byte_symbols()[1:]])}
    described = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    described.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    described.decoder = tokenizers.decoders.ByteLevel()
    described.add_special_tokens(["<|end|>"])
    settings = _settings(tokenizer_class="PreTrainedTokenizerFast", eos_token="<|end|>")
    files = {"tokenizer.json": described.to_str().encode(), _SETTINGS: settings}
    return Tokenizer(lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts], 256, 0, files)


def _sentencepiece(path: Path) -> Tokenizer:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise UserError(f"{path} is not a sentencepiece model. Llama 3's is its tokenizer.json.") from None
    if (end := model.eos_id()) < 0:
        raise UserError(f"{path} has no end-of-sentence piece to end a document with.")
    settings = _settings(tokenizer_class="SentencePieceBackend", eos_token=model.id_to_piece(end))
    files = {"tokenizer.model": path.read_bytes(), _SETTINGS: settings}
    return Tokenizer(model.encode, model.vocab_size(), end, files)


def _hugging_face(path: Path) -> Tokenizer:
    try:
        model = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library has no class of its own.
        raise UserError(f"{path} is not a Hugging Face tokenizer: {error}.") from None
    model.no_truncation()
    model.no_padding()
    model.encode_special_tokens = True
    settings = read_object(path.with_name(_SETTINGS)) if path.with_name(_SETTINGS).is_file() else {}
    named = settings.get("eos_token") or ""
    if (end := model.token_to_id(named["content"] if isinstance(named, dict) else named)) is None:
        raise UserError(f"A document needs an end token. Put a {_SETTINGS} with an eos_token beside {path}.")
    files = {"tokenizer.json": path.read_bytes(), _SETTINGS: _settings(**settings)}
    if (template := path.with_name("chat_template.jinja")).is_file():
        files[template.name] = template.read_bytes()

    def encode(texts: list[str]) -> list[list[int]]:
        return [each.ids for each in model.encode_batch_fast(texts, add_special_tokens=False)]

    return Tokenizer(encode, model.get_vocab_size(), end, files)


def _settings(**settings: Any) -> bytes:
    return json.dumps(settings | {"chat_template": settings.get("chat_template") or _PLAIN_TEMPLATE}).encode()
