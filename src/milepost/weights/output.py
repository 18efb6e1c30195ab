"""The folder that a step writes: it has one writer, and it remembers which of its files are finished."""

import hashlib
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.models.config import read_object
from milepost.store import MANIFEST, Manifest, locked, write_atomically, write_json

JOURNAL = ".milepost"
FORMAT = 1
_CLAIM = "claim.json"


@dataclass(frozen=True)
class Output:
    folder: Path

    def note(self, name: str) -> dict[str, Any]:
        """Return what was noted when the file `name` was finished, or nothing if it has changed since."""
        path, note = self.folder / name, self._journal(name, "json")
        if not (path.exists() and note.exists()) or path.stat().st_mtime_ns > note.stat().st_mtime_ns:
            return {}
        noted = read_object(note)
        return noted if noted["bytes"] == path.stat().st_size else {}

    def partial(self, name: str) -> Path:
        """Return where `name` is written until it is finished."""
        return self._journal(name, "partial")

    def occupied(self, name: str) -> int:
        """Count the bytes that removing `name` would free."""
        return sum(path.stat().st_size for path in (self.partial(name), self.folder / name) if path.exists())

    def commit(self, name: str, note: dict[str, Any]) -> None:
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        self.partial(name).replace(path)
        write_json(self._journal(name, "json"), note | {"bytes": path.stat().st_size})

    def remove(self, names: Iterable[str]) -> None:
        """Remove the manifest and then these files, so that the folder never looks finished without them."""
        for name in (MANIFEST, *names):
            for path in (self._journal(name, "json"), self.partial(name), self.folder / name):
                path.unlink(missing_ok=True)

    def finish(self, manifest: Manifest, small: dict[str, bytes]) -> None:
        """Write the small files, and then the manifest. One that is right already keeps its time."""
        changed = {name: content for name, content in small.items() if not self._holds(name, content)}
        if changed:
            self.remove(changed)
        for name, content in changed.items():
            write_atomically(self.folder / name, content)
        manifest = manifest.model_copy(update={"outputs": manifest.outputs | hashes_of(small)})
        path = self.folder / MANIFEST
        if not path.exists() or Manifest.read(path) != manifest:
            manifest.write(path)

    def _holds(self, name: str, content: bytes) -> bool:
        return (self.folder / name).exists() and (self.folder / name).read_bytes() == content

    def _journal(self, name: str, kind: str) -> Path:
        return self.folder / JOURNAL / f"{name.replace('/', '%')}.{kind}"


@contextmanager
def claimed(
    folder: Path, step: str, names: Collection[str], reads: Iterable[Path], **facts: str | None
) -> Iterator[Output]:
    """Be the writer of `names` in `folder`. Only files that the same step wrote earlier are ever replaced.

    `facts` are kept for `read_claim`, and outlive the manifest.
    """
    reads = list(reads)
    # What `download` wrote is links, and the folder that they lead to is only read as well.
    linked = [
        path.resolve().parent
        for source in reads
        for path in source.glob("*.safetensors")
        if path.is_symlink()
    ]
    for source in (*reads, *linked):
        if folder.resolve().is_relative_to(source.resolve()):
            raise UserError(f"{folder} is in {source}, which {step} only reads. Give a folder outside it.")
    _check_owner(folder, step, names)  # Leave no lock file in a folder that is not ours.
    with locked(folder):
        earlier = _check_owner(folder, step, names)
        output = Output(folder)
        if set(earlier) != set(names):
            output.remove(name for name in earlier if name not in names)
        claim = {"format": FORMAT, "step": step, "files": list(names), **facts}
        if claim != read_claim(folder):
            write_json(folder / JOURNAL / _CLAIM, claim)
        for parent in {folder / JOURNAL, *((folder / name).parent for name in names)}:
            for torn in parent.glob(".*.partial"):  # What a kill left of an atomic write.
                torn.unlink()
        yield output


def read_claim(folder: Path) -> dict[str, Any]:
    path = folder / JOURNAL / _CLAIM
    claim = read_object(path) if path.exists() else {}
    if claim.get("format", FORMAT) != FORMAT:
        raise UserError(
            f"{folder} was begun by another version of Milepost. Delete it, or give a new folder."
        )
    return claim


def _check_owner(folder: Path, step: str, names: Collection[str]) -> list[str]:
    """Refuse a folder that is not this step's, and return the files that it has written here before."""
    claim = read_claim(folder)
    if claim.get("step", step) != step:
        raise UserError(f"{folder} holds the output of `milepost {claim['step']}`. Give another folder.")
    ours = claim.get("files", [])
    in_the_way = [
        *names,
        *(path.name for path in folder.glob("*.safetensors")),
        *([] if claim else [MANIFEST]),
    ]
    for name in set(in_the_way).difference(ours):
        if (folder / name).exists(follow_symlinks=False):
            raise UserError(f"{folder} already holds {name}, which {step} did not write. Give a new folder.")
    return ours


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{folder} needs {amount(needed)} more, but its disk has {amount(free)} free. "
            "Make room and run the same command again."
        )


def amount(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / unit:,.1f} {name}"


def hashes_of(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
