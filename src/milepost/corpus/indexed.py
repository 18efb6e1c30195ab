"""Megatron's indexed sets: a `.bin` of tokens, and an `.idx` of where its sequences begin."""

import logging
import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from milepost.errors import UserError

# Megatron prints pages about each optional package that is absent.
_quiet_below = logging.root.manager.disable
logging.disable(logging.WARNING)
with warnings.catch_warnings(action="ignore"):
    from megatron.core.datasets import indexed_dataset
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
logging.disable(_quiet_below)
warnings.filterwarnings("ignore", "Could not determine rank")  # The driver reads the data, and is no rank.

__all__ = ["IndexedDataset", "IndexedDatasetBuilder", "Survey"]

_AT_ONCE = 1 << 26


class IndexedDataset(indexed_dataset.IndexedDataset):
    def __del__(self) -> None:
        """Close quietly. Megatron's own method prints a traceback after a file has been refused."""


@dataclass(frozen=True)
class Survey:
    tokens: int
    sequences: int
    largest: int
    """The largest token."""

    @classmethod
    def of(cls, prefix: Path) -> Self:
        """Read and check every token. Megatron would sample from a pair that does not belong together."""
        try:
            dataset = IndexedDataset(str(prefix))
        except (AssertionError, KeyError, ValueError, struct.error):
            raise UserError(
                f"{prefix}.idx and .bin are not a Megatron indexed set, or are cut short."
            ) from None
        dtype, count = np.dtype(dataset.index.dtype), int(dataset.sequence_lengths.sum(dtype=np.int64))
        if (size := Path(f"{prefix}.bin").stat().st_size) != count * dtype.itemsize:
            raise UserError(
                f"{prefix}.idx describes {count * dtype.itemsize:,} bytes, and {prefix}.bin has {size:,}. "
                "Copy or make both again."
            )
        largest = 0
        with Path(f"{prefix}.bin").open("rb") as file:
            while len(tokens := np.fromfile(file, dtype, _AT_ONCE)):
                if dtype.kind == "f" or tokens.min() < 0:
                    raise UserError(f"{prefix}.bin holds numbers that are no tokens, such as {tokens.min()}.")
                largest = max(largest, int(tokens.max()))
        return cls(count, len(dataset), largest)
