"""From the bytes of a file to tensors, a slice at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from milepost.errors import UserError
from milepost.models import CONFIG
from milepost.store import MANIFEST
from milepost.weights import fp8, mxfp4
from milepost.weights.blocks import block_rows, slices
from milepost.weights.buffers import borrow
from milepost.weights.cache import release
from milepost.weights.shards import DType, Shard, Stored
from milepost.weights.source import Source

_LARGE_PAGE = 2 << 20


@dataclass(frozen=True)
class Slice:
    weight: Stored
    rows: range
    data: Tensor
    scale: Tensor | None
    """Those of these rows, if `data` is quantised."""

    def values(self, dtype: DType) -> Tensor:
        """Checked to be finite, and dequantised to `dtype` if they are quantised."""
        decode = mxfp4.dequantize if self.weight.packed else fp8.dequantize
        values = self.data if self.scale is None else decode(self.data, self.scale, torch_dtype(dtype))
        check_finite(values, self.weight.name, self.rows, self.weight.path)
        return values


def read_slices(
    source: Source, shard: Shard, hashes: dict[str, str], untrained: bool = False
) -> Iterator[Slice]:
    """Yield the shard's weights in the order of the file, whose SHA-256 is in `hashes` after the last.

    With `untrained`, the tensors outside the text model come too, as they are stored.
    """
    digest = hashlib.sha256(shard.header)
    for tensor in shard.tensors:
        scale, twin = source.scales.get(tensor.name), source.twins.get(tensor.name)
        for rows in slices(tensor.shape) if tensor.shape and tensor.nbytes else [None]:
            data = read_tensor(tensor, rows, once=True)
            digest.update(raw(data))
            if twin and not data.equal(read_tensor(twin, rows)):
                raise UserError(
                    f"{shard.path}: {tensor.name} differs from {twin.name}, but {CONFIG} ties them. "
                    "If the head was trained apart, set tie_word_embeddings to false."
                )
            if rows and tensor.name in source.weights:
                yield Slice(tensor, rows, data, _read_scale(tensor, scale, rows))
            elif untrained and tensor.name in source.untrained:
                yield Slice(tensor, rows or range(0), data, None)
    found = hashes[shard.path.name] = digest.hexdigest()
    if (promised := source.promised.get(shard.path.name, found)) != found:
        raise UserError(
            f"{shard.path.resolve()} has the SHA-256 {found[:12]}, but {source.folder / MANIFEST} says "
            f"{promised[:12]}. Delete the file and make it again; or, if it was changed on purpose, "
            "delete that manifest."
        )


def read_slice(weight: Stored, scale: Stored | None, rows: range, *, once: bool = False) -> Slice:
    return Slice(weight, rows, read_tensor(weight, rows, once=once), _read_scale(weight, scale, rows))


def _read_scale(weight: Stored, scale: Stored | None, rows: range) -> Tensor | None:
    return read_tensor(scale, rows if weight.packed else block_rows(rows)) if scale else None


def read_tensor(stored: Stored, rows: range | None = None, *, once: bool = False) -> Tensor:
    shape = stored.shape if rows is None else (len(rows), *stored.shape[1:])
    skipped = rows.start * prod(shape[1:]) * stored.dtype.size if rows else 0
    return read_values(stored.path, stored.offset + skipped, prod(shape), stored.dtype, once=once).view(shape)


def read_values(path: Path, offset: int, count: int, dtype: DType, *, once: bool) -> Tensor:
    # A mapped file would count as our memory, and would kill the process if it shrank.
    values = borrow(count, torch_dtype(dtype)) if once else torch.empty(count, dtype=torch_dtype(dtype))
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(raw(values)) != values.nbytes:
            raise UserError(f"{path} is truncated: it ends before byte {offset + values.nbytes:,}.")
        if once and values.nbytes >= _LARGE_PAGE:  # The page that the last read ended in can go too.
            release(file, max(0, offset - _LARGE_PAGE), offset + values.nbytes)
    return values


def check_finite(values: Tensor, name: str, rows: range, place: Path) -> None:
    # The extremes carry any NaN along, and cost a tenth of `isfinite`.
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        first = (~values.isfinite()).nonzero()[0].tolist()
        value = values[tuple(first)].item()
        raise UserError(f"{place}: {name} is not finite: it has {value} at {[rows[first[0]], *first[1:]]}.")


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def raw(tensor: Tensor) -> memoryview:
    """Return the bytes of a contiguous tensor, not copied."""
    return tensor.view(-1).view(torch.uint8).numpy().data
