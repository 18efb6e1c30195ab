"""A script's paths to models and data, which are often those of another machine."""

from functools import cache
from pathlib import Path
from typing import Any

from milepost.importing.ledger import Ledger
from milepost.models import CONFIG, read_config
from milepost.recipe.document import Document
from milepost.recipe.loading import SHIPPED
from milepost.recipe.problems import SHORT_NAMES


def put_model(ledger: Ledger, path: str, name: str, section: str = "model") -> dict[str, Any]:
    """Set a model's source, and return as much of its config as is known here."""
    folder, known = Path(path).expanduser(), _shipped_models().get(Path(path).name)
    if (folder / CONFIG).is_file():
        ledger.put(f"{section}.source", str(folder.absolute()), name)
        return read_config(folder)
    if known is None or (path != known["source"] and not path.startswith(("/", "~", "."))):
        ledger.put(f"{section}.source", _kept(ledger, path), name)
        return {}
    ledger.put(f"{section}.source", _replaced(ledger, path, known["source"]), name)
    ledger.put(f"{section}.sizes", known["sizes"])
    return dict(known["sizes"])


def data_source(ledger: Ledger, path: str, split: str) -> str:
    """Return a recipe's source for a file.

    A file that is here stays. One that is absent and named as a public set is taken for that set.
    """
    file = Path(path).expanduser()
    if file.exists():
        return str(file.absolute())
    if public := SHORT_NAMES.get(file.parent.name if file.stem == split else file.stem):
        return _replaced(ledger, path, public)
    return _kept(ledger, path)


def is_public(source: str) -> bool:
    return source in SHORT_NAMES.values()


def _replaced(ledger: Ledger, path: str, source: str) -> str:
    if path != source:
        ledger.notes.append(f"{path} is not on this machine. By its name it is taken for the hub's {source}.")
    return source


def _kept(ledger: Ledger, path: str) -> str:
    if path.startswith(("/", "~", ".")):
        ledger.notes.append(f"{path} is not on this machine. It must be there when the recipe runs.")
    return path


@cache
def _shipped_models() -> dict[str, dict[str, Any]]:
    models = [Document.read(path).settings.get("model", {}) for path in sorted(SHIPPED.glob("*.yaml"))]
    return {Path(m["source"]).name: m for m in models if "/" in m.get("source", "") and m.get("sizes")}
