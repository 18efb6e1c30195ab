"""Runs side by side: seeds grouped into arms, and each arm's paired difference from a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from milepost.console import warn
from milepost.data.instructions import statement
from milepost.errors import UserError
from milepost.evaluation.intervals import Score, arm_difference
from milepost.evaluation.results import RESPONSES, Evaluation
from milepost.report.arms import Arms as Arms
from milepost.report.arms import Settings as Settings
from milepost.report.arms import gather, is_called, varying
from milepost.report.results import protocol_differences
from milepost.report.runs import RunResults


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
    """Compare runs, each given as its folder or as ARM=FOLDER. The baseline is by default the first."""
    return compare_arms(read_arms(arguments), baseline)


def compare_arms(arms: Arms, baseline: str | None) -> list[Row]:
    base = _baseline(arms, baseline)
    names = dict.fromkeys(name for runs in arms.values() for run in runs for name in run.keys)
    order = sorted(arms, key=lambda arm: arm != base)
    return [_row(name, arm, arms, base) for name in names for arm in order if _scored(arms[arm], name)]


def read_arms(arguments: Sequence[str]) -> Arms:
    arms, left_out = gather(arguments)
    for run in left_out:
        warn(f"Left out: {run}")
    return arms


def _baseline(arms: Arms, baseline: str | None) -> str:
    """Find the baseline's arm: by its name, by one of its runs, or as in `mine train.lr=default`."""
    if baseline is None or baseline in arms:
        return baseline or next(iter(arms))
    found = [arm for arm, runs in arms.items() if any(is_called(run, baseline) for run in runs)]
    if len(found := found or [arm for arm in arms if arm.lower() == baseline.lower()]) != 1:
        raise UserError(f"The baseline {baseline} is not one of these runs. The arms are: {'; '.join(arms)}.")
    return found[0]


def _scored(runs: list[RunResults], name: str) -> list[RunResults]:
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
    if keys := varying(runs):
        flags.append(f"its runs differ in {', '.join(keys)}")
    if arm != base and _responses(ours) == _responses(theirs):
        flags.append("the same responses as the baseline")
    if any(run.results[name].selected_with for run in runs):
        flags.append("snapshots chosen on these problems, so too high")
    elif chosen_on := sorted({run.select_on for run in runs if run.select_on}):
        flags.append(f"the best snapshot on {', '.join(chosen_on)}")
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


def _responses(evaluations: list[Evaluation]) -> set[str]:
    return {each.manifest.outputs[RESPONSES] for each in evaluations}


def _by_statement(evaluation: Evaluation) -> dict[str, float]:
    """Return the scores by their problems' words, so that arms with other instructions pair up."""
    instruction = (evaluation.manifest.settings["instruction"] or "").strip()
    table = {
        " ".join(statement(problem.text.removesuffix(instruction)).split()): evaluation.shares[problem.id]
        for problem in evaluation.problems
    }
    return table if len(table) == len(evaluation.shares) else evaluation.shares
