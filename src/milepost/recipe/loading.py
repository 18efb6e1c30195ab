"""From a recipe's name or file, through `extends` and `--set`, to a checked recipe."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ValidationError

from milepost.errors import UserError
from milepost.models.positions import with_rope
from milepost.recipe.document import Document, Keys, parse_value
from milepost.recipe.messages import explain
from milepost.recipe.pretraining import AnyRecipe, kind_of
from milepost.recipe.problems import tools_by_name
from milepost.recipe.references import resolve_references, unpinned_results, with_settings
from milepost.recipe.rewards import CORRECT
from milepost.recipe.schema import Training
from milepost.recipe.sft import without_other_kind
from milepost.recipe.sweeps import cells
from milepost.store import shipped

SHIPPED = shipped.ROOT / "config" / "recipes"
SUFFIXES = (".yaml", ".yml")
# These describe one source, so a recipe that names another does not inherit them.
_OF_THE_SOURCE = {
    "revision",
    "sizes",
    "fp8_source",
    "fp8_revision",
    "config",
    "split",
    "prompt_column",
    "label_column",
    "completion_column",
    "published",
}


def load_recipe(name: str | Path, overrides: Sequence[str] = (), folders: Sequence[Path] = ()) -> AnyRecipe:
    """Load a YAML file, or a recipe by its name in `folders`, `config/recipes` or among those shipped.

    One cell of a sweep is named RECIPE.CELL.
    """
    name, known = str(name), list_recipes(folders)
    sweep = next((sweep for sweep in known if name.startswith(f"{sweep}.")), None)
    if sweep is None or name in known or _is_path(name):
        return _Draft.read(find_recipe(name, folders), overrides, folders).finish()
    if name not in (found := load_cells(sweep, overrides, folders)):
        raise UserError(f"{sweep} has no cell {name}. It has: {', '.join(found)}.")
    return found[name]


def load_cells(
    name: str, overrides: Sequence[str] = (), folders: Sequence[Path] = ()
) -> dict[str, AnyRecipe]:
    """Return the cells of a sweep by their names, or else the one recipe by its own."""
    path = find_recipe(name, folders)
    draft = _Draft.read(path, overrides, folders)
    found = {}
    for cell, changes in cells(draft.finish().sweep).items():
        copy = deepcopy(draft)
        del copy.settings["sweep"]
        for keys, value in changes.items():
            copy.set(keys, value, f"{path}, cell {cell}", path.parent)
        found[f"{path.stem}.{cell}"] = copy.finish()
    return found or {path.stem: draft.finish()}


@dataclass
class _Draft:
    """Settings before they are checked, with where each one was set."""

    path: Path
    folders: Sequence[Path]
    settings: dict[str, Any] = field(default_factory=dict)
    origins: dict[Keys, str] = field(default_factory=dict)
    homes: dict[Keys, Path] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, overrides: Sequence[str], folders: Sequence[Path]) -> Self:
        draft = cls(path, folders)
        for document in _lineage(path, folders):
            draft.settings = _merge(draft.settings, document.settings)
            draft.origins |= {keys: f"{document.path}, line {line}" for keys, line in document.lines.items()}
            draft.homes |= _homes(document.settings, document.path.parent)
        for override in overrides:
            draft.set(*_parse_override(override), f"--set {override}", Path())
        return draft

    def set(self, keys: Keys, value: Any, origin: str, home: Path) -> None:
        if "reward" in keys[:-1]:  # One part is added to a reward that had none, which stays as `correct`.
            place = keys[: keys.index("reward") + 1]
            section = reduce(lambda below, key: below.get(key) or {}, place[:-1], self.settings)
            if isinstance(whole := section.get("reward") or self.settings.get("reward", "math"), str):
                self.set(place, {CORRECT: whole}, origin, self.homes.get(place, home))
        pending = [(keys, value)]
        for path, below in pending:
            self.origins[path] = origin
            pending += [((*path, str(k)), v) for k, v in below.items()] if isinstance(below, dict) else []
        for depth in range(len(keys), 0, -1):
            value = {keys[depth - 1]: value}
            self.origins.setdefault(keys[:depth], origin)
        self.homes |= _homes(value, home)
        self.settings = _merge(self.settings, value)

    def finish(self, waiting: tuple[Path, ...] = ()) -> AnyRecipe:
        """Check the settings, and return the recipe. `waiting` are the recipes that start from this one's result."""
        kind = kind_of(self.settings)
        try:
            recipe = resolve_references(kind.model_validate(self.settings), self.homes)
        except ValidationError as error:
            raise UserError(explain(error, self.origins, str(self.path), kind)) from None
        waiting = (*waiting, self.path.resolve())
        for reference, name in unpinned_results(recipe).items():
            if _is_path(name):
                raise UserError(
                    f"{reference.setting}: after recipe: comes a recipe's name, and {name} is a file's."
                )
            if (path := find_recipe(name, self.folders)).resolve() in waiting:
                raise UserError(f"{self.path} starts from the result of {name}, which leads back to it.")
            earlier = _Draft.read(path, (), self.folders).finish(waiting)
            if earlier.sweep:
                raise UserError(f"{reference.setting}: {name} is a sweep, so it has several results.")
            sizes = earlier.model.sizes and with_rope(earlier.model.sizes, earlier.model.rope_scaling)
            recipe = with_settings(recipe, {(reference.keys[0], "sizes"): sizes})
        return recipe


