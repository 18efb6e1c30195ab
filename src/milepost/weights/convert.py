"""`milepost convert`: a Hugging Face folder to a Megatron torch_dist checkpoint, with no model built.

A checkpoint holds each tensor as chunks that may be cut anywhere and lie in any file. So nothing is joined
here: each slice of a source shard becomes a chunk, and the metadata says where in Megatron's tensor it goes.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Buffer, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

from milepost.models import Parameter
from milepost.store import Manifest
from milepost.weights import chunks
from milepost.weights.blocks import slices
from milepost.weights.copying import UNTRAINED, Copy, copying_job
from milepost.weights.description import json_bytes, with_config
from milepost.weights.output import claimed, hashes_of
from milepost.weights.reading import Slice, raw, read_slices, torch_dtype
from milepost.weights.shards import FP32, DType, Shard
from milepost.weights.source import Source
from milepost.weights.streaming import Job, Note, Stream, write_files
from milepost.weights.torch_dist import BACKEND, DESCRIPTION, METADATA, RELEASE, TRACKER

# Without this version, Megatron's loader reorders the rows of every query, key and value.
_COMMON_STATE = {"checkpoint_version": 3.0, "iteration": 0}
_OBJECTS = "__0_0.distcp"


def convert(hf_dir: Path, folder: Path) -> None:
    source = Source.open(hf_dir)
    jobs, small = plan(source)
    with claimed(folder, "convert", [*(job.name for job in jobs), *small], [hf_dir]) as output:
        notes = write_files(output, "convert", jobs, small, source.settings())
        read = {name: digest for note in notes.values() for name, digest in note.get("read", {}).items()}
        manifest = Manifest(
            step="convert",
            inputs=read | hashes_of(source.description),
            outputs={name: note["sha256"] for name, note in notes.items()},
            details={"parameters": source.architecture.parameters, "dropped": source.dropped()},
        )
        output.finish(manifest, small)


def plan(source: Source) -> tuple[list[Job], dict[str, bytes]]:
    """Return a job for each source shard, and all the small files. Both follow from the headers alone."""
    layout = _Layout(source)
    jobs = []
    for number, shard in enumerate(source.shards, 1):
        file = f"__{number}_0.distcp"
        write = partial(_write, source, shard, layout.parameters)
        jobs.append(Job(f"{RELEASE}/{file}", layout.place(shard, file), source.files_for(shard), write))
    if source.untrained:
        jobs.append(copying_job(f"{DESCRIPTION}/{UNTRAINED}", map(Copy, source.untrained.values())))
    objects = layout.place_objects()
    description = with_config(source.description)
    return jobs, {
        **{f"{DESCRIPTION}/{name}": content for name, content in description.items()},
        f"{RELEASE}/{_OBJECTS}": objects,
        f"{RELEASE}/common.pt": _saved(_COMMON_STATE),  # Where older versions of Megatron look for it.
        f"{RELEASE}/{METADATA}": layout.metadata(),
        f"{RELEASE}/{BACKEND}": json_bytes({"sharded_backend": "torch_dist", "sharded_backend_version": 1}),
        TRACKER: RELEASE.encode(),
    }


def _write(source: Source, shard: Shard, parameters: dict[str, list[Parameter]], stream: Stream) -> Note:
    hashes: dict[str, str] = {}
    for piece in read_slices(source, shard, hashes):
        stream.add(partial(_encode, piece, parameters[piece.weight.name], source.dtype_of(piece.weight)))
    return {"read": hashes}


def _encode(piece: Slice, parameters: list[Parameter], dtype: DType) -> list[Buffer]:
    values, parts = parameters[0].from_hf(piece.values(dtype)).contiguous(), []
    for _, run, _, shape in _chunks(parameters, piece.weight.name, piece.rows):
        parts += chunks.encode(raw(values.narrow(0, run.start - piece.rows.start, len(run))), dtype, shape)
    return parts


def _chunks(
    parameters: list[Parameter], name: str, rows: range
) -> Iterator[tuple[str, range, tuple[int, ...], tuple[int, ...]]]:
    """Yield the key and rows of each chunk that these rows make, and its offsets and shape in the stacked tensor."""
    for parameter in parameters:
        columns = parameter.shape[1:]
        for run, at in parameter.locate(name, rows):
            offsets = (*parameter.index, at, *[0] * len(columns))
            yield parameter.key, run, offsets, (*[1] * len(parameter.index), len(run), *columns)


class _Layout:
    """Builds torch's metadata directly. Its planner checks every pair of a key's chunks, for minutes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.parameters: dict[str, list[Parameter]] = {}
        for parameter in source.architecture.megatron_parameters():
            for name in parameter.parts:
                self.parameters.setdefault(name, []).append(parameter)
        self._chunks: dict[str, list[dcp.ChunkStorageMetadata]] = defaultdict(list)
        self._dtypes: dict[str, DType] = {}
        self._objects: list[str] = []
        self._storage: dict[dcp.MetadataIndex, _StorageInfo] = {}

    def place(self, shard: Shard, file: str) -> int:
        """Lay the shard's chunks out in `file`, as `_write` will, and return its size."""
        end = 0
        for weight in self._source.weights_in(shard):
            dtype = self._source.dtype_of(weight)
            for rows in slices(weight.shape):
                for key, _, offsets, shape in _chunks(self.parameters[weight.name], weight.name, rows):
                    # Where the parts of a key differ in type, it has the one that holds them all.
                    self._dtypes[key] = dtype if self._dtypes.get(key, dtype) == dtype else FP32
                    size = chunks.encoded_size(dtype, shape)
                    index = dcp.MetadataIndex(key, offsets, len(self._chunks[key]))
                    self._storage[index] = _StorageInfo(file, end, size)
                    self._chunks[key].append(dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape)))
                    end += size
        return end

    def place_objects(self) -> bytes:
        """Lay out the file of what is not a tensor. All the extra states are empty, and share their bytes."""
        empty, common = _saved([None]), _saved([_COMMON_STATE])
        places = {"common_state/shard_0_1": _StorageInfo(_OBJECTS, len(empty), len(common))}
        for key, stack in self._source.architecture.megatron_extra_states():
            sizes = stack or (1,)
            for index in product(*map(range, sizes)):
                name = f"{key}/shard_{'.'.join(map(str, index))}_{'.'.join(map(str, sizes))}"
                places[name] = _StorageInfo(_OBJECTS, 0, len(empty))
        self._objects = list(places)
        self._storage |= {dcp.MetadataIndex(name): place for name, place in places.items()}
        return empty + common

    def metadata(self) -> bytes:
        entries: dict[str, dcp.STORAGE_TYPES] = {name: dcp.BytesStorageMetadata() for name in self._objects}
        for key, parameter in {each.key: each for each in chain(*self.parameters.values())}.items():
            properties = dcp.TensorProperties(torch_dtype(self._dtypes[key]))
            size = torch.Size((*parameter.stack, *parameter.shape))
            entries[key] = dcp.TensorStorageMetadata(properties, size, self._chunks[key])
        metadata = dcp.Metadata(entries, {}, self._storage, dcp.StorageMeta(), CURRENT_DCP_VERSION)
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, protocol=4)
        pickler.fast = True  # Otherwise the bytes depend on which equal values happen to be one object.
        pickler.dump(metadata)
        return buffer.getvalue()


def _saved(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
