"""From what a user types to runs' folders: a folder, a recipe's name or a sweep's."""

from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from milepost.errors import UserError
from milepost.recipe import load_recipe
from milepost.recipe.sweeps import cells
from milepost.store import RunFolder

RESULTS = Path("results")


def find_runs(name: str, results: Path = RESULTS) -> list[Path]:
    """Return a run, every run of a recipe, or the latest run of each of a sweep's cells.

    A cell that has not started is its folder among the results, which does not exist.
    """
    if _is_run(Path(name)):
        return [Path(name)]
    is_path = "/" in name or name in ("", ".", "..")
    home = Path(name) if is_path else results / "runs" / name
    homes = [] if is_path else _cells(name, home.parent)
    found = [_latest(each) for each in homes] if any(map(_runs_in, homes)) else _runs_in(home)
    if not found:
        close = get_close_matches(name, [each.name for each in (results / "runs").glob("*")], n=1)
        hint = f"Did you mean {close[0]}?" if close and close != [name] else "Unpack a bundle first."
        raise UserError(
            f"{name} is not a run's folder, which has a recipe.yaml, and {results / 'runs'} has no recipe or sweep "
            f"of that name. {hint}"
        )
    return found


def find_run(name: str, results: Path = RESULTS) -> Path:
    """Return a run, or a recipe's latest one."""
    found = find_runs(name, results)
    if len(homes := {path.parent if _is_run(path) else path for path in found}) > 1:
        raise UserError(f"{name} is a sweep. Name a cell: {', '.join(sorted(each.name for each in homes))}.")
    return found[0] if len(found) == 1 else _latest(found[0].parent)


def _cells(name: str, runs: Path) -> list[Path]:
    """Return the folders of a sweep's cells: in the recipe's order or, if that has gone, by their names."""
    with suppress(UserError):
        return [runs / f"{name}.{cell}" for cell in cells(load_recipe(name).sweep)]
    folders = sorted(runs.glob("*"))
    return [each for each in folders if each.name.startswith(f"{name}.") and each.suffix != ".rehearsal"]


def _runs_in(home: Path) -> list[Path]:
    """Return a recipe's runs, oldest first, so that the first is the baseline."""
    found = [each for each in home.glob("*") if _is_run(each) and not each.name.startswith("latest")]
    records = {each: RunFolder(each).record for each in found}
    return sorted(found, key=lambda each: (records[each].exists() and records[each].stat().st_mtime_ns, each))


def _latest(home: Path) -> Path:
    link = home / "latest"
    return home / link.readlink() if link.is_symlink() and _is_run(link) else [home, *_runs_in(home)][-1]


def _is_run(path: Path) -> bool:
    return RunFolder(path).recipe.is_file()
