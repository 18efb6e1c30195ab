"""One hash for the contents of a user's file or folder, cheap enough to take before every command."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from milepost.errors import UserError
from milepost.store.files import write_atomically
from milepost.store.hashes import hash_file, hash_json
from milepost.store.manifest import MANIFEST

DAMAGED = "damaged-"
"""Before the name of what was put aside."""
REMEMBER_FROM_BYTES = 64 << 20
_NOT_READ = (".md", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".log")


def hash_contents(path: Path) -> str:
    """Hash a file or folder. Hidden files do not count, nor a model's notes, pickles and subfolders."""
    return _remembered(path) if path.is_file() else hash_json(hash_files(path))


def hash_files(folder: Path) -> dict[str, str]:
    """Return the hash of each file that counts, by its path from `folder`."""
    files = _counted(folder)
    with ThreadPoolExecutor() as pool:
        names = (str(file.relative_to(folder)) for file in files)
        return dict(zip(names, pool.map(_remembered, files), strict=True))


class Unchanged:
    """Notices a write to files that are being read, also one that is taken back. Make it before they are hashed."""

    def __init__(self, *paths: Path) -> None:
        files = (file for path in paths for file in ([path] if path.is_file() else _counted(path)))
        self.stamps = {file: _stamp(file) for file in files}

    def check(self) -> None:
        for file, stamp in self.stamps.items():
            if _stamp(file) != stamp:
                raise UserError(
                    f"{file.resolve()} was written to while it was being read, so nothing made from it since is "
                    "kept. Run the same command again."
                )


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except FileNotFoundError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _counted(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"There is no {folder}.")
    is_model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
    return sorted(
        file
        for file in folder.glob("*" if is_model else "**/*")
        if file.is_file()
        and file.name != MANIFEST
        and not (is_model and file.name.startswith(DAMAGED))
        and not (is_model and file.suffix in _NOT_READ)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    )


def _remembered(path: Path) -> str:
    """Hash a file. A large one is read again only after it was written to, which moves its ctime."""
    stat = path.stat()
    if stat.st_size < REMEMBER_FROM_BYTES:
        return hash_file(path)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milepost" / "hashes"
    note = cache / hash_json([str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    if note.exists():
        return note.read_text()
    digest = hash_file(path)
    with suppress(OSError):  # Compute nodes often mount the home folder read-only.
        write_atomically(note, digest)
    return digest