def with_overrides(recipe: AnyRecipe, overrides: Sequence[str]) -> AnyRecipe:
    """Apply `--set` to a recipe that is loaded already."""
    draft = _Draft(Path("the recipe"), (), recipe.model_dump())
    for override in overrides:
        draft.set(*_parse_override(override), f"--set {override}", Path())
    return draft.finish()


def dump_recipe(recipe: Training) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def list_recipes(folders: Sequence[Path] = ()) -> dict[str, Path]:
    """Return every recipe by name. One in an earlier folder hides one of the same name in a later folder."""
    return {path.stem: path for path in reversed(_candidates(folders))}


def find_recipe(name: str, folders: Sequence[Path] = (), child: Path | None = None) -> Path:
    """Return the file of a recipe. `child` is the file that extends it, which may have the same name."""
    if _is_path(name):
        path = (child.parent if child else Path()) / Path(name).expanduser()
        if not path.is_file():
            raise UserError(f"There is no recipe file {path}.")
        return path
    candidates = _candidates([child.parent, *folders] if child else folders)
    for path in candidates:
        if path.stem == name and not (child and path.samefile(child)):
            return path
    names = sorted({path.stem for path in candidates})
    close = get_close_matches(name, names, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(names)}."
    raise UserError(f"{f'{child}: t' if child else 'T'}here is no recipe named {name}. {hint}")


def _is_path(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or "/" in name


def _candidates(folders: Sequence[Path]) -> list[Path]:
    everywhere = [*folders, Path("config/recipes"), SHIPPED]
    return [path for folder in everywhere for path in sorted(folder.glob("*")) if path.suffix in SUFFIXES]


def _lineage(path: Path, folders: Sequence[Path]) -> list[Document]:
    """Return the recipe at `path` and those that it extends, the most basic first."""
    documents = [Document.read(path)]
    while (parent := documents[0].settings.pop("extends", None)) is not None:
        if not isinstance(parent, str):
            raise UserError(f"{path}: extends takes the name or file of one recipe, not {parent}.")
        path = find_recipe(parent, folders, child=path)
        if any(path.samefile(document.path) for document in documents):
            raise UserError(f"{documents[0].path} extends {parent}, which leads back to it.")
        documents.insert(0, Document.read(path))
    return documents


def _merge(base: dict[str, Any], changes: dict[str, Any], keys: Keys = ()) -> dict[str, Any]:
    """Merge mappings key by key. `null` removes an evaluation set, a source, a part of a reward or a sweep's line."""
    merged = dict(base) if keys else without_other_kind(base, changes)
    for one, other in (("mix", "data"), ("data", "mix")) if not keys else ():
        is_whole = isinstance(given := changes.get(one), dict) and (one == "mix" or "source" in given)
        if is_whole and given and other not in changes:  # Either takes the place of an inherited other.
            merged.pop(other, None)
    for key, value in changes.items():
        if (value is None and (*keys, key)[0] in ("eval", "sweep", "mix") and len(keys) < 2) or (
            value is None and keys[-1:] == ("reward",)
        ):
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merge(_as_mapping(merged.get(key), (*keys, key)), value, (*keys, key))
        else:
            merged[key] = value
    if changes.get("source", base.get("source")) != base.get("source") and keys != ("corpus",):
        for key in _OF_THE_SOURCE - changes.keys():
            merged.pop(key, None)
    return merged


def _as_mapping(value: Any, keys: Keys) -> dict[str, Any]:
    """Return the settings below a key. A list of tools counts as the mapping that it stands for."""
    if keys == ("tools",) or (keys[:1] in (("eval",), ("mix",)) and keys[2:] == ("tools",)):
        with suppress(ValueError):
            value = tools_by_name(value)
    if keys[-2:-1] == ("reward",) and isinstance(value, str):
        return {"use": value}
    return value if isinstance(value, dict) else {}


def _homes(value: Any, home: Path, keys: Keys = ()) -> dict[Keys, Path]:
    """Return the folder from which relative paths start, for every key that is set here."""
    homes = {keys: home}
    for key, below in _as_mapping(value, keys).items():
        homes |= _homes(below, home, (*keys, str(key)))
    return homes


def _parse_override(override: str) -> tuple[Keys, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"--set {override}: write it as key.path=value, such as train.lr=2e-5.")
    return tuple(key.strip().split(".")), parse_value(text, f"--set {override}")
