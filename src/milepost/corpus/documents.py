"""The documents of a file or a folder. Each comes in blocks of text, so that a chromosome is never held whole."""

import gzip
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from milepost.console import warn
from milepost.data.rows import SUFFIXES, file_kind, read_rows
from milepost.errors import UserError

TEXT = (".txt", ".text", ".md")
FASTA = (".fa", ".fasta", ".fna", ".fas", ".ffn")
BLOCK = 1 << 16
"""Characters. A block runs on to the end of its line, but by no more than as many again."""
_NOTES = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?", re.IGNORECASE)
_NO_RESIDUE = re.compile(r"[^A-Za-z*.-]")


def read_blocks(source: Path, column: str) -> Iterator[str | None]:
    """Yield blocks of text, with None after each document: a text file, a FASTA record or a row."""
    files = _files_in(source) if source.is_dir() else [source]
    if unknown := [file for file in files if file_kind(file) not in (*TEXT, *FASTA, *SUFFIXES)]:
        raise UserError(
            f"{unknown[0]}: a corpus is text ({' '.join(TEXT)}), FASTA ({' '.join(FASTA)}) or rows "
            f"({' '.join(SUFFIXES)}), each perhaps with .gz. An indexed set is named by its prefix."
        )
    for file in files:
        is_empty = True
        for block in _rows(file, column) if file_kind(file) in SUFFIXES else _lines(file):
            is_empty = is_empty and not block
            yield block
        if is_empty and len(files) > 1:
            warn(f"{file} has no text, so it adds nothing to the corpus.")


def _lines(file: Path) -> Iterator[str | None]:
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as text:
            yield from _fasta(text, file) if file_kind(file) in FASTA else _text(text, file)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file} is damaged: {error}.") from None


def _files_in(folder: Path) -> list[Path]:
    paths = sorted(folder.rglob("*"))
    paths = [p for p in paths if not any(part.startswith(".") for part in p.relative_to(folder).parts)]
    # Neither this search nor the corpus's hash follows a link to a folder.
    if link := next((path for path in paths if path.is_symlink() and not path.is_file()), None):
        raise UserError(f"{link} is a link to a folder, or to nothing. Link each file, or write a blend.")
    files = [path for path in paths if path.is_file()]
    if all(file_kind(file) in TEXT for file in files):
        return files
    return [file for file in files if not _NOTES.fullmatch(file.name)]


def _text(text: TextIO, file: Path) -> Iterator[str | None]:
    while block := text.read(BLOCK):
        yield _without_nul(block + text.readline(BLOCK), file)
    yield None


def _fasta(text: TextIO, file: Path) -> Iterator[str | None]:
    """Yield the bases, without headers, comments and white space. Letter case stays, as it marks repeats."""
    bases: list[str] = []
    records = size = 0
    in_header, at_start = False, True
    for part in iter(partial(text.readline, BLOCK), ""):
        if at_start:
            in_header = part.lstrip().startswith((">", ";"))
            if part.lstrip().startswith(">"):
                yield from ("".join(bases), None)
                bases, size, records = [], 0, records + 1
        at_start = part.endswith("\n")
        if _without_nul(part, file).isspace() or in_header:
            continue
        if not records:
            raise UserError(f"{file} should begin with a header, as `>name`, and begins with {part[:30]!r}.")
        if ">" in part:
            raise UserError(f"{file}: a line of record {records} has a `>`. Start each header on a new line.")
        bases.append(line := "".join(part.split()))
        if not line.encode().isalpha() and (stray := _NO_RESIDUE.search(line)):
            raise UserError(f"{file}: record {records} has {stray[0]!r}, which is no base. Remove it.")
        if (size := size + len(part)) >= BLOCK:
            yield "".join(bases)
            bases, size = [], 0
    yield from ("".join(bases), None)


def _without_nul(text: str, file: Path) -> str:
    """Refuse text with a NUL, which is how UTF-16 without a byte-order mark looks as UTF-8."""
    if "\0" in text:
        raise UserError(f"{file} has a NUL byte, so it is not UTF-8 text. Save it as UTF-8, without any.")
    return text


def _rows(file: Path, column: str) -> Iterator[str | None]:
    def is_it(name: str) -> bool:
        return name.strip().lower() == column.lower()

    for row in read_rows(file, lambda names: any(map(is_it, names))):
        if not any(row.cells.values()):
            continue
        if (name := column if column in row.cells else next(filter(is_it, row.cells), None)) is None:
            raise UserError(f"{row.place} has no {column}, but {', '.join(row.cells)}. Set corpus.column.")
        if not isinstance(text := row.cells[name] or "", str):
            raise UserError(f"{row.place}: {name} should be text, and is a {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(
                f"{row.place}: {name} holds half of a surrogate pair, which is no text."
            ) from None
        yield from (text, None)
