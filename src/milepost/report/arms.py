"""Runs grouped into arms, which are named by the values that set them apart."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.evaluation.results import PROBLEMS
from milepost.recipe.dotted import dotted
from milepost.report.names import RESULTS, find_runs
from milepost.report.runs import RunResults
from milepost.store import Manifest

type Arms = dict[str, list[RunResults]]
type Settings = Callable[[RunResults], dict[str, Any]]


@dataclass(frozen=True)
class LeftOut:
    run: str
    state: str
    cause: str = ""
    """It may hold paths, so it stays out of what goes into a paper."""

    def __str__(self) -> str:
        return f"{self.run} {self.state}. {self.cause}".strip()


def gather(arguments: Sequence[str], results: Path = RESULTS) -> tuple[Arms, list[LeftOut]]:
    """Return the finished runs by arm, and the others. An argument is what `find_runs` takes, or ARM= before that."""
    # The pattern `results/runs/NAME/*` also finds `latest`, a link to one of the others.
    folders = {path.resolve() for path in map(Path, arguments) if not path.is_symlink()}
    given, left_out = [], []
    for argument in (a for a in arguments if not (Path(a).is_symlink() and Path(a).resolve() in folders)):
        arm, _, name = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        for path in find_runs(name or argument, results):
            run = _finished(path)
            given.append((name and arm, run)) if isinstance(run, RunResults) else left_out.append(run)
    if not given:
        raise UserError("\n- ".join(["None of these runs has finished:", *map(str, left_out)]))
    return _group(given), left_out


def varying(runs: list[RunResults], settings: Settings | None = None) -> list[str]:
    """Return the settings in which the runs differ, but for the seed."""
    tables = [(settings or _settings)(run) for run in runs]
    keys = sorted({key for table in tables for key in table})
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def is_called(run: RunResults, name: str) -> bool:
    """Say whether `name` is the run's folder, its cell with or without the seed, or settings that it has.

    Settings may follow the recipe's name.
    """
    table, (recipe, _, cell) = _settings(run), run.name.partition(".")
    pairs = [word.partition("=") for word in name.split() if word != recipe]
    has_all = all(value in (str(table.get(key, "default")), _value(run, key)) for key, _, value in pairs)
    names = (run.name, cell, re.sub(r"_seed-\d+", "", cell))
    return has_all or name in names or run.folder.path == Path(name).resolve()


def _finished(path: Path) -> RunResults | LeftOut:
    if not path.exists():
        return LeftOut(path.name, "has not started")
    name = "/".join(path.resolve().parts[-2:])
    try:
        run = RunResults.read(path)
        unscored, reached, last = run.unscored, run.reached, run.recipe.train.last_step
    except UserError as error:
        return LeftOut(name, "cannot be read", str(error))
    if not unscored and (run.keys or reached >= last):
        return run
    if failure := run.folder.read_progress().get("failure"):
        return LeftOut(name, f"failed after step {reached} of {last}", str(failure))
    if reached < last:
        return LeftOut(name, f"is unfinished, at step {reached} of {last}")
    return LeftOut(name, f"has no score for {', '.join(unscored)}")


def _group(given: list[tuple[str, RunResults]]) -> Arms:
    unnamed = [run for arm, run in given if not arm]
    # Runs that the ID does not tell apart are a sweep over something else, such as the parallel layout.
    settings = _whole_recipe if _repeated(unnamed) else _settings
    tables = [settings(run) for run in unnamed]
    arms: Arms = defaultdict(list)
    for arm, run in given:
        # The seeds of an arm all take the name of its first run.
        arms[arm or _name(unnamed[tables.index(settings(run))], unnamed, settings)].append(run)
    for runs in arms.values():
        if again := _repeated(runs):
            raise UserError(
                f"{again.folder.path} repeats the settings and seed of another run, and would count twice."
            )
    return dict(arms)


def _name(run: RunResults, runs: list[RunResults], settings: Settings) -> str:
    """Name an arm by the values in which its recipe's runs differ, after the recipe if that is needed."""
    recipe = run.name.partition(".")[0]
    kin = [other for other in runs if other.name.partition(".")[0] == recipe]
    keys, words = varying(kin, settings), []
    for key in sorted(keys, key=lambda key: key != "algorithm.name"):
        value = _value(run, key)
        # Two files may have the same name, and one file may have been edited.
        if len({_value(other, key) for other in kin}) < len(
            {repr(settings(other).get(key)) for other in kin}
        ):
            value += f"@{settings(run).get(key, '')}".rstrip("@")
        if not (key.endswith(".revision") and key.replace(".revision", ".source") in keys):
            words.append(value.upper() if key == "algorithm.name" else f"{key}={value}")
    return " ".join([recipe] * (len(kin) < len(runs) or not words) + words)


def _value(run: RunResults, key: str) -> str:
    table = dotted(run.recipe.model_dump(mode="json"))
    value = table.get(key, any(name.startswith(f"{key}.") for name in table) or None)
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    return str(value).lower()


def _settings(run: RunResults) -> dict[str, Any]:
    """Return what determines a run's result, but for its seed."""
    record = run.record or Manifest.read(run.folder.record)
    hashes = {key: digest[:12] for key, digest in record.inputs.items()}
    # A section that is switched on with all its defaults is recorded as empty.
    switched = {
        f"algorithm.{key}": True for key, on in record.settings.get("algorithm", {}).items() if on == {}
    }
    return _without_seed(record.settings) | switched | hashes | {"train.steps": run.recipe.train.last_step}


def _whole_recipe(run: RunResults) -> dict[str, Any]:
    """Return all of a run's settings but its seed, with hashes in place of paths."""
    sets = {f"eval.{name}.source": r.after.manifest.outputs[PROBLEMS][:12] for name, r in run.results.items()}
    sets |= {key: pin.sha256[:12] for key, pin in run.recipe.pins.items() if key not in sets}
    return _without_seed(run.recipe.model_dump(mode="json", exclude={"pins"})) | sets | _settings(run)


def _without_seed(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in dotted(settings).items() if key != "seed"}


def _repeated(runs: list[RunResults]) -> RunResults | None:
    """Return a run that has the seed and the result-determining settings of an earlier one."""
    identities = [(run.recipe.seed, _settings(run)) for run in runs]
    return next((run for n, run in enumerate(runs) if identities[n] in identities[:n]), None)
