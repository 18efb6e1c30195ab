"""Where each tensor lies in the safetensors files of a Hugging Face folder.

The safetensors library maps a file whole and writes one from memory, so it can neither stream nor hash as
it goes. The format is a JSON header and then the raw bytes; this module reads and writes the header.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from milepost.errors import UserError
from milepost.models import CONFIG, Architecture, is_known, read_config
from milepost.models.config import MAX_JSON_BYTES, parse_object, read_object, refuse_lfs_pointer
from milepost.weights.description import json_bytes

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SCALE = "_scale_inv"
"""What follows the name of an FP8 weight in the name of its scales."""
SHARD_BYTES = 2 << 30


class DType(NamedTuple):
    name: str
    """As torch and `config.json` spell it."""
    code: str
    """As a header spells it."""
    size: int


BF16, FP16, FP32 = DType("bfloat16", "BF16", 2), DType("float16", "F16", 2), DType("float32", "F32", 4)
FP8 = DType("float8_e4m3fn", "F8_E4M3", 1)
BYTES = DType("uint8", "U8", 1)
FLOATS = {dtype.name: dtype for dtype in (BF16, FP16, FP32)}
"""The types in which Megatron keeps weights."""
_BY_CODE = {
    dtype.code: dtype
    for dtype in (
        *FLOATS.values(),
        FP8,
        DType("float64", "F64", 8),
        DType("float8_e5m2", "F8_E5M2", 1),
        DType("bool", "BOOL", 1),
        *(DType(f"int{bits}", f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)),
        *(DType(f"uint{bits}", f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)),
    )
}
_FUSED_EXPERTS = re.compile(rf"(.*\.experts)\.(gate_up|up|down)_proj({SCALE})?")
_MXFP4 = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)_(blocks|scales)")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


@dataclass(frozen=True, slots=True)
class Stored(Entry):
    path: Path
    offset: int

    @property
    def packed(self) -> bool:
        """Whether it holds the blocks of experts in MXFP4."""
        return self.dtype == BYTES and len(self.shape) == 4

    @property
    def quantized(self) -> bool:
        return self.dtype == FP8 or self.packed

    @property
    def plain_shape(self) -> tuple[int, ...]:
        """Its shape once it is dequantised."""
        return (
            (self.shape[0], 2 * self.shape[2] * self.shape[3], self.shape[1]) if self.packed else self.shape
        )


@dataclass(frozen=True)
class Shard:
    path: Path
    header: bytes
    tensors: list[Stored]
    """In the order of their bytes, which fill the rest of the file."""


def read_shards(folder: Path) -> list[Shard]:
    """Return the folder's shards, checked against its index, with fused experts taken apart.

    MXFP4's blocks and scales are named as an FP8 weight and its scales are.
    """
    whole = _kept_whole(folder)
    if not (folder / INDEX).exists():
        if (folder / SINGLE).exists():
            return [_unfused(_read_shard(folder / SINGLE), whole)]
        raise UserError(no_weights(str(folder), [path.name for path in folder.iterdir()]))
    index = read_index(folder / INDEX)
    if (folder / SINGLE).exists() and SINGLE not in index:
        raise UserError(f"{folder} has both {SINGLE} and an index of other shards. Remove the stale one.")
    shards = []
    for file, listed in index.items():
        if not (folder / file).is_file():
            raise UserError(f"{folder / INDEX} lists {file}, which is missing. Fetch it again.")
        shard = _read_shard(folder / file)
        held = {tensor.name for tensor in shard.tensors}
        if listed - held:
            raise UserError(f"{folder / INDEX} is wrong: {file} does not hold {some(listed - held)}.")
        if held - listed:
            raise UserError(f"{folder / INDEX} is wrong: it does not list {some(held - listed)} in {file}.")
        shards.append(_unfused(shard, whole))
    return shards


def read_shard(path: Path) -> Shard:
    return _unfused(_read_shard(path), _kept_whole(path.parent))


def read_index(path: Path) -> dict[str, set[str]]:
    """Return the names of the tensors in each shard."""
    weight_map = read_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{path} has no weight_map.")
    index: dict[str, set[str]] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or not re.fullmatch(r"[^/\0]+\.safetensors", file):
            raise UserError(f"{path} puts {name} in {file!r}, which is not a safetensors file beside it.")
        index.setdefault(file, set()).add(name)
    return dict(sorted(index.items()))


def no_weights(place: str, files: list[str]) -> str:
    if shards := [file for file in files if file.endswith(".safetensors")]:
        return f"{place} has {some(shards)}, but neither {SINGLE} nor {INDEX}."
    if pickles := [file for file in files if file.endswith((".bin", ".pt", ".pth"))]:
        return (
            f"{place} has its weights only as pickles ({some(pickles)}), which can run code when loaded. "
            "If you trust them, save them as safetensors with transformers, and give that folder."
        )
    return f"{place} has no weights: neither {SINGLE} nor {INDEX}."


def some(names: Iterable[str]) -> str:
    """List the first few of possibly very many names, for a message."""
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _read_shard(path: Path) -> Shard:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(start, str(path))
        length = int.from_bytes(start[:8], "little")
        if length > MAX_JSON_BYTES:
            raise UserError(f"{path} is not a safetensors file: its header would have {length:,} bytes.")
        if size < 8 + length:
            raise UserError(f"{path} is truncated: it ends within its header, after {size:,} bytes.")
        file.seek(0)
        header = file.read(8 + length)
    entries = parse_object(header[8:], f"The header of {path}")
    tensors = [
        _stored(path, name, entry, len(header)) for name, entry in entries.items() if name != "__metadata__"
    ]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = len(header)
    for tensor in tensors:
        if tensor.offset != end:
            raise UserError(
                f"{path} is damaged: {tensor.name} starts at byte {tensor.offset:,}, not {end:,}."
            )
        end += tensor.nbytes
    if size != end:
        fault = "truncated" if size < end else "damaged"
        raise UserError(
            f"{path} is {fault}: it has {size:,} bytes, and its header says {end:,}. Fetch it again."
        )
    return Shard(path, header, tensors)


def _stored(path: Path, name: str, entry: Any, base: int) -> Stored:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(start), int(stop)]} if len(
            shape
        ) <= 8 and all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
            if code not in _BY_CODE:
                raise UserError(f"{path}: {name} has the type {code}, which Milepost does not read.")
            tensor = Stored(name, _BY_CODE[code], tuple(shape), path, base + start)
            if tensor.nbytes == stop - start:
                return tensor
    raise UserError(f"{path} is damaged: its header describes {name} as {str(entry)[:200]}.")


def _kept_whole(folder: Path) -> Callable[[str], bool]:
    """Return what tells the fused experts that the folder's family has in that form, or only carries along."""
    if not ((folder / CONFIG).is_file() and is_known(read_config(folder))):
        return lambda name: False
    model = Architecture.read(folder)
    return lambda name: model.is_untrained(name) or model.has_tensor(name)


