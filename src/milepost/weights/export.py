"""`milepost export`: a Megatron torch_dist checkpoint to a Hugging Face folder, with no model built."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from torch import Tensor

from milepost.console import warn
from milepost.errors import UserError
from milepost.models import CONFIG, Architecture, Parameter
from milepost.store import MANIFEST, Manifest, hash_file
from milepost.weights.adapter import AdapterRecord
from milepost.weights.blocks import slices
from milepost.weights.buffers import borrow
from milepost.weights.chunks import ChunkReader
from milepost.weights.copying import Copy, find_untrained, plain_copies
from milepost.weights.description import code_files, read_description, with_config, with_rope_scaling
from milepost.weights.merging import export_merged
from milepost.weights.output import claimed, hashes_of
from milepost.weights.reading import check_finite, raw, torch_dtype
from milepost.weights.shards import FLOATS, Entry, Stored, fuse_experts, header_of, index_of, size_of, split
from milepost.weights.streaming import Job, Note, Stream, write_files
from milepost.weights.torch_dist import (
    DESCRIPTION,
    METADATA,
    RELEASE,
    Chunk,
    Saved,
    find_checkpoint,
    overlap,
    read_parameters,
)

Piece = tuple[tuple[slice, ...], Tensor]
"""Values, and where they go in a slice of a Hugging Face tensor."""
_DTYPES = FLOATS | {"bf16": FLOATS["bfloat16"], "fp16": FLOATS["float16"], "fp32": FLOATS["float32"]}


def export(
    checkpoint: Path,
    folder: Path,
    hf_dir: Path | None = None,
    dtype: str | None = None,
    rope: dict[str, Any] | None = None,
) -> None:
    """Write a checkpoint's model. Without `dtype`, nothing is cast.

    `hf_dir` has the config and tokenizer, if the checkpoint does not. For a LoRA checkpoint it is the base.
    """
    if dtype is not None and dtype not in _DTYPES:
        raise UserError(f"--dtype is {dtype!r}, but should be one of {', '.join(_DTYPES)}.")
    cast = _DTYPES[dtype] if dtype else None
    files = find_checkpoint(checkpoint)
    if record := AdapterRecord.read(checkpoint):
        own = with_rope_scaling(_with_code(checkpoint / DESCRIPTION, hf_dir), rope)
        export_merged(checkpoint, record, folder, own, hf_dir, cast)
        return
    if not (hf_dir := hf_dir or _own_description(checkpoint)):
        raise UserError(
            f"{checkpoint} has no {DESCRIPTION}/{CONFIG}. Give the model's Hugging Face folder with --hf."
        )
    description = with_rope_scaling(_with_code(hf_dir), rope)
    architecture = Architecture.read(hf_dir)
    saved: dict[str, list[Saved]] = {}
    for each in read_parameters(files, architecture):
        for name in each.parameter.parts:
            saved.setdefault(name, []).append(each)

    entries = [
        Entry(name, cast or saved[name][0].dtype, spec.shape) for name, spec in architecture.tensors().items()
    ]
    stored_as = _main_dtype(entries)
    copies = plain_copies(_untrained(checkpoint, hf_dir, architecture), FLOATS[stored_as], hf_dir)
    parts = fuse_experts(entries) if architecture.stacks_experts else {entry: [entry] for entry in entries}
    layout = split([*parts, *(copy.entry for copy in copies.values())])
    jobs = []
    for name, held in layout.items():
        sources = (each for entry in held for part in parts.get(entry, ()) for each in saved[part.name])
        reads = {files / METADATA, *(chunk.path for each in sources for chunk in each.chunks)}
        reads |= {path for entry in held if entry.name in copies for path in copies[entry.name].reads}
        jobs.append(Job(name, size_of(held), reads, partial(_write, held, parts, copies, saved, files)))
    small = index_of(layout) | with_config(description, dtype=stored_as)
    records = {METADATA: files / METADATA, MANIFEST: checkpoint / MANIFEST}

    with claimed(folder, "export", [*layout, *small], [checkpoint, hf_dir]) as output:
        notes = write_files(output, "export", jobs, small, settings=[repr(architecture), cast])
        manifest = Manifest(
            step="export",
            settings={"dtype": stored_as},
            inputs={name: hash_file(path) for name, path in records.items() if path.exists()}
            | hashes_of(description),
            outputs={name: note["sha256"] for name, note in notes.items()},
            details={"parameters": architecture.parameters},
        )
        output.finish(manifest, small)


def _with_code(hf_dir: Path, base: Path | None = None) -> dict[str, bytes]:
    """Return a folder's description, with any of the model's code that only an adapter's base has."""
    code = {name: base / name for name in code_files(base)} if base else {}
    description = {name: file.read_bytes() for name, file in code.items() if file.is_file()}
    description |= read_description(hf_dir)
    if lacking := [name for name in code_files(hf_dir) if name not in description]:
        warn(
            f"{hf_dir} lacks {', '.join(lacking)}, so the export will not load with trust_remote_code. "
            "Give the original model's folder with --hf."
        )
    return description


