"""Importing a run's copy of the user's code, and keeping that code to its copy."""

import ast
import importlib
import os
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from milepost.console import warn
from milepost.errors import UserError
from milepost.recipe.imports import is_installed
from milepost.store import MANIFEST, Manifest, hash_file
from milepost.store.damage import describe, find_damage

STEP = "code"
"""Of the manifest at the root of a copy."""
_LISTINGS = ("os.listdir", "os.scandir", "glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob")
_LISTERS = ("os", "glob", "pathlib", "pkgutil")


def read_copy(root: Path) -> Manifest | None:
    """Return the manifest of a copy, and None for any other folder."""
    is_ours = (root / MANIFEST).is_file() and f'"step": "{STEP}"'.encode() in (root / MANIFEST).read_bytes()
    return Manifest.read(root / MANIFEST) if is_ours else None


def require_whole(root: Path) -> None:
    if damage := find_damage(root / MANIFEST):
        raise UserError(
            f"{describe(damage)}. It is the run's own copy, which nothing may write to. The command that began "
            "the run copies it again from your files."
        )


class _Copies:
    """Serves the modules of the copies that this process has opened, before any of the same name."""

    serves_copies = True

    def __init__(self) -> None:
        self.modules: dict[str, tuple[Path, Manifest]] = {}
        self.hashes: dict[str, str] = {}
        self.roots: set[Path] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        root, manifest = self.modules[name]
        if (place := root / manifest.details["modules"][name]).is_file():
            return spec_from_file_location(name, place)
        return ModuleSpec(name, None, is_package=True)

    def open(self, root: Path, manifest: Manifest) -> None:
        names = manifest.details["modules"]
        if root in self.roots and all(self.modules.get(name, (0, None))[1] == manifest for name in names):
            return
        require_whole(root)
        if not self.roots:
            sys.meta_path.insert(0, self)
            sys.addaudithook(self._audit)
        # Two functions of one file share its module, as they would without copies.
        others = [name for name in names if name in sys.modules and not self._agrees(name, manifest)]
        if not all(map(_is_bare_package, others)):
            _unload(list(names))
        self.modules |= dict.fromkeys(names, (root, manifest))
        self.hashes |= {str(root / name): digest for name, digest in manifest.outputs.items()}
        self.roots.add(root)

    def close(self, module: str) -> None:
        """Let a module's name mean the user's own file again."""
        names = {
            name
            for _, made in self.modules.values()
            if module in (known := made.details["modules"])
            for name in known
        }
        _unload([name for name in names if self.modules.pop(name, None)])

    def _agrees(self, name: str, manifest: Manifest) -> bool:
        loaded_from = Path(getattr(sys.modules[name], "__file__", None) or "")
        if name not in self.modules or not loaded_from.exists():  # Its copy may have been moved since.
            return False
        theirs = self.modules[name][1].outputs
        return all(theirs.get(file, digest) == digest for file, digest in manifest.outputs.items())

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            self._check_code(getattr(arguments[0], "co_filename", ""), sys._getframe().f_back)
        elif event == "open" and isinstance(arguments[0], str | Path) and not arguments[2] & os.O_ACCMODE:
            self._check_read(str(arguments[0]), sys._getframe().f_back)
        elif event in _LISTINGS and isinstance(arguments[0], str | Path):
            self._check_listing(Path(arguments[0]), sys._getframe().f_back)

    def _check_listing(self, folder: Path, frame: FrameType | None) -> None:
        """Refuse to list a copy's folder. It has only some of the files, and would give another reward."""
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LISTERS:
            frame = frame.f_back
        if frame is None or frame.f_code.co_filename not in self.hashes:
            return
        if any(folder.resolve().is_relative_to(root.parent) for root in self.roots):
            raise UserError(
                f"{Path(frame.f_code.co_filename).name} lists {folder}, but a run's copy has only the files that "
                'the code names. Name each in full, as Path(__file__).parent / "words.txt".'
            )

    def _check_code(self, file: str, frame: FrameType | None) -> None:
        if file in self.hashes:
            if hash_file(Path(file)) != self.hashes[file]:
                raise UserError(f"{file} has changed. It is the run's own copy, so edit the original.")
            return
        while frame and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_", "runpy")):
            frame = frame.f_back
        ours = frame and frame.f_code.co_filename in self.hashes
        if frame and ours and Path(file).is_file() and not is_installed(Path(file)):
            raise UserError(
                f"{Path(frame.f_code.co_filename).name} runs {file}, which could not be found beforehand and so is "
                "no part of the run. Use a plain `import`, of a module beside that file or on PYTHONPATH."
            )

    def _check_read(self, file: str, frame: FrameType | None) -> None:
        if file in self.hashes or file.endswith((".py", ".pyc")):
            return
        while frame and frame.f_code.co_filename not in self.hashes:
            if frame.f_globals.get("__name__", "").startswith("milepost.environments."):
                return  # An environment asked for a reply, and Milepost reads the model's files for that.
            frame = frame.f_back
        if frame is None or str(path := Path(file).resolve()) in self.hashes or is_installed(path):
            return
        hidden = any(part.startswith(".") for part in path.parts)
        if any(map(path.is_relative_to, (Path.cwd(), Path.home(), *self.roots))) and not hidden:
            _warn_of(Path(frame.f_code.co_filename).name, path)


_COPIES = _Copies()


def import_module(root: Path, name: str) -> ModuleType:
    """Import a module from a copy, or from a folder of the user's."""
    if manifest := read_copy(root):
        _COPIES.open(root, manifest)
    else:
        _COPIES.close(name)
        if str(root) not in sys.path:
            sys.path.append(str(root))
    return importlib.import_module(name)


def _unload(names: list[str]) -> None:
    for name in names:
        if name in sys.modules and not _is_bare_package(name):
            del sys.modules[name]
            package, _, last = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)


def _is_bare_package(name: str) -> bool:
    """Say whether a package has no code. It is then the same in every copy, and others may be using it."""
    if not hasattr(module := sys.modules[name], "__path__"):
        return False
    file = Path(getattr(module, "__file__", None) or "")
    body = ast.parse(file.read_bytes()).body if file.is_file() else []
    return all(isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant) for each in body)


@cache
def _warn_of(reader: str, path: Path) -> None:
    warn(
        f"{reader} reads {path}, which is no part of the run's ID or its bundle. "
        f'To make it one, keep it beside {reader} and name it as Path(__file__).parent / "{path.name}".'
    )
