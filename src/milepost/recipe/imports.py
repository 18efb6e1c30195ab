"""Finding the user's files that a function needs, without running it."""

import ast
import os
import pathlib
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from milepost.console import warn
from milepost.errors import UserError

_INSTALLED = (Path(__file__).parents[1].resolve(), Path(sysconfig.get_path("stdlib")).resolve())
_PACKAGE = 5
"""What `modulefinder` calls a folder."""
# An expression made only of these can do nothing but spell a path.
_FUNCTIONS = {name: getattr(os.path, name) for name in ("join", "dirname", "abspath", "realpath", "normpath")}
_NAMES = _FUNCTIONS | {"os": os, "osp": os.path, "pathlib": pathlib, "Path": Path, "str": str}
_ATTRIBUTES = {*_FUNCTIONS, "path", "Path", "parent", "parents", "resolve", "absolute", "expanduser"}
_ATTRIBUTES |= {"joinpath", "with_name", "with_suffix", "as_posix"}
_NODES = (ast.Call, ast.Constant, ast.Subscript, ast.BinOp, ast.Div, ast.Add, ast.Load, ast.JoinedStr)


@dataclass(frozen=True)
class Code:
    files: dict[Path, Path]
    """By their paths in a folder from which all of them can be imported."""
    modules: dict[str, Path]
    """That path of each module, or of its folder if it has no `__init__.py`."""


def is_installed(path: Path) -> bool:
    """Say whether a file belongs to Python, Milepost or a package. One installed as editable is the user's own."""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(
        map(path.resolve().is_relative_to, _INSTALLED)
    )


def import_root(file: Path) -> tuple[Path, str]:
    """Return the folder from which `file` is imported, and its module name there."""
    root = file.parent
    while (root / "__init__.py").exists():
        root = root.parent
    return root, ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def find_code(file: Path) -> Code:
    """Follow the imports of `file`, and the paths that they build from `__file__`."""
    root, name = import_root(file)
    code = Code({file.relative_to(root): file}, {})
    if root.name == "site-packages" or name.startswith("milepost."):
        return code
    finder = _Finder(root)
    try:
        finder.import_hook(name)
        finder.follow_scripts()
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
    for name, module in finder.modules.items():
        place, found = Path(*name.split(".")), vars(module)["__file__"]
        if found:
            place = (place if vars(module)["__path__"] else place.parent) / Path(found).name
            code.files[place] = Path(found)
        for named in finder.named.get(found, ()):
            beside = Path(os.path.normpath(place.parent / os.path.relpath(named, Path(found).parent)))
            if beside.parts[0] != ".." and beside.suffix != ".log":
                code.files[beside] = named
            elif beside.suffix != ".log":
                _warn_of(found, f"names {os.path.normpath(named)}, above the folder that it is imported from")
        if name.partition(".")[0] not in finder.shadowed:
            code.modules[name] = place
    return Code(dict(sorted(code.files.items())), code.modules)


