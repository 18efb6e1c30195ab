"""`milepost publish`: a run's model or adapter, its card and its bundle, as one commit on the hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token

from milepost.errors import MilepostError, UserError
from milepost.models.config import read_object
from milepost.report.runs import RunResults
from milepost.sharing.bundle import write_bundle
from milepost.sharing.card import BUNDLE_FILE, model_card
from milepost.store import MANIFEST, Manifest
from milepost.store.contents import hash_contents
from milepost.store.damage import describe, find_damage
from milepost.store.hub import explained

CARD = "README.md"
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LOADED = re.compile(r"[^/]*\.(safetensors|bin|json|jinja|model)|merges\.txt|bundle\.zip")
"""Files that a loader reads, or that describe a model. One left from another model would be mixed with this one."""


@dataclass(frozen=True)
class Publication:
    repo: str
    message: str
    files: dict[str, Path | bytes]

    @classmethod
    def of(
        cls, path: Path, repo: str, *, merged: bool = False, bundled: bool = True, license: str | None = None
    ) -> Self:
        """Check the run and gather what is sent, with no word to the hub."""
        if not _REPO.fullmatch(repo):
            raise UserError(f"{repo} is not a hub id of the form owner/name.")
        run = RunResults.read(path)
        if run.unscored:
            raise UserError(f"{path} has no score for {', '.join(run.unscored)} yet. Finish the run first.")
        adapter = bool(run.recipe.lora) and not merged
        folder = _checked(run, adapter)
        if adapter and not _REPO.fullmatch(
            read_object(folder / "adapter_config.json")["base_model_name_or_path"]
        ):
            raise UserError("The adapter's base is not on the hub, so nobody could load it. Add --merged.")
        names = sorted(Manifest.read(folder / MANIFEST).outputs)
        files: dict[str, Path | bytes] = {name: folder / name for name in names}
        files[CARD] = model_card(run, repo, adapter=adapter, bundled=bundled, license=license).encode()
        if bundled:
            with TemporaryDirectory() as scratch:
                write_bundle(path, archive := Path(scratch) / BUNDLE_FILE)
                files[BUNDLE_FILE] = archive.read_bytes()
        return cls(repo, f"Publish step {run.step} of {run.name}", files)

    def listing(self) -> list[str]:
        sizes = {name: len(f) if isinstance(f, bytes) else f.stat().st_size for name, f in self.files.items()}
        return [
            f"{size / 1e6:10,.2f} MB  {name}"
            for name, size in (sizes | {"in all": sum(sizes.values())}).items()
        ]

    def present(self, public: bool) -> list[str]:
        """Return the files that the repository has now. Refuse a public one, unless that was asked for."""
        if not get_token():
            raise UserError(
                "Publishing needs a token that may write. Log in with `hf auth login`, or set HF_TOKEN."
            )
        with _hub(self.repo) as api:
            try:
                info = api.model_info(self.repo)
            except errors.RepositoryNotFoundError:
                return []
        if not info.private and not public:
            raise UserError(f"{self.repo} is public already. Add --public, or name another repository.")
        return [each.rfilename for each in info.siblings or ()]

    def stale(self, present: list[str]) -> list[str]:
        return [name for name in present if name not in self.files and _LOADED.fullmatch(name)]

    def send(self, public: bool, remove: list[str]) -> str:
        """Commit all files at once, and return the address. The repository turns public only once it is whole."""
        with _hub(self.repo) as api:
            url = api.create_repo(self.repo, private=True, exist_ok=True)
            self.present(public)
            changes = [CommitOperationAdd(name, content) for name, content in self.files.items()]
            api.create_commit(
                self.repo, [*changes, *map(CommitOperationDelete, remove)], commit_message=self.message
            )
            if missing := self.files.keys() - set(self.present(public)):
                raise MilepostError(
                    f"After the upload, {self.repo} lacks {', '.join(sorted(missing))}. Try again."
                )
            if public:
                api.update_repo_settings(self.repo, private=False)
        return re.sub(r"//[^/]*@", "//", str(url))


def _checked(run: RunResults, adapter: bool) -> Path:
    """Return the folder to send, if it is as it was exported and holds the weights that were scored."""
    model = run.folder.export(run.step)
    folder = run.folder.exported_adapter(run.step) if adapter else model
    if not (folder / MANIFEST).exists():
        raise UserError(f"{run.folder.path} has no exported model of step {run.step}. Finish the run first.")
    if damage := find_damage(folder / MANIFEST, thorough=True):
        raise UserError(f"{describe(damage)}. The command that began the run makes it again if it can.")
    scored = {result.after.manifest.inputs.get("model") for result in run.results.values()} - {None}
    if scored and scored != {hash_contents(model)}:
        raise UserError(f"{model} is not the model that was scored. Evaluate it again before you publish it.")
    return folder


@contextmanager
def _hub(repo: str) -> Iterator[HfApi]:
    """Yield the hub's client. Its own warnings and errors quote signed addresses, so none is shown."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with explained(repo):
            yield HfApi()
    except (RuntimeError, ValueError) as error:
        if str(error).startswith("Invalid metadata"):
            raise UserError(
                "The hub refuses the card's metadata. Check --license; --dry-run shows the card."
            ) from None
        raise MilepostError(
            f"The upload to {repo} failed ({type(error.__cause__ or error).__name__}). "
            "Run the same command again: the hub keeps the large files that have arrived."
        ) from None
    finally:
        logger.setLevel(level)
