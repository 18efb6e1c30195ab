"""`milepost download`: a folder of links to a model's files, in the hub's cache or in a local folder."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download

from milepost.console import say
from milepost.errors import UserError, changed_since_named
from milepost.models import CONFIG, is_known, read_config
from milepost.models.config import refuse_adapter
from milepost.store import Manifest
from milepost.store.contents import Unchanged, hash_contents
from milepost.store.hub import explained, resolve_revision
from milepost.weights.description import PATTERNS, code_files, read_description, with_rope_scaling
from milepost.weights.output import check_space, claimed, read_claim
from milepost.weights.shards import INDEX, SINGLE, no_weights, read_index, read_shards
from milepost.weights.source import Source, is_mxfp4


def download(
    source: str | Path,
    folder: Path,
    revision: str = "main",
    expect: str | None = None,
    rope: dict[str, Any] | None = None,
) -> None:
    """Link a model's files from `folder`.

    A folder keeps the commit that `revision` named when it was first made, wherever the branch moves. `expect` is
    the hash that a run's local model must have, of which all but the weights is copied. `rope` replaces the
    config's rope scaling. A model in MXFP4 is not linked, but copied with its experts in bf16.
    """
    source, claim = str(source), read_claim(folder)
    from_hub_before = claim.get("source") == source and claim["commit"]  # DIR may be named like the model.
    if not from_hub_before and (Path(source).exists() or source.startswith(("/", "."))):
        files, commit = Path(source).resolve(), None
        source = str(files)
        if revision != "main":
            raise UserError(f"{source} is a folder, so it has no revision {revision}.")
    else:
        pinned = from_hub_before and claim["requested"] == revision
        commit = claim["commit"] if pinned else resolve_revision(source, revision)
        with explained(source):
            files = _fetch(source, commit)
    if expect and not files.is_dir():
        raise UserError(changed_since_named(files, "has gone"))
    reading = Unchanged(files) if files.is_dir() and not commit else Unchanged()
    if expect and hash_contents(files) != expect:
        raise UserError(changed_since_named(files))
    names = _checked_files(files)
    settings, facts = (
        {"source": source, "revision": commit},
        {"source": source, "requested": revision, "commit": commit},
    )
    if is_mxfp4(config := read_config(files)) and is_known(config):
        from milepost.weights.unpacking import unpack  # It imports torch.

        description = with_rope_scaling(read_description(files), rope)
        unpack(
            files, folder, description, Manifest(step="download", settings=settings), reading.check, **facts
        )
        say(
            f"download: {folder} is {source}"
            + (f" at {commit}" if commit else "")
            + ", with its experts in bf16"
        )
        return
    copies = with_rope_scaling(read_description(files), rope) if expect or rope is not None else {}
    linked = [name for name in names if name not in copies]

    with claimed(folder, "download", names, [files], **facts) as output:
        stale = [name for name in linked if not _links(folder / name, files / name)]
        if stale := stale + [name for name in copies if (folder / name).is_symlink()]:
            output.remove(stale)
        for name in set(stale) - copies.keys():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(files / name)
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(_published_hash if commit else hash_contents, (files / name for name in linked))
        outputs = dict(zip(linked, hashes, strict=True))
        reading.check()
        output.finish(Manifest(step="download", settings=settings, outputs=outputs), copies)
    say(f"download: {folder} is {source}" + (f" at {commit}" if commit else ""))


def _fetch(repo_id: str, commit: str) -> Path:
    """Return the cache's folder for this commit. Only what it lacks is asked of the hub, and never a pickle."""

    def fetch(patterns: list[str]) -> Path:
        offline = constants.is_offline_mode()
        return Path(
            snapshot_download(repo_id, revision=commit, allow_patterns=patterns, local_files_only=offline)
        )

    snapshot = fetch([CONFIG, INDEX, *PATTERNS])
    try:
        sizes = {file.path: file.size for file in get_cached_repo_tree(repo_id, revision=commit)}
    except errors.CachedRepoTreeNotFoundError:  # Offline, with a cache that an older library filled.
        return snapshot
    refuse_adapter(repo_id, sizes)
    if CONFIG not in sizes:
        raise UserError(f"{repo_id} has no {CONFIG}, so it is not a model that transformers loads.")
    if INDEX not in sizes and SINGLE not in sizes:
        raise UserError(no_weights(repo_id, list(sizes)))
    asked: set[str] = set()
    # Offline, a cache without the code still serves. Each file that arrives may import further ones.
    while not constants.is_offline_mode() and (code := (sizes.keys() & code_files(snapshot)) - asked):
        fetch(sorted(code))
        asked |= code
    shards = read_index(snapshot / INDEX) if INDEX in sizes else [SINGLE]
    if lacking := [name for name in shards if name in sizes and not (snapshot / name).exists()]:
        check_space(Path(constants.HF_HUB_CACHE), sum(sizes[name] for name in lacking))
        fetch(lacking)
    return snapshot


def _checked_files(files: Path) -> list[str]:
    """Return the names of the model's files. Of a family that Milepost does not know, the shards must be whole."""
    shards = Source.open(files).shards if is_known(read_config(files)) else read_shards(files)
    index = [INDEX] if (files / INDEX).exists() else []
    return [*(shard.path.name for shard in shards), *index, *read_description(files)]


def _links(path: Path, target: Path) -> bool:
    return path.is_symlink() and path.readlink() == target


def _published_hash(path: Path) -> str:
    """Return a file's SHA-256, which for a large one is its name in the cache. The next step checks it."""
    name = path.readlink().name if path.is_symlink() else ""
    return name if re.fullmatch("[0-9a-f]{64}", name) else hash_contents(path)
