"""Where each of a model's tensors lies in a Megatron torch_dist checkpoint, whatever layout saved it."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from pathlib import Path
from typing import Any

from milepost.console import warn
from milepost.errors import UserError
from milepost.models import CONFIG, Architecture, Parameter, Role
from milepost.models.config import read_object, refuse_lfs_pointer
from milepost.weights import pickles
from milepost.weights.shards import FLOATS, DType
from milepost.weights.source import check_accounts

RELEASE, TRACKER, DESCRIPTION = "release", "latest_checkpointed_iteration.txt", "hf"
METADATA, BACKEND = ".metadata", "metadata.json"
MAX_PADDING = 128 * 64
"""Megatron pads the vocabulary to a multiple of 128 × TP."""
_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\.|rng_state|.*\._extra_state|.*\.training_")
_LAYERS = "decoder.layers."
_LOCAL_KEYS = {
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
    "linear_q_up_proj.layer_norm_weight": "q_layernorm.weight",
    "linear_kv_up_proj.layer_norm_weight": "kv_layernorm.weight",
}
"""Where Megatron's local layers save under another key than Transformer Engine's."""

Box = tuple[range, ...]


@dataclass(frozen=True, slots=True)
class Chunk:
    key: str
    box: Box
    """What it holds of the key's whole tensor, along each axis."""
    path: Path
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Saved:
    """A parameter in a checkpoint. Its chunks cover it once."""

    parameter: Parameter
    dtype: DType
    index: tuple[int, ...]
    """Its position along the leading axes of its chunks."""
    chunks: list[Chunk]


@dataclass(frozen=True)
class Key:
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


def find_checkpoint(folder: Path) -> Path:
    """Return the folder with torch's files: `folder` itself, or the one in it that Megatron would load."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    if (folder / TRACKER).exists():
        latest = (folder / TRACKER).read_text(errors="replace").strip()
        if not re.fullmatch(rf"{RELEASE}|[0-9]{{1,18}}", latest):
            raise UserError(
                f"{folder / TRACKER} should hold an iteration or '{RELEASE}', not {latest[:40]!r}."
            )
        folder /= latest if latest == RELEASE else f"iter_{int(latest):07}"
    backend = read_object(folder / BACKEND).get("sharded_backend") if (folder / BACKEND).exists() else None
    if backend not in (None, "torch_dist"):
        raise UserError(f"{folder} has the format {backend}. Save it with Megatron as torch_dist.")
    if not (folder / METADATA).exists():
        raise UserError(
            f"{folder} has no {METADATA} and no {TRACKER}: it is not a finished torch_dist checkpoint. "
            "Those of a run are in RUN_DIR/checkpoints/stepN."
        )
    return folder


def read_parameters(folder: Path, architecture: Architecture) -> list[Saved]:
    """Return each of the architecture's parameters. The checkpoint may hold no others, but for a multi-token head."""
    keys = _read_metadata(folder)
    if architecture.has_untrained and any(key.startswith("mtp.") for key in keys):
        warn(f"The multi-token head in {folder} is left out. With --hf the export has the original model's.")
        keys = {key: value for key, value in keys.items() if not key.startswith("mtp.")}
    found, missing = [], set()
    for parameter in architecture.megatron_parameters():
        if place := next((place for place in _places(parameter) if place[0] in keys), None):
            found.append((parameter, *place))
        else:
            missing.add(parameter.key)
    check_accounts(folder, list(missing), list(keys.keys() - {key for _, key, _ in found}))

    by_index: dict[str, dict[tuple[int, ...], list[Chunk]]] = {}
    saved = []
    for parameter, key, index in found:
        if key not in by_index:
            _check_key(folder, key, keys[key], parameter, len(index))
            by_index[key] = defaultdict(list)
            for chunk in keys[key].chunks:
                for position in product(*chunk.box[: len(index)]):
                    by_index[key][position].append(chunk)
        chunks = by_index[key][index]
        if not _tile([chunk.box[len(index) :] for chunk in chunks], keys[key].shape[len(index) :]):
            raise UserError(f"{folder}: the chunks of {key}{list(index) or ''} leave a gap or overlap.")
        saved.append(Saved(parameter, FLOATS[keys[key].dtype], index, chunks))
    _check_files([chunk for key in keys.values() for chunk in key.chunks])
    return saved


