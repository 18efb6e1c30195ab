"""Holding files against the manifest that lists them, and putting aside those that fail."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from milepost.store.contents import DAMAGED, hash_contents
from milepost.store.hashes import hash_file
from milepost.store.manifest import Manifest

_ALWAYS_READ_BYTES = 1 << 20


def find_damage(manifest: Path, *, thorough: bool = False, read: bool = True) -> dict[Path, str]:
    """Return what is wrong with each file that is not as the manifest says.

    Unless `thorough`, a large file that has not been written to since the manifest is not read. Without `read`,
    only missing files are found.
    """
    try:
        Manifest.model_validate_json(manifest.read_bytes())
    except FileNotFoundError:
        return {manifest: "is missing"}
    except ValueError:
        return {manifest: "cannot be read"}
    # A later format is no damage, and `read` refuses it.
    outputs, written = Manifest.read(manifest).outputs, manifest.stat().st_mtime_ns

    def fault(name: str) -> str | None:
        if not (path := manifest.parent / name).is_file():
            return "is missing"
        if not read or (not thorough and _is_untouched(path, outputs[name], written)):
            return None
        return None if (hash_file if thorough else hash_contents)(path) == outputs[name] else "has changed"

    with ThreadPoolExecutor(8) as pool:
        faults = zip(outputs, pool.map(fault, outputs), strict=True)
        return {manifest.parent / name: found for name, found in faults if found}


def describe(damage: dict[Path, str]) -> str:
    (path, fault), more = next(iter(damage.items())), len(damage) - 1
    return f"{path} {fault}" + f" (and {more} more)" * bool(more)


def set_aside(path: Path) -> None:
    """Rename a file or folder, since the damage may be somebody's edit."""
    if path.exists(follow_symlinks=False):
        # A loader must not take it for one of a model's shards.
        first = int(path.suffix == ".safetensors")
        names = (path.with_name(f"{DAMAGED}{path.name}" + f".{n}" * bool(n)) for n in count(first))
        path.rename(next(name for name in names if not name.exists(follow_symlinks=False)))


def _is_untouched(path: Path, digest: str, since: int) -> bool:
    if (stat := path.stat()).st_size < _ALWAYS_READ_BYTES:
        return False
    # An older file may have taken the place of a link's target. The hub's cache names a file by its hash.
    return path.resolve().name == digest if path.is_symlink() else stat.st_ctime_ns <= since
