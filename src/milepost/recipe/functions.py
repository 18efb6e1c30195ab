"""The user's own functions: finding them, loading them, and hashing and copying their code."""

import importlib.util
import re
import shutil
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from milepost.console import warn
from milepost.errors import UserError, changed_since_named
from milepost.recipe import copies
from milepost.recipe.imports import Code, find_code, import_root, is_installed
from milepost.store import MANIFEST, Manifest, hash_json, write_atomically
from milepost.store.contents import hash_contents
from milepost.store.damage import describe, find_damage, set_aside

COPIED_BYTES = 64 << 20
"""A larger file that a function reads is linked from the copy, and checked when the function is loaded."""
_FORMAT_1_PACKAGES = {
    "ff0a4dff3060d8d2bb7e2c693bdfdf41cbac986f4e41778db915048baa815379",
    "406a90f631f8d28c11d54dab674de7b155fa97a931b0ef45aae9e55a23a14a26",
}
"""In a checkout, format 1 hashed a function of Milepost's own together with two `__init__.py` files. These are
their hashes of then, so that editing those files renames no run."""


def load_function(spec: str) -> Callable[..., Any]:
    """Import the function named by `module:function` or `file.py:function`."""
    name = spec.rpartition(":")[2]
    file = function_file(spec)
    root, module_name = import_root(file)
    try:
        module = copies.import_module(root, module_name)
    except UserError:
        raise
    except Exception as error:
        unseen = isinstance(error, ModuleNotFoundError) and copies.read_copy(root)
        advice = ". If that is yours, use a plain `import`, of a module beside this file or on PYTHONPATH."
        raise UserError(
            f"Importing {file} failed: {type(error).__name__}: {error}{advice if unseen else ''}"
        ) from None
    found = Path(module.__file__ or "").resolve()
    if found != file and not (copies.read_copy(root) and copies.read_copy(import_root(found)[0])):
        raise UserError(f"{file} has the name of another module, {module_name}. Rename the file.")
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{file} has no function named {name}.")
    return function


def function_file(spec: str) -> Path:
    """Return the file that defines a function, under the working directory or among the installed packages."""
    module = spec.rpartition(":")[0]
    if (file := module_path(module)).is_file():
        return file.resolve()
    try:
        found = None if module.endswith(".py") else importlib.util.find_spec(module)
    except (ImportError, ValueError):
        found = None
    if found is None or not found.has_location or found.origin is None:
        raise UserError(f"Cannot find the function {spec}: there is no file {file} and no such module.")
    return Path(found.origin).resolve()


def module_path(module: str) -> Path:
    return Path(module if module.endswith(".py") else module.replace(".", "/") + ".py")


def hash_function(spec: str) -> str:
    """Return a hash of the function's name, its file, and the user's other files that this one imports or names."""
    hashes = {hash_contents(path) for path in function_files(spec).values()}
    root, module = import_root(function_file(spec))
    if module.startswith("milepost.") and root.name != "site-packages":
        hashes |= _FORMAT_1_PACKAGES
    return _combined(spec, hashes)


def function_files(spec: str) -> dict[Path, Path]:
    """Return a function's file and the user's other files that it needs, by their paths as they are imported."""
    return _code_of(function_file(spec)).files


def copy_function(spec: str, folder: Path, expected: str) -> str:
    """Copy a function whose hash must be `expected`, and return the copy's name. An installed one keeps its own."""
    damage = find_damage(folder / MANIFEST)
    if found := find_copy([folder], expected):
        return found
    if is_installed(file := function_file(spec)):
        return spec
    if file.is_relative_to(folder.resolve()):
        copies.require_whole(folder)
        raise UserError(f"{folder} is not the function that the run began with.")
    if (folder / MANIFEST).exists():
        warn(f"{describe(damage) if damage else f'{folder} has changed'}, and is copied again from {file}.")
    set_aside(folder)
    code = _code_of(file)
    for name, source in code.files.items():
        if source.stat().st_size < COPIED_BYTES:
            write_atomically(folder / name, source.read_bytes())
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(source.resolve())
    outputs = {str(name): hash_contents(folder / name) for name in code.files}
    if _combined(spec, set(outputs.values())) != expected:
        shutil.rmtree(folder)
        raise UserError(changed_since_named(f"{file}, or a file that it needs,"))
    function = f"{file.relative_to(import_root(file)[0])}:{spec.rpartition(':')[2]}"
    details = {"function": function, "modules": {name: str(path) for name, path in code.modules.items()}}
    Manifest(step=copies.STEP, inputs={"function": expected}, outputs=outputs, details=details).write(
        folder / MANIFEST
    )
    return f"{folder.resolve()}/{function}"


def find_copy(folders: Iterable[Path], digest: str) -> str | None:
    """Return the name of the first whole copy that is of the function with this hash."""
    for folder in (each for each in folders if not find_damage(each / MANIFEST)):
        if (manifest := copies.read_copy(folder)) and manifest.inputs["function"] == digest:
            return f"{folder.resolve()}/{manifest.details['function']}"
    return None


def _combined(spec: str, hashes: set[str]) -> str:
    return hash_json([spec.rpartition(":")[2], sorted(hashes)])


def _code_of(file: Path) -> Code:
    if (manifest := copies.read_copy(root := import_root(file)[0])) is None:
        return find_code(file)
    modules = {name: Path(path) for name, path in manifest.details["modules"].items()}
    return Code({Path(name): root / name for name in manifest.outputs}, modules)


def require_defined(spec: str) -> None:
    """Refuse a function's name that its file does not have, without running the file."""
    source, name = (file := function_file(spec)).read_bytes(), spec.rpartition(":")[2]
    if name.encode() not in re.findall(rb"\w+", source) and not re.search(
        rb"import \*|__getattr__|globals\(", source
    ):
        close = get_close_matches(name, re.findall(r"def (\w+)", source.decode(errors="replace")), n=1)
        raise UserError(
            f"{file} has no function {name}." + "".join(f" Did you mean {each}?" for each in close)
        )
