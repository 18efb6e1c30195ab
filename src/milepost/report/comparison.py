"""Runs side by side: seeds grouped into arms, and each arm's paired difference from a baseline."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from milepost.data.instructions import statement
from milepost.errors import UserError
from milepost.evaluation.intervals import Score, arm_difference
from milepost.evaluation.results import PROBLEMS, Evaluation
from milepost.recipe.dotted import dotted
from milepost.report.runs import Run, protocol_differences
from milepost.store import Manifest

type Arms = dict[str, list[Run]]
type Settings = Callable[[Run], dict[str, Any]]


@dataclass(frozen=True)
class Row:
    """One arm on one evaluation set. Scores are means over the arm's seeds."""

    set: str
    arm: str
    seeds: int
    before: float
    after: float
    spread: float | None
    """The standard deviation of `after` over the seeds."""
    cut_share: float
    is_baseline: bool
    difference: Score | None
    """From the baseline's `after`. None for the baseline, and where the problems are not the same."""
    flags: list[str]
    protocol: Evaluation
    is_accuracy: bool = True


def compare(arguments: Sequence[str], baseline: str | None) -> list[Row]:
    """An argument is a run's folder or ARM=FOLDER. The baseline is an arm or a folder; else the first."""
    return compare_arms(read_arms(arguments), baseline)


def compare_arms(arms: Arms, baseline: str | None) -> list[Row]:
    base = _baseline(arms, baseline)
    names = dict.fromkeys(name for runs in arms.values() for run in runs for name in run.keys)
    order = sorted(arms, key=lambda arm: arm != base)
    return [_row(name, arm, arms, base) for name in names for arm in order if _scored(arms[arm], name)]


def read_arms(arguments: Sequence[str]) -> Arms:
    # The pattern `results/runs/NAME/*` also finds `latest`, a link to one of the others.
    folders = {path.resolve() for path in map(Path, arguments) if not path.is_symlink()}
    given = [_read(a) for a in arguments if not (Path(a).is_symlink() and Path(a).resolve() in folders)]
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


def _read(argument: str) -> tuple[str, Run]:
    arm, _, path = ("", "", argument) if Path(argument).exists() else argument.partition("=")
    run = Run.read(Path(path or argument))
    if run.unscored:
        raise UserError(f"{argument} has no score for {', '.join(run.unscored)}. Finish it or leave it out.")
    return arm, run


def _name(run: Run, runs: list[Run], settings: Settings) -> str:
    """The recipe, without the cell of a sweep, and the settings in which that recipe's runs differ."""
    recipe, table = run.name.partition(".")[0], settings(run)
    varying = _varying([other for other in runs if other.name.partition(".")[0] == recipe], settings)
    return " ".join([recipe, *(f"{key}={table.get(key, 'default')}" for key in varying)])


def _settings(run: Run) -> dict[str, Any]:
    """What determines a run's result, but for its seed."""
    record = run.record or Manifest.read(run.folder.record)
    hashes = {key: digest[:12] for key, digest in record.inputs.items()}
    return _without_seed(record.settings) | hashes | {"train.steps": run.recipe.train.last_step}


def _whole_recipe(run: Run) -> dict[str, Any]:
    """With hashes in place of paths."""
    sets = {f"eval.{name}.source": r.after.manifest.outputs[PROBLEMS][:12] for name, r in run.results.items()}
    sets |= {key: pin.sha256[:12] for key, pin in run.recipe.pins.items() if key not in sets}
    return _without_seed(run.recipe.model_dump(mode="json", exclude={"pins"})) | sets | _settings(run)


def _without_seed(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in dotted(settings).items() if key != "seed"}


def _varying(runs: list[Run], settings: Settings = _settings) -> list[str]:
    tables = [settings(run) for run in runs]
    keys = sorted({key for table in tables for key in table})
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _repeated(runs: list[Run]) -> Run | None:
    """A run that has the seed and the result-determining settings of an earlier one."""
    identities = [(run.recipe.seed, _settings(run)) for run in runs]
    return next((run for n, run in enumerate(runs) if identities[n] in identities[:n]), None)


def _baseline(arms: Arms, baseline: str | None) -> str:
    if baseline is None or baseline in arms:
        return baseline or next(iter(arms))
    for arm, runs in arms.items():
        if any(run.folder.path == Path(baseline).resolve() for run in runs):
            return arm
    raise UserError(f"The baseline {baseline} is none of these runs. The arms are: {'; '.join(arms)}.")


def _scored(runs: list[Run], name: str) -> list[Run]:
    return [run for run in runs if name in run.results]


def _row(name: str, arm: str, arms: Arms, base: str) -> Row:
    runs = _scored(arms[arm], name)
    ours = [run.results[name].after for run in runs]
    theirs = [run.results[name].after for run in _scored(arms[base], name)]
    everyone, scores = [*theirs, *ours], [evaluation.score.value for evaluation in ours]
    is_accuracy = all(run.results[name].is_accuracy for each in arms.values() for run in _scored(each, name))
    flags = [] if is_accuracy else ["mean rewards, not accuracies"]
    if changed := {key for other in everyone for key in protocol_differences(everyone[0], other)}:
        flags.append(f"protocols differ in {', '.join(sorted(changed))}")
    if varying := _varying(runs):
        flags.append(f"its runs differ in {', '.join(varying)}")
    if twins := max(len(run.results[name].twins) for run in runs):
        flags.append(f"trained on {twins} of the problems")
    if len(runs) < len(arms[arm]) or not theirs:
        flags.append("not every run has this set")
    tables = [_by_statement(evaluation) for evaluation in everyone]
    difference = None
    if arm != base and theirs and all(table.keys() == tables[0].keys() for table in tables):
        shares = [[table[problem] for problem in tables[0]] for table in tables]
        difference = arm_difference(shares[: len(theirs)], shares[len(theirs) :], is_accuracy)
        if min(len(ours), len(theirs)) == 1:
            flags.append("one seed, so the interval leaves out the luck of training")
    return Row(
        set=name,
        arm=arm,
        seeds=len(runs),
        before=fmean(run.results[name].before.score.value for run in runs),
        after=fmean(scores),
        spread=stdev(scores) if len(scores) > 1 else None,
        cut_share=fmean(evaluation.summary["cut_share"] for evaluation in ours),
        is_baseline=arm == base,
        difference=difference,
        flags=flags,
        protocol=ours[0],
        is_accuracy=is_accuracy,
    )


def _by_statement(evaluation: Evaluation) -> dict[str, float]:
    """Arms may word the instruction differently, and their problems still pair up."""
    instruction = (evaluation.manifest.settings["instruction"] or "").strip()
    table = {
        " ".join(statement(problem.text.removesuffix(instruction)).split()): evaluation.shares[problem.id]
        for problem in evaluation.problems
    }
    return table if len(table) == len(evaluation.shares) else evaluation.shares