class _Finder(ModuleFinder):
    """Finds a module's imports, also through `sys.path.insert`, PYTHONPATH and folders without `__init__.py`."""

    def __init__(self, root: Path) -> None:
        super().__init__(path=[str(root)])
        self.inserted: list[str] = []
        self.named: dict[str, set[Path]] = {}
        self.shadowed: set[str] = set()
        """The user's modules for which Python would import an installed one of the same name."""

    def follow_scripts(self) -> None:
        """Add what a Python file imports from beside it, if it is only named by its path, as a subprocess's is."""
        imported = self.files()
        for named in self.named.values():
            for script in [each for each in named if each.suffix == ".py" and each not in imported]:
                finder = _Finder(script.parent)
                with suppress(ImportError, SyntaxError):  # It may be read as text.
                    finder.import_hook(script.stem)
                named |= {file for file in finder.files() if file.is_relative_to(script.parent)}
                named.update(*finder.named.values())

    def files(self) -> set[Path]:
        return {Path(file) for module in self.modules.values() if (file := vars(module)["__file__"])}

    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        spec = self._find_top(name) if path is None else PathFinder.find_spec(name, path)
        if spec is None:
            raise ImportError(name)
        if spec.submodule_search_locations:
            return None, next(iter(spec.submodule_search_locations)), ("", "", _PACKAGE)
        return super().find_module(name, [str(Path(spec.origin or "").parent)], parent)  # type: ignore[arg-type]

    def load_package(self, fqname: str, pathname: str) -> Any:
        if PathFinder.find_spec("__init__", [pathname]):
            return super().load_package(fqname, pathname)
        vars(module := self.add_module(fqname))["__path__"] = [pathname]
        return module

    def load_module(self, fqname: str, fp: Any, pathname: str, file_info: Any) -> Any:
        if pathname.endswith(".py"):
            self._read_paths(Path(pathname))
        return super().load_module(fqname, fp, pathname, file_info)

    def _find_top(self, name: str) -> ModuleSpec | None:
        if name in sys.builtin_module_names:
            return None
        if (inserted := PathFinder.find_spec(name, self.inserted)) and inserted.origin:
            return None if is_installed(Path(inserted.origin)) else inserted
        beside, elsewhere = PathFinder.find_spec(name, self.path), _find_elsewhere(name)
        places = [elsewhere.origin or "", *(elsewhere.submodule_search_locations or ())] if elsewhere else []
        if name in sys.stdlib_module_names or any(is_installed(Path(place)) for place in places if place):
            self.shadowed.add(name)
            return beside if beside and beside.origin else None
        found = [spec for spec in (inserted, beside, elsewhere) if spec]
        return min(found, key=lambda spec: spec.origin is None, default=None)

    def _read_paths(self, file: Path) -> None:
        if b"__file__" not in (source := file.read_bytes()) and b"sys.path" not in source:
            return
        names, relative = _NAMES | {"__file__": str(file)}, {"__file__"}
        nodes = list(ast.walk(ast.parse(source, file)))
        for node in nodes:
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                ) if path := _evaluate(value, names):
                    names[name] = path
                    relative |= {name} if _mentions(value, relative) else set()
        for node in nodes:
            match node:
                case ast.Call(func=func, args=[*_, last]) if ast.unparse(func).startswith("sys.path."):
                    if path := _evaluate(last, names):
                        self.inserted.append(str(Path(path).resolve()))
                case ast.Call() | ast.BinOp() | ast.JoinedStr() if _mentions(node, relative):
                    if os.path.isfile(path := _evaluate(node, names) or "") and os.path.isabs(path):  # noqa: PTH113, PTH117
                        self.named.setdefault(str(file), set()).add(Path(path))
                    first = None if path else _first_part(node)
                    if first and _mentions(first, relative) and _evaluate(first, names):
                        _warn_of(str(file), f"computes a file's name on line {node.lineno}")


def _first_part(node: ast.AST) -> ast.expr | None:
    """Return the folder of an expression that joins the parts of a path."""
    match node:
        case (
            ast.BinOp(left=first)
            | ast.Call(func=ast.Attribute(attr="joinpath" | "with_name", value=first))
            | ast.Call(func=ast.Attribute(attr="join") | ast.Name(id="join"), args=[first, *_])
            | ast.JoinedStr(values=[ast.FormattedValue(value=first), *_])
        ):
            return first
    return None


@cache
def _warn_of(file: str, fault: str) -> None:
    warn(
        f"{file} {fault}. A run uses a copy of this code, which will not find that file. "
        'Keep it beside the code, and name it in full, as Path(__file__).parent / "words.txt".'
    )


def _find_elsewhere(name: str) -> ModuleSpec | None:
    """Find a module as a new process would, whatever this one has imported."""
    finders = (finder for finder in sys.meta_path if not getattr(finder, "serves_copies", False))
    return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return any(isinstance(each, ast.Name) and each.id in names for each in ast.walk(node))


def _evaluate(node: ast.expr, names: dict[str, Any]) -> str | Path | None:
    for each in ast.walk(node):
        known = isinstance(each, ast.Name) and each.id in names
        known |= isinstance(each, ast.Attribute) and each.attr in _ATTRIBUTES
        known |= isinstance(each, ast.FormattedValue) and each.format_spec is None
        if not (known or isinstance(each, _NODES)):
            return None
    try:
        value = eval(compile(ast.Expression(node), "<path>", "eval"), {"__builtins__": {}}, names)
    except Exception:
        return None
    return value if isinstance(value, str | Path) else None
