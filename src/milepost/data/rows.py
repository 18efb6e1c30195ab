"""The rows of a file, one at a time: JSON Lines, JSON, Parquet, Arrow or CSV."""

import csv
import gzip
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

from milepost.errors import UserError

type IsHeader = Callable[[list[str]], bool]
"""Tells the names of a file's columns from a title above them, or from the keys of a wrapper around them."""

TABLES = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", *TABLES)
MAX_CELL = 64 << 20
MAX_TEXT = 500_000_000
"""Characters of one line, or of a JSON file that is one value and so must be read whole."""
TITLE_LINES = 50
"""How far down a table's header is looked for."""
NAME_LENGTH = 30
_PIECE = 1 << 20

csv.field_size_limit(MAX_CELL)


class Row(NamedTuple):
    file: str
    unit: str
    number: int
    """From 1."""
    cells: dict[str, Any]
    decimal_comma: bool = False
    """Whether the file is of a kind in which 0,5 may mean a half."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Written(float):
    """A number in JSON, with the digits that the file gave it."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Single(float):
    """A 32-bit float."""


_DECODER = json.JSONDecoder(parse_float=Written)


def file_kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, is_header: IsHeader) -> Iterator[Row]:
    kind = file_kind(path)
    if kind not in SUFFIXES:
        raise UserError(f"{path}: save it as JSON Lines, JSON, Parquet, Arrow or CSV ({' '.join(SUFFIXES)}).")
    if kind in (".parquet", ".arrow"):
        yield from _columnar(path)
        return
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield from (
                _table(file, str(path), is_header) if kind in TABLES else _json(file, str(path), is_header)
            )
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}.") from None


def _lines(file: TextIO, name: str) -> Iterator[str]:
    while line := file.readline(_PIECE):
        pieces = [line]
        while not pieces[-1].endswith("\n") and (piece := file.readline(_PIECE)):
            pieces.append(piece)
            _require_short((len(pieces) - 1) * _PIECE, name)
        yield "".join(pieces)


def _require_short(characters: int, name: str) -> None:
    if characters > MAX_TEXT:
        raise UserError(
            f"{name} has a line or a JSON value of over {MAX_TEXT:,} characters. Save it with one row a line."
        )


def _json(file: TextIO, name: str, is_header: IsHeader) -> Iterator[Row]:
    """Yield the rows of JSON or JSON Lines. Either suffix is used for both, so the first line decides."""
    lines = ((number, line) for number, line in enumerate(_lines(file, name), 1) if not line.isspace())
    if not (head := list(islice(lines, 2))):
        return
    first = head[0][1].strip()
    if len(head) == 2 and first.startswith("{") and not first.endswith(("{", "[")):
        for number, line in chain(head, lines):
            yield _object(name, "line", number, _decode(line.rstrip(), name, number))
        return
    file.seek(0)
    _require_short(len(text := file.read(MAX_TEXT + 1)), name)
    document = _decode(text, name, 1)
    if isinstance(document, dict):
        document = _rows_within(document, is_header) or document
    if not isinstance(document, list):
        yield _object(name, "line", head[0][0], document)
        return
    for number, cells in enumerate(document, 1):
        yield _object(name, "row", number, cells)


def _rows_within(document: dict[str, Any], is_header: IsHeader) -> list[Any]:
    """Return the rows of an object that holds a table, as pandas writes one, or none if it is one row."""
    values = list(document.values())
    if is_header(list(document)):
        columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in values]
        if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
            return []
        if any(
            isinstance(cell, dict) and ("role" in cell or cell.keys() >= {"from", "value"})
            for column in columns
            for cell in column.values()
        ):
            return []  # This list is a chat.
        return [dict(zip(document, (column[key] for column in columns), strict=True)) for key in columns[0]]
    if all(isinstance(value, dict) and is_header(list(value)) for value in values):
        return values
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    return tables[0] if len(tables) == 1 else []


def _decode(text: str, name: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        reason = error.msg.removesuffix(" at")
        raise UserError(
            f"{name}, line {line}: this is not valid JSON: {reason} at column {error.colno}."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{name}, line {first_line}: this is nested too deep, or has a number of over 4,300 digits."
        ) from None


def _object(name: str, unit: str, number: int, cells: Any) -> Row:
    if not isinstance(cells, dict | None):
        raise UserError(f"{name}, {unit} {number}: a row should be a JSON object, not {cells!r:.40}.")
    return Row(name, unit, number, cells or {})


def _table(file: TextIO, name: str, is_header: IsHeader) -> Iterator[Row]:
    lines = _lines(file, name)
    head = list(islice(lines, TITLE_LINES))
    if not any(line.strip() for line in head):
        return
    start, separator = _find_header(head, is_header)
    reader = csv.reader(chain(head[start:], lines), delimiter=separator, strict=True, skipinitialspace=True)
    number = start + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if repeated := [cell for cell, count in Counter(header).items() if cell and count > 1]:
            raise UserError(f"{name}, line {number}: two columns are named {repeated[0]}.")
        width = max((index + 1 for index, cell in enumerate(header) if cell), default=0)
        number = start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{name}, line {number}: {len(cells)} cells under {width} columns. "
                    f"Put quotes around text that has {separator!r} in it."
                )
            if cells and [cell.strip() for cell in cells] != header:
                padded = zip(header, chain(cells, [""] * width), strict=False)
                yield Row(name, "line", number, {key: cell for key, cell in padded if key}, separator == ";")
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: this is not valid CSV: {error}. Check its quotes.") from None


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """Return the header's line and separator. If none is known, the first line with columns, for the message."""
    readings = [
        (index, separator, next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
        for index, line in enumerate(lines)
        for separator in sorted(",;\t|", key=line.count, reverse=True)
    ]
    known = (reading for reading in readings if is_header(reading[2]))
    wide = (r for r in readings if sum(map(bool, r[2])) > 1 and max(map(len, r[2])) < NAME_LENGTH)
    return next(chain(known, wide, readings))[:2]


def _columnar(path: Path) -> Iterator[Row]:
    import pyarrow

    name = str(path)
    with path.open("rb") as file:
        try:
            rows = chain.from_iterable(map(_cells, _batches(file)))
            for number, cells in enumerate(rows, 1):
                yield Row(name, "row", number, cells)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{path} is not a whole Parquet or Arrow file: {error}") from None


def _batches(file: Any) -> Iterable[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        return parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(4096)
    if magic == b"ARROW1":
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return ipc.open_stream(file)


def _cells(batch: Any) -> list[dict[str, Any]]:
    import pyarrow

    rows = batch.to_pylist()
    for column in batch.schema:
        if column.type == pyarrow.float32():
            for row, text in zip(rows, batch[column.name].cast(pyarrow.string()).to_pylist(), strict=True):
                row[column.name] = text and Single(text)  # Widened directly, 0.1 would be 0.10000000149.
    return rows