def _own_description(checkpoint: Path) -> Path | None:
    beside = [checkpoint.resolve().parent] if checkpoint.resolve().name == RELEASE else []
    return next((each / DESCRIPTION for each in (checkpoint, *beside) if (each / DESCRIPTION).is_dir()), None)


def _untrained(checkpoint: Path, hf_dir: Path, model: Architecture) -> dict[str, Stored]:
    """Return the tensors outside the text model: the checkpoint's own copy, or else those in `hf_dir`."""
    own = _own_description(checkpoint)
    found = (find_untrained(own, model) if own else {}) or find_untrained(hf_dir, model)
    if model.has_untrained and not (found or own or any(hf_dir.glob("*.safetensors"))):
        warn(
            f"{hf_dir} has no weights, so the export lacks any vision tower or multi-token head of the model's."
        )
    return found


def _main_dtype(entries: list[Entry]) -> str:
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.dtype.name] += entry.nbytes
    return sizes.most_common(1)[0][0]


def _write(
    entries: list[Entry],
    parts: dict[Entry, list[Entry]],
    copies: dict[str, Copy],
    saved: dict[str, list[Saved]],
    files: Path,
    stream: Stream,
) -> Note:
    readers: dict[Chunk, ChunkReader] = {}
    stream.add_bytes(header_of(entries))
    for entry in (part for held in entries for part in parts.get(held, [held])):
        if entry.name in copies:
            copies[entry.name].write(stream)
            continue
        for rows in slices(entry.shape):
            pieces = [piece for each in saved[entry.name] for piece in _read(entry.name, rows, each, readers)]
            stream.add(partial(_assemble, entry, saved[entry.name][0].parameter, rows, pieces, files))
    for reader in readers.values():
        reader.verify()
    return {}


def _read(name: str, rows: range, saved: Saved, readers: dict[Chunk, ChunkReader]) -> Iterator[Piece]:
    """Yield what each chunk holds of these rows of the tensor `name`."""
    axis = len(saved.index)
    for run, at in saved.parameter.locate(name, rows):
        for chunk in saved.chunks:
            if not (shared := overlap(chunk.box[axis], range(at, at + len(run)))):
                continue
            if chunk not in readers:
                readers[chunk] = ChunkReader(chunk)
            columns = chunk.box[axis + 1 :]
            values = readers[chunk].read((*(range(n, n + 1) for n in saved.index), shared, *columns))
            first = run.start - rows.start + shared.start - at
            place = (slice(first, first + len(shared)), *(slice(each.start, each.stop) for each in columns))
            yield place, values[(0,) * axis]


def _assemble(
    entry: Entry, parameter: Parameter, rows: range, pieces: list[Piece], files: Path
) -> list[memoryview]:
    dtype = torch_dtype(entry.dtype)
    if len(pieces) == 1 and pieces[0][1].dtype == dtype:
        values = pieces[0][1].contiguous()
    else:
        values = borrow(len(rows) * prod(entry.shape[1:]), dtype).view(len(rows), *parameter.shape[1:])
        for place, piece in pieces:
            values[place] = piece
    values = parameter.to_hf(values).contiguous()
    check_finite(values, f"{entry.name}, as {entry.dtype.name},", rows, files)
    return [raw(values)]