def _unfused(shard: Shard, whole: Callable[[str], bool]) -> Shard:
    tensors = []
    for tensor in shard.tensors:
        if packed := _MXFP4.fullmatch(tensor.name):
            tensors.append(replace(tensor, name=packed[1] + SCALE * (packed[2] == "scales")))
        elif tensor.name.endswith("_proj") and tensor.dtype != FP8 and whole(tensor.name):
            tensors.append(tensor)
        else:
            tensors += _experts(tensor)
    return replace(shard, tensors=tensors)


def fuse_experts(entries: Iterable[Entry]) -> dict[Entry, list[Entry]]:
    """Undo the taking apart of experts. Return each tensor with those whose bytes make it, in their order."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        expert = _EXPERT.fullmatch(entry.name)
        name = f"{expert[1]}.{'down' if expert[2] == 'down' else 'gate_up'}_proj" if expert else entry.name
        groups.setdefault(name, []).append(entry)
    fused = {}
    for name, held in groups.items():
        first, parts = held[0], 1 + name.endswith("gate_up_proj")
        shape = (
            first.shape
            if name == first.name
            else (len(held) // parts, parts * first.shape[0], first.shape[1])
        )
        fused[Entry(name, first.dtype, shape)] = held
    return fused


def _experts(tensor: Stored) -> Iterator[Stored]:
    """Take apart the tensor in which transformers 5 stacks a layer's experts, each with its gate and then its up."""
    fused = _FUSED_EXPERTS.fullmatch(tensor.name)
    parts = fused[2].split("_") if fused else []
    if not fused or len(tensor.shape) != 3 or not tensor.nbytes or tensor.shape[1] % len(parts):
        yield tensor
        return
    experts, rows, columns = tensor.shape
    offset = tensor.offset
    for expert in range(experts):
        for part in parts:
            name = f"{fused[1]}.{expert}.{part}_proj.weight{fused[3] or ''}"
            each = Stored(name, tensor.dtype, (rows // len(parts), columns), tensor.path, offset)
            offset += each.nbytes
            yield each


def header_of(entries: Iterable[Entry]) -> bytes:
    """Return what precedes the bytes of these tensors in a shard."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        start, end = end, end + entry.nbytes
        header[entry.name] = {"dtype": entry.dtype.code, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def size_of(entries: list[Entry]) -> int:
    """Return the size of a shard of these tensors."""
    return len(header_of(entries)) + sum(entry.nbytes for entry in entries)


def split(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Deal tensors, in order, to shards named as transformers names them."""
    shards: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if entry.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(entry)
        room -= entry.nbytes
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}


def index_of(shards: dict[str, list[Entry]]) -> dict[str, bytes]:
    """Return the index file by its name, or nothing if these shards need none."""
    if list(shards) == [SINGLE]:
        return {}
    total = sum(entry.nbytes for entries in shards.values() for entry in entries)
    weight_map = {entry.name: file for file, entries in shards.items() for entry in entries}
    return {INDEX: json_bytes({"metadata": {"total_size": total}, "weight_map": weight_map})}
