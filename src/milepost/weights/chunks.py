"""One chunk of a torch_dist checkpoint: what `torch.save` makes of a tensor, a zip file of raw bytes.

`torch.save` and `torch.load` copy a whole chunk while they hold the GIL, and the size of what the first
writes cannot be known beforehand. Here the bytes are passed by reference, and read a slice at a time.
"""

import io
import pickle
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Buffer
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from milepost.errors import UserError
from milepost.weights import pickles
from milepost.weights.blocks import slices
from milepost.weights.reading import raw, read_values
from milepost.weights.shards import BF16, FP16, FP32, DType
from milepost.weights.torch_dist import Box, Chunk

_STORAGES = {BF16: "BFloat16Storage", FP16: "HalfStorage", FP32: "FloatStorage"}
_MAX_PICKLE_BYTES = 1 << 20


def encode(values: Buffer, dtype: DType, shape: tuple[int, ...]) -> list[Buffer]:
    records = {"data.pkl": _pickle(dtype, shape), "byteorder": b"little", "data/0": values, "version": b"3\n"}
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as archive:  # type: ignore[call-overload]
        for name, content in records.items():
            with archive.open(zipfile.ZipInfo(f"archive/{name}"), "w") as record:
                record.write(content)
    return sink.parts


@cache
def encoded_size(dtype: DType, shape: tuple[int, ...]) -> int:
    return sum(memoryview(part).nbytes for part in encode(b"", dtype, shape)) + prod(shape) * dtype.size


class _Sink:
    """A file that only collects what it is given. As it cannot seek, a checksum follows its data."""

    def __init__(self) -> None:
        self.parts: list[Buffer] = []

    def write(self, content: Buffer) -> int:
        self.parts.append(content)
        return memoryview(content).nbytes

    def flush(self) -> None:
        pass


@cache
def _pickle(dtype: DType, shape: tuple[int, ...]) -> bytes:
    storage = object()
    strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))

    class Reference:
        def __reduce__(self) -> tuple[Any, ...]:
            return torch._utils._rebuild_tensor_v2, (storage, 0, shape, strides, False, OrderedDict())

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[Any, ...] | None:
            kind = getattr(torch, _STORAGES[dtype])
            return ("storage", kind, "0", "cpu", prod(shape)) if value is storage else None

    buffer = io.BytesIO()
    Pickler(buffer, protocol=2).dump(Reference())
    return buffer.getvalue()


class ChunkReader:
    """Reads boxes of a stored chunk, and checks its CRC-32 on the bytes as they pass."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._crc = self._checked = 0
        try:
            self._open()
        except (zipfile.BadZipFile, *pickles.FAULTS):
            raise self._damaged() from None

    def read(self, box: Box) -> Tensor:
        """Return the values in a box of the key's tensor, which lies within the chunk."""
        starts = (axis.start - own.start for axis, own in zip(box, self._chunk.box, strict=True))
        first = self._first + sum(start * step for start, step in zip(starts, self._strides, strict=True))
        span = 1 + sum((len(axis) - 1) * step for axis, step in zip(box, self._strides, strict=True))
        if not 0 <= first < first + span <= self._count:
            raise self._damaged()
        return self._read(first, span).as_strided([len(axis) for axis in box], self._strides)

    def verify(self) -> None:
        """Read whatever did not pass in order, and compare. torch writes 0 when told to skip checksums."""
        if self._expected:
            checked = self._checked
            for rest in slices((self._count - checked,)):
                self._read(checked + rest.start, len(rest))
            if self._crc != self._expected:
                raise self._damaged()

    def _read(self, first: int, count: int) -> Tensor:
        values = read_values(
            self._chunk.path, self._start + first * self._dtype.size, count, self._dtype, once=True
        )
        if first == self._checked:
            self._crc, self._checked = zlib.crc32(raw(values), self._crc), first + count
        return values

    def _open(self) -> None:
        chunk, shape = self._chunk, tuple(map(len, self._chunk.box))
        with (
            chunk.path.open("rb") as file,
            zipfile.ZipFile(_Window(file, chunk)) as archive,
        ):
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            with archive.open(records["data.pkl"]) as record:
                tensor = pickles.read(io.BytesIO(record.read(_MAX_PICKLE_BYTES)))
            (_, storage, name, _, self._count), self._first, size, self._strides = tensor.arguments[:4]
            self._dtype = {f"torch.{kind}": dtype for dtype, kind in _STORAGES.items()}[storage.name]
            data = records[f"data/{name}"]
            with archive.open(data):  # Leaves the file where the record's bytes start.
                self._start = file.tell()
            order = archive.read(records["byteorder"]) if "byteorder" in records else b"little"
        self._expected = data.CRC
        found = (tuple(size), data.compress_size, data.compress_type, order)
        if found != (shape, self._count * self._dtype.size, zipfile.ZIP_STORED, b"little"):
            raise self._damaged()

    def _damaged(self) -> UserError:
        return UserError(
            f"{self._chunk.path} is damaged, in a chunk of {self._chunk.key}. Use another checkpoint."
        )


class _Window(io.RawIOBase):
    """A chunk as a file of its own."""

    def __init__(self, file: io.BufferedReader, chunk: Chunk) -> None:
        self._file, self._start, self._end = file, chunk.offset, chunk.offset + chunk.length

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self._start, io.SEEK_CUR: self._file.tell(), io.SEEK_END: self._end}[whence]
        return self._file.seek(max(self._start, origin + position)) - self._start

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._end - self._file.tell())
        return self._file.read(left if size < 0 else min(size, left))
