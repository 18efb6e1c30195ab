"""The small file that says a step is finished, and what went in and came out."""

from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from milepost.errors import UserError
from milepost.store.files import write_json

MANIFEST = "manifest.json"
FORMAT = 1


def manifest_path(path: Path) -> Path:
    """Return the manifest of a step that makes one file."""
    return path.with_suffix(f".{MANIFEST}")


class Manifest(BaseModel):
    """A step's record, written after it has checked its work. It holds no time, so equal work gives equal bytes."""

    format: int = FORMAT
    step: str
    milepost: str = Field(default_factory=lambda: version("milepost"))
    settings: dict[str, Any] = {}
    inputs: dict[str, str] = {}
    """The SHA-256 of each input, by name."""
    outputs: dict[str, str] = {}
    """The SHA-256 of each file written, by its path from the manifest's folder."""
    details: dict[str, Any] = {}

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            manifest = cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            raise UserError(f"{path} is missing, so the step that writes it has not finished.") from None
        except ValidationError:
            raise UserError(f"{path} is not a Milepost manifest. Move it away and run again.") from None
        if manifest.format > FORMAT:
            raise UserError(
                f"{path} has format {manifest.format}, and this Milepost reads up to {FORMAT}. "
                f"Use Milepost {manifest.milepost} or later."
            )
        return manifest
