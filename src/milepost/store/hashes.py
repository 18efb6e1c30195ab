"""SHA-256 of files and of settings. It is the hash that the hub publishes for large files."""

import hashlib
import json
from functools import cache
from pathlib import Path


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def hash_source() -> str:
    """Hash Milepost's own code. A commit would say nothing of uncommitted edits, or of a wheel."""
    package = Path(__file__).parents[1]
    return hash_json({str(path.relative_to(package)): hash_file(path) for path in package.rglob("*.py")})


def sample_seed(*position: int | str) -> int:
    """Return a sample's seed, from its position alone: the run's seed, the step, the prompt and the index."""
    digest = hashlib.sha256(repr(position).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
