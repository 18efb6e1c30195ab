"""The files behind `corpus.source`: one set, or a weighted blend of sets for each split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationError

from milepost.errors import UserError
from milepost.recipe.document import MAX_BYTES, parse_value
from milepost.recipe.section import Positive, Section
from milepost.store import hash_json
from milepost.store.contents import hash_contents

SPLITS = ("train", "validation", "test")
_INDEXED = (".bin", ".idx")


def _split_name(value: Any) -> Any:
    name = str(value).strip().lower()
    return {"val": "validation", "valid": "validation", "training": "train"}.get(name, name)


class _Entry(Section):
    dataset_prefix: str
    dataset_weight: Positive
    dataset_split: Annotated[Literal["train", "validation", "test"], BeforeValidator(_split_name)]


@dataclass(frozen=True)
class Part:
    path: Path
    """A file, a folder, or the prefix of an indexed pair."""
    weight: float = 1.0
    split: str | None = None
    """None for a lone set, which `corpus.split` divides."""

    @property
    def indexed(self) -> bool:
        return Path(f"{self.path}.idx").is_file()

    @property
    def files(self) -> list[Path]:
        return [Path(f"{self.path}{suffix}") for suffix in _INDEXED] if self.indexed else [self.path]

    def hash(self) -> str:
        return hash_json([hash_contents(file) for file in self.files])


def find_set(path: Path) -> Path | None:
    """Return the set at a path, if any. An indexed pair may be named by its prefix or by either file."""
    prefix = path.with_suffix("") if path.suffix in _INDEXED else path
    found = [suffix for suffix in _INDEXED if Path(f"{prefix}{suffix}").is_file()]
    if len(found) == 1:
        raise UserError(f"{prefix}{found[0]} is half of an indexed set, which is a .bin and an .idx file.")
    return prefix if found else path if path.exists() else None


def read_parts(source: Path) -> list[Part]:
    if not _is_blend(source):
        return [Part(source)]
    if (size := source.stat().st_size) > MAX_BYTES:
        raise UserError(f"{source} has {size:,} bytes, and a blend file may have {MAX_BYTES:,}.")
    # JSON may be indented with tabs, and YAML may not.
    entries = parse_value(source.read_bytes().replace(b"\t", b" "), str(source))
    if not isinstance(entries, list):
        raise UserError(f"{source} should be a list, each entry with {', '.join(_Entry.model_fields)}.")
    parts = [
        _part(entry, f"{source}, entry {number}", source.parent) for number, entry in enumerate(entries, 1)
    ]
    trained = {part.path for part in parts if part.split == "train"}
    if not trained:
        raise UserError(f"{source} has no entry whose dataset_split is train.")
    around = {folder: path for path in trained for folder in path.parents}
    for part in (part for part in parts if part.split != "train"):
        # Either may be a folder that holds the other.
        if both := part.path if trained & {part.path, *part.path.parents} else around.get(part.path):
            raise UserError(f"{source} names {both} for both train and {part.split}. Hold it out of one.")
    return parts


def hash_corpus(source: Path) -> str:
    return hash_json([[part.hash(), part.weight, part.split] for part in read_parts(source)])


def _is_blend(source: Path) -> bool:
    if source.suffix.lower() == ".json" and source.is_file():
        with source.open("rb") as file:
            return b'"dataset_prefix"' in file.read(4096)
    return source.suffix.lower() in (".yaml", ".yml")


def _part(settings: Any, where: str, home: Path) -> Part:
    try:
        entry = _Entry.model_validate(settings)
    except ValidationError as error:
        findings = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        raise UserError(f"{where}: {'; '.join(findings)}.") from None
    wanted = home / Path(entry.dataset_prefix).expanduser()
    if (path := find_set(wanted)) is None:
        raise UserError(f"{where}: there is no {wanted}. A relative path starts at the blend file's folder.")
    return Part(path.resolve(), entry.dataset_weight, entry.dataset_split)
