"""A Hugging Face folder's tensors as a trainer wants them: under their usual names, and not quantised."""

from pathlib import Path

import torch
from torch import Tensor

from milepost.errors import UserError
from milepost.models import Architecture, is_known, read_config
from milepost.models.bridged import is_untrained
from milepost.weights import fp8
from milepost.weights.reading import read_tensor, torch_dtype
from milepost.weights.shards import BF16, FLOATS, FP8, SCALE, Stored, read_shards
from milepost.weights.source import check_accounts, check_quantization

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class PlainTensors:
    def __init__(self, folder: Path) -> None:
        check_quantization(config := read_config(folder), folder)
        aliases = Architecture.read(folder).aliases() if is_known(config) else {}
        stored = {aliases.get(t.name, t.name): t for shard in read_shards(folder) for t in shard.tensors}
        self.head = stored.pop(_HEAD, None) if config.get("tie_word_embeddings") else None
        """A stored head that is tied. transformers would untie one that differs from the embedding."""
        if self.head:
            stored.setdefault(_EMBEDDING, self.head)
        self.scales = {name: stored.pop(name + SCALE) for name in list(stored) if name + SCALE in stored}
        self.stored: dict[str, Stored] = {n: t for n, t in stored.items() if not n.endswith(".inv_freq")}
        check_accounts(
            folder, [n + SCALE for n, t in self.stored.items() if t.dtype == FP8 and n not in self.scales], []
        )
        self.trained = {
            name: tensor for name, tensor in self.stored.items() if not is_untrained(name, config)
        }
        self.untrained = [name for name in self.stored if name not in self.trained]
        self.dtype = FLOATS.get(str(config.get("dtype") or config.get("torch_dtype")), BF16)

    def read(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Return a tensor. One in FP8 becomes `dtype` or, without that, the config's type."""
        if (stored := self.stored[name]).dtype != FP8:
            tensor = read_tensor(stored)
            if name == _EMBEDDING and self.head and not read_tensor(self.head).equal(tensor):
                raise UserError(
                    f"{self.head.path}: {_HEAD} differs from {name}, so set tie_word_embeddings to false."
                )
            return tensor
        return fp8.dequantize(
            read_tensor(stored), read_tensor(self.scales[name]), dtype or torch_dtype(self.dtype)
        )
