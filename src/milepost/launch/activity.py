"""What a job's folder shows of its progress."""

from contextlib import suppress
from pathlib import Path

from milepost.store import MANIFEST

_SIGNS = (
    "progress.json",
    "responses.jsonl",
    "eval/*/live*/responses.jsonl",
    "checkpoints/*/*",
    "snapshots/*/*",
)


def signs_of_life(folder: Path) -> dict[Path, int]:
    """Return times that change as the job gets on. They are compared with themselves, not with a clock."""
    times = {}
    for path in (path for pattern in _SIGNS for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):
            times[path] = path.stat().st_mtime_ns
    return times


def work_kept(folder: Path) -> str:
    """Return a text that changes whenever a restart would have less left to do."""
    saved = sorted(path.parent.name for path in folder.glob(f"checkpoints/step*/{MANIFEST}"))
    return " ".join([*saved, *(str(path.stat().st_size) for path in folder.glob("responses.jsonl"))])
