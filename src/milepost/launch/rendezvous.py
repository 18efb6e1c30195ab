"""A private folder on the shared disk, through which the launchers of one attempt find each other."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from milepost.launch.site import Site
from milepost.store import write_atomically


class JobSpec(BaseModel):
    command: list[str]
    """The arguments of `milepost` that the first node runs."""
    nodes: int
    gpus: int | None
    """On each node. None for all that it has."""
    site: Site
    directory: Path
    watch: Path | None
    """The folder in which the command shows that it is alive."""
    token: str


@dataclass(frozen=True)
class Rendezvous:
    path: Path

    def post(self, name: str, text: str = "") -> None:
        write_atomically(self.path / name, text)

    def read(self, name: str) -> str | None:
        """Return a posted text, if any. Listing the folder makes NFS forget that the file was just missing."""
        return (self.path / name).read_text() if name in self.names() else None

    def names(self) -> set[str]:
        return {path.name for path in self.path.iterdir()}

    def spec(self) -> JobSpec:
        return JobSpec.model_validate_json((self.path / "spec").read_bytes())
