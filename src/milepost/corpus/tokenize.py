"""The step that turns a corpus into indexed sets, and surveys those that are indexed already."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path

import numpy as np

from milepost.console import say
from milepost.corpus.documents import read_blocks
from milepost.corpus.indexed import IndexedDatasetBuilder, Survey
from milepost.corpus.tokenizers import Tokenizer, load_tokenizer
from milepost.errors import UserError, changed_since_named
from milepost.recipe.blends import Part, hash_corpus, read_parts
from milepost.recipe.identity import hash_tokenizer_files
from milepost.recipe.pretraining import Corpus
from milepost.store import MANIFEST, Manifest, hash_file, hash_json, locked
from milepost.store.contents import Unchanged

_LONGEST = 1 << 30
"""The index holds a sequence's length in 32 bits."""
_CHARACTERS_AT_ONCE = 1 << 22


def tokenize(corpus: Corpus, folder: Path, expect: dict[str, str] | None = None) -> None:
    """Write a corpus's tokens. `expect` has the hashes that its `source` and its `tokenizer` must have.

    The manifest has each part's survey and, for a lone set, the sequences at which its splits begin.
    """
    source, expect = Path(corpus.source), expect or {}
    parts = read_parts(source)
    reading = Unchanged(*(file for part in parts for file in part.files))
    if (raw := next((part for part in parts if not part.indexed), None)) and corpus.tokenizer is None:
        raise UserError(f"{raw.path} needs a tokenizer: bytes, a sentencepiece model or a tokenizer.json.")
    if source.is_dir() and folder.resolve().is_relative_to(source):
        raise UserError(f"{folder} is inside the corpus {source}. Write to a folder outside it.")
    tokenizer = load_tokenizer(str(corpus.tokenizer)) if raw else None
    manifest = Manifest(
        step="tokenize",
        settings={"column": corpus.column, "split": list(corpus.split)},
        inputs={"source": hash_corpus(source)},
    )
    if expect.get("source", manifest.inputs["source"]) != manifest.inputs["source"]:
        raise UserError(changed_since_named(source))
    if "tokenizer" in expect and hash_tokenizer_files(Path(str(corpus.tokenizer))) != expect["tokenizer"]:
        raise UserError(changed_since_named(corpus.tokenizer))
    if tokenizer:
        manifest.inputs["tokenizer"] = hash_json({name: text.hex() for name, text in tokenizer.files.items()})
    with locked(folder):
        if _is_made(folder, manifest):
            say(f"{folder} is up to date.")
            return
        surveys, edges = [], None
        for number, part in enumerate(parts):
            prefix = prefix_of(part, number, folder)
            if tokenizer and not part.indexed:
                edges = _write(part, prefix, tokenizer, corpus)
                manifest.outputs |= {file.name: hash_file(file) for file in folder.glob(f"{prefix.name}.*")}
            surveys.append(survey := Survey.of(prefix))
            say(f"{part.path}: {survey.tokens:,} tokens in {survey.sequences:,} sequences, at {prefix}")
        if parts[0].indexed:  # By the count of sequences, as Megatron splits.
            edges = _edges(corpus.split, surveys[0].sequences)
        manifest.details = {"parts": list(map(asdict, surveys)), "edges": None if parts[0].split else edges}
        reading.check()
        manifest.write(folder / MANIFEST)


def prefix_of(part: Part, number: int, folder: Path) -> Path:
    return part.path if part.indexed else folder / f"part{number}"


def _is_made(folder: Path, wanted: Manifest) -> bool:
    if not (folder / MANIFEST).exists():
        return False
    found = Manifest.read(folder / MANIFEST)
    if (found.step, found.settings, found.inputs) != (wanted.step, wanted.settings, wanted.inputs):
        raise UserError(f"{folder} holds the result of other inputs or settings. Give another folder.")
    return all((folder / name).is_file() for name in found.outputs)


def _write(part: Part, prefix: Path, tokenizer: Tokenizer, corpus: Corpus) -> list[int]:
    """Write each document as one sequence, but cut it where a split ends: one book must split too."""
    dtype = np.uint16 if tokenizer.size <= 1 << 16 else np.int32
    builder, ends, count = IndexedDatasetBuilder(f"{prefix}.bin", dtype), array("q", [0]), 0
    for tokens in _encode(read_blocks(part.path, corpus.column), tokenizer):
        if tokens is None and count == ends[-1]:
            continue
        count += (
            builder.data_file.write(np.asarray([tokenizer.end] if tokens is None else tokens, dtype))
            // dtype().itemsize
        )
        if tokens is None:
            ends.append(count)
    if not count:
        raise UserError(f"{part.path} has no text.")
    cuts = _edges((1, 0, 0) if part.split else corpus.split, count)
    starts = np.union1d(ends, [*cuts, *range(0, count, _LONGEST)])
    builder.sequence_lengths, builder.document_indices = np.diff(starts), np.searchsorted(starts, ends)
    builder.finalize(f"{prefix}.idx")
    return np.searchsorted(starts, cuts).tolist()


def _encode(blocks: Iterator[str | None], tokenizer: Tokenizer) -> Iterator[Sequence[int] | None]:
    """Encode many blocks at once, which the tokenizers spread over the cores."""
    while True:
        waiting, size = [], 0
        for block in blocks:
            waiting.append(block)
            if (size := size + len(block or "") + 1) >= _CHARACTERS_AT_ONCE:
                break
        if not waiting:
            return
        encoded = iter(tokenizer.encode([block for block in waiting if block is not None]))
        yield from (None if block is None else next(encoded) for block in waiting)


def _edges(shares: Sequence[float], count: int) -> list[int]:
    return [round(share / sum(shares) * count) for share in accumulate(shares, initial=0.0)]
