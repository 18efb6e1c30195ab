"""Model files: downloading, quantising, converting and exporting them. Importing this imports no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from milepost.weights.description import copy_description

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["copy_description", "read_tensors"]


def read_tensors(folder: Path) -> Iterator[tuple[str, "Tensor"]]:
    """Yield a Hugging Face folder's tensors as stored, with a name for each expert and a scale after its weight."""
    from milepost.weights.reading import read_tensor
    from milepost.weights.shards import SCALE, read_shards

    stored = {tensor.name: tensor for shard in read_shards(folder) for tensor in shard.tensors}
    for name, tensor in stored.items():
        if not (name.endswith(SCALE) and name.removesuffix(SCALE) in stored):
            yield name, read_tensor(tensor)
        if name + SCALE in stored:
            yield name + SCALE, read_tensor(stored[name + SCALE])
