"""The rows of a source: generated, in a file, in a folder, or on the hub."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from milepost.data.arithmetic import arithmetic
from milepost.data.layouts import is_header
from milepost.data.products import products
from milepost.data.rows import SUFFIXES, IsHeader, Row, file_kind, read_rows
from milepost.data.splits import CARD, choose_files, is_data
from milepost.errors import UserError, changed_since_named
from milepost.recipe import Data
from milepost.recipe.problems import GENERATED, MIX, SHORT_NAMES
from milepost.store import hash_json
from milepost.store.contents import Unchanged, hash_contents


def resolve_source(name: str) -> str:
    """Return a source that was typed on a command line as a loaded recipe would have it."""
    if name == MIX:
        return name
    if (path := Path(name).expanduser()).exists() and name not in GENERATED:
        return str(path.resolve())
    if name.lower() in (*GENERATED, *SHORT_NAMES):
        return SHORT_NAMES.get(name.lower(), name.lower())
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and file_kind(path) not in SUFFIXES:
        return name
    raise UserError(
        f"There is no file {name}. Give a file, a folder, a hub data set as owner/name, "
        f"or one of: {', '.join((*GENERATED, *SHORT_NAMES))}."
    )


def open_source(data: Data, target: Path, expect: str | None) -> tuple[Data, str, Unchanged]:
    """Return what `identify` does, and a watch on the source's files. A local one must have the hash `expect`."""
    if target.exists() and Path(data.source).is_file() and target.samefile(data.source):
        raise UserError(f"{target} is the source. Write the prepared problems to another file.")
    if expect and not Path(data.source).exists():
        raise UserError(changed_since_named(data.source, "has gone"))
    reading = Unchanged(Path(data.source)) if Path(data.source).is_absolute() else Unchanged()
    if expect and hash_contents(Path(data.source)) != expect:
        raise UserError(changed_since_named(data.source))
    return *identify(data), reading


def identify(data: Data) -> tuple[Data, str]:
    """Return the source with its hub revision pinned, and a hash of what it holds."""
    if data.source in GENERATED:
        return data, hash_json(data.source)
    if (path := Path(data.source)).is_absolute():
        if not path.is_dir():
            return data, hash_contents(path)
        read = [name for name in _names(path) if is_data(Path(name)) or name == CARD]
        return data, hash_json({name: hash_contents(path / name) for name in read})
    from milepost.store.hub import resolve_revision

    commit = resolve_revision(data.source, data.revision, "dataset")
    return data.model_copy(update={"revision": commit}), hash_json([data.source, commit])


def read_source(data: Data, usual_split: str, header: IsHeader | None = None) -> Iterator[Row]:
    if data.source in GENERATED:
        yield from {"arithmetic": arithmetic, "products": products}[data.source](data.split or usual_split)
        return
    for path in _files(data, usual_split):
        yield from read_rows(path, header or partial(is_header, data=data))


def _files(data: Data, usual_split: str) -> list[Path]:
    path = Path(data.source)
    if not path.is_absolute():
        from milepost.data.hub import fetch

        return fetch(data, usual_split)
    if path.is_dir():
        names = _names(path)
        card = path / CARD if CARD in names else None
        return [path / name for name in choose_files(names, card, data, usual_split)]
    if data.config or data.split:
        raise UserError(f"{path} is one file, which has no configs or splits. Remove config and split.")
    return [path]


def _names(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