def read_keys(folder: Path) -> dict[str, Key]:
    """Return the weights under whatever keys they have, each checked to be whole."""
    keys = _read_metadata(find_checkpoint(folder))
    for name, key in keys.items():
        _check_chunks(folder, name, key)
        if not _tile([chunk.box for chunk in key.chunks], key.shape):
            raise UserError(f"{folder}: the chunks of {name} leave a gap or overlap.")
    _check_files([chunk for key in keys.values() for chunk in key.chunks])
    return keys


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def local_key(key: str) -> str:
    """Return the key under which Megatron's own local layers save a norm, or else `key`."""
    return next(
        (key.removesuffix(end) + local for end, local in _LOCAL_KEYS.items() if key.endswith(end)), key
    )


def _places(parameter: Parameter) -> list[tuple[str, tuple[int, ...]]]:
    """Return the keys and indices that it may have. Megatron can also give each layer keys of its own."""
    places = []
    for key in dict.fromkeys((parameter.key, local_key(parameter.key))):
        places.append((key, parameter.index))
        if parameter.index:
            places.append((key.replace(_LAYERS, f"{_LAYERS}{parameter.index[0]}."), parameter.index[1:]))
    return places


def _read_metadata(folder: Path) -> dict[str, Key]:
    """Return the tensors that are weights."""
    path = folder / METADATA
    with path.open("rb") as file:
        refuse_lfs_pointer(file.peek(), str(path))
        try:
            return _keys(pickles.read(file).state, folder)
        except pickles.FAULTS:
            raise UserError(f"{path} is damaged, or is not the metadata of a torch checkpoint.") from None


def _keys(metadata: dict[str, Any], folder: Path) -> dict[str, Key]:
    stored = {
        (at.state["fqn"], at.state.get("offset")): info.state for at, info in metadata["storage_data"].items()
    }
    paths = {name: folder / Path(name).name for name in {info["relative_path"] for info in stored.values()}}
    keys = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if _NOT_WEIGHTS.match(name) or not entry.name.endswith(".TensorStorageMetadata"):
            continue
        chunks = []
        for chunk in entry.state["chunks"]:
            offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
            box = tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            info = stored[name, offsets]
            if all(box):
                chunks.append(Chunk(name, box, paths[info["relative_path"]], info["offset"], info["length"]))
        dtype = entry.state["properties"].state[0].name.removeprefix("torch.")
        keys[name.removeprefix("module.")] = Key(dtype, entry.state["size"], chunks)
    return keys


def _check_key(folder: Path, name: str, key: Key, parameter: Parameter, axes: int) -> None:
    wanted = (*parameter.stack[len(parameter.stack) - axes :], *parameter.shape)
    is_vocabulary = any(spec.role in (Role.EMBEDDING, Role.HEAD) for spec in parameter.parts.values())
    padding = range(MAX_PADDING if is_vocabulary else 1)
    if not key.shape or key.shape[1:] != wanted[1:] or key.shape[0] - wanted[0] not in padding:
        raise UserError(
            f"{folder}: {name} has the shape {list(key.shape)}, but {CONFIG} gives {list(wanted)}."
        )
    _check_chunks(folder, name, key)


def _check_chunks(folder: Path, name: str, key: Key) -> None:
    if key.dtype not in FLOATS:
        raise UserError(f"{folder}: {name} is {key.dtype}, not {' or '.join(FLOATS)}.")
    whole = tuple(map(range, key.shape))
    if any(
        len(chunk.box) != len(whole) or tuple(map(overlap, chunk.box, whole)) != chunk.box
        for chunk in key.chunks
    ):
        raise UserError(f"{folder}: a chunk of {name} lies outside its shape {list(key.shape)}.")


def _tile(boxes: list[Box], shape: tuple[int, ...]) -> bool:
    """Say whether boxes that lie within `shape` cover it exactly once."""
    disjoint = not any(all(map(overlap, a, b)) for a, b in combinations(boxes, 2))
    return disjoint and sum(prod(map(len, box)) for box in boxes) == prod(shape)


def _check_files(chunks: list[Chunk]) -> None:
    ends: dict[Path, int] = defaultdict(int)
    for chunk in chunks:
        ends[chunk.path] = max(ends[chunk.path], chunk.offset + chunk.length)
    for path, end in ends.items():
        if not path.is_file():
            raise UserError(f"{path} is missing, and holds some of the weights.")
        if (size := path.stat().st_size) < end:
            with path.open("rb") as file:
                refuse_lfs_pointer(file.peek(), str(path))
            raise UserError(f"{path} is truncated: it has {size:,} bytes, and needs at least {end:,}.")
