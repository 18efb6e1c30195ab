"""`milepost quantize`: a Hugging Face folder to block FP8, in the layout of Qwen's own releases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from math import fsum, sqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from milepost.console import say
from milepost.errors import UserError
from milepost.models import Architecture, Role
from milepost.store import Manifest
from milepost.weights import fp8
from milepost.weights.blocks import BLOCK, block_rows, scale_shape
from milepost.weights.buffers import borrow
from milepost.weights.description import json_bytes, with_config
from milepost.weights.output import claimed, hashes_of
from milepost.weights.reading import Slice, raw, read_slices
from milepost.weights.shards import FP8, FP32, SCALE, Entry, Shard, header_of, index_of, size_of
from milepost.weights.source import Source
from milepost.weights.streaming import Job, Note, Stream, write_files

ERRORS = "quantization_errors.json"
ERRORS_FORMAT = 1


def quantize(hf_dir: Path, folder: Path) -> None:
    source = Source.open(hf_dir)
    if not source.architecture.quantizable:
        raise UserError(f"{hf_dir} holds a {source.architecture.family}, which no engine reads in block FP8.")
    quantized = {name for name, spec in source.architecture.tensors().items() if spec.quantized}
    layout = {shard.path.name: list(_entries(source, shard, quantized)) for shard in source.shards}
    jobs = [
        Job(
            name,
            size_of(entries),
            source.files_for(shard),
            partial(_write, source, shard, entries, quantized),
        )
        for shard, (name, entries) in zip(source.shards, layout.items(), strict=True)
    ]
    config = quantization_config(source.architecture, source.untrained)
    small = index_of(layout) | with_config(source.description, quantization=config)

    with claimed(folder, "quantize", [*layout, ERRORS, *small], [hf_dir]) as output:
        notes = write_files(output, "quantize", jobs, [ERRORS, *small], source.settings())
        errors = {name: error for note in notes.values() for name, error in note["errors"].items()}
        worst = max(errors, key=errors.__getitem__)
        manifest = Manifest(
            step="quantize",
            settings={"fmt": "e4m3", "block": [BLOCK, BLOCK]},
            inputs={name: note["read"][name] for name, note in notes.items()} | hashes_of(source.description),
            outputs={name: note["sha256"] for name, note in notes.items()},
            details={"errors": ERRORS, "largest_error": {worst: errors[worst]}, "dropped": source.dropped()},
        )
        output.finish(
            manifest, {ERRORS: json_bytes({"format": ERRORS_FORMAT, "relative_error": errors})} | small
        )
    say(f"quantize: the largest error of {len(errors):,} tensors is {errors[worst]:.2%}, in {worst}")


def quantization_config(
    architecture: Architecture, untrained: Mapping[str, Entry] | None = None
) -> dict[str, Any]:
    # Qwen lists the head, the routers and the two norms of each layer. Loaders look only for linear layers.
    # SGLang cannot split a Mamba projection into blocks: its last section has a row for each head.
    kept = [
        name.removesuffix(".weight")
        for name, spec in architecture.tensors().items()
        if (spec.role in (Role.ROUTER, Role.MIXER) and not spec.quantized)
        or (spec.role is Role.NORM and name.endswith("layernorm.weight"))
    ]
    kept += [
        name.removesuffix(".weight")
        for name, entry in (untrained or {}).items()
        if len(entry.shape) == 2 and name.endswith(".weight") and entry.dtype != FP8
    ]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": ["lm_head", *kept],
    }


def _entries(source: Source, shard: Shard, quantized: set[str]) -> Iterator[Entry]:
    for weight in shard.tensors:
        if weight.name in source.untrained:
            yield weight
        elif weight.name in quantized:
            yield Entry(weight.name, FP8, weight.shape)
            yield Entry(weight.name + SCALE, FP32, scale_shape(weight.shape))
        elif weight.name in source.weights:
            yield Entry(weight.name, source.dtype_of(weight), weight.shape)


def _write(source: Source, shard: Shard, entries: list[Entry], quantized: set[str], stream: Stream) -> Note:
    hashes: dict[str, str] = {}
    squares: dict[str, list[tuple[float, float]]] = defaultdict(list)
    stream.add_bytes(header_of(entries))
    for piece in read_slices(source, shard, hashes, untrained=True):
        weight, blocks = piece.weight, block_rows(piece.rows)
        if weight.name in source.untrained:
            stream.add_bytes(raw(piece.data))
            continue
        if weight.name not in quantized:
            stream.add(partial(_keep, piece, source))
            continue
        if piece.rows.start == 0:
            scale = torch.empty(scale_shape(weight.shape), dtype=torch.float32)
        stream.add(partial(_quantize, piece, scale[blocks.start : blocks.stop], squares[weight.name]))
        if piece.rows.stop == weight.shape[0]:
            stream.add_bytes(raw(scale))
    stream.drain()
    return {"read": hashes, "errors": {name: _relative_error(sums) for name, sums in squares.items()}}


def _keep(piece: Slice, source: Source) -> list[memoryview]:
    return [raw(piece.values(source.dtype))]


def _quantize(piece: Slice, scale: Tensor, squares: list[tuple[float, float]]) -> list[memoryview]:
    """Returns the slice's FP8 bytes, fills in its scales, and adds its squared error to `squares`."""
    if piece.scale is not None:  # These blocks are FP8 already, and a second rounding could only add error.
        piece.values(FP32)
        scale.copy_(piece.scale)
        return [raw(piece.data)]
    q = borrow(piece.data.numel(), torch.float8_e4m3fn).view(piece.data.shape)
    fp8.quantize_into(q, scale, piece.data, squares)
    if not scale.isfinite().all():
        piece.values(FP32)  # Says where.
    return [raw(q)]


def _relative_error(squares: list[tuple[float, float]]) -> float:
    """Return ‖dequantised − weight‖ / ‖weight‖, whatever the order in which the slices ended."""
    error, total = fsum(error for error, _ in squares), fsum(total for _, total in squares)
    return float(f"{sqrt(error / total):.4g}") if total else 0.0
