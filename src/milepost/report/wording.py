"""Results in words, the same on the console and on the page."""

from pathlib import PurePath
from typing import Any

from milepost.data.findings import describe
from milepost.evaluation.intervals import Score
from milepost.evaluation.results import Evaluation
from milepost.evaluation.sampling import numerical_options
from milepost.grading import explain_zero
from milepost.recipe.rollout import Rollout
from milepost.report.runs import Result

NEAR_ZERO = 0.05
MUCH_CUT = 0.1
THRESHOLD = "Accuracy counts only rewards of 1 or more."


def percent(share: float) -> str:
    return f"{share:.1%}"


def points(change: float) -> str:
    return f"{change * 100:+z.1f}".replace("-", "−")


def interval(score: Score) -> str:
    return f"{score.low * 100:.1f} to {score.high * 100:.1f}"


def signed_interval(gain: Score) -> str:
    return f"{points(gain.low)} to {points(gain.high)}"


def headline(result: Result) -> str:
    before, after, gain = result.before.score.value, result.after.score.value, result.gain
    scores = f"from {percent(before)} to {percent(after)}"
    change = f"{points(gain.value)} points (95% interval {signed_interval(gain)})"
    if gain.excludes_zero:
        verb = "rose" if gain.value > 0 else "fell"
        return f"On {result.name}, accuracy {verb} {scores}: {change}."
    if max(before, after) < NEAR_ZERO:
        return (
            f"On {result.name}, the model scores near 0: {percent(before)} before training and "
            f"{percent(after)} after. The change, {change}, is within noise."
        )
    return f"On {result.name}, accuracy went {scores}. The change, {change}, is within noise."


def cautions(result: Result) -> list[str]:
    """What a reader should know before quoting the headline."""
    notes = []
    if result.before.gives_partial_credit or result.after.gives_partial_credit:
        before, after = (each.summary["mean_reward"] for each in (result.before, result.after))
        notes.append(f"The mean reward went from {before:.3g} to {after:.3g}. {THRESHOLD}")
    if len({each.manifest.inputs["prompts"] for each in (result.before, result.after)}) > 1:
        notes.append(
            "The prompts had other tokens after training than before it, so the chat template changed."
        )
    if result.twins:
        notes.append(
            f"{len(result.twins):,} of the {len(result.before.problems):,} problems were also trained on."
        )
        if gain := result.unseen_gain:
            notes[-1] += (
                f" On the others the change is {points(gain.value)} points ({signed_interval(gain)})."
            )
    notes += describe({kind: found for kind, found in result.findings.items() if kind != "duplicate"})
    for when, evaluation in (("Before", result.before), ("After", result.after)):
        notes += [f"{when} training, {note}" for note in evaluation_cautions(evaluation)]
    return notes


def evaluation_cautions(evaluation: Evaluation) -> list[str]:
    summary, settings, notes = evaluation.summary, evaluation.manifest.settings, []
    if evaluation.score.value == 0 and not (evaluation.gives_partial_credit or evaluation.has_environment):
        notes.append(f"no response was correct: {explain_zero(settings['reward'], summary['verdicts'])}")
    if summary["cut_share"] >= MUCH_CUT:
        limits = " or of ".join(_limits(settings))
        notes.append(
            f"{percent(summary['cut_share'])} of the responses hit the limit of {limits}, "
            "so the score may depend on it."
        )
    if failed := summary["verdicts"]["timeout"] + summary["verdicts"]["error"]:
        notes.append(f"{failed:,} responses could not be graded, and count as not correct.")
    return notes


def protocol(evaluation: Evaluation) -> str:
    settings = evaluation.manifest.settings
    samples = settings["samples"]
    parts = [
        f"{len(evaluation.problems):,} problems × {samples:,} sample{'s' * (samples > 1)}",
        f"temperature {settings['temperature']:g}",
        f"top-p {settings['top_p']:g}",
        *([f"top-k {settings['top_k']}"] if settings["top_k"] else []),
        f"at most {' and '.join(_limits(settings))}",
        *([f"stop at {' or '.join(map(repr, settings['stop']))}"] if "stop" in settings else []),
        *([f"tools {' and '.join(sorted(settings['tools']))}"] if "tools" in settings else []),
        *(f"{option} {value}" for option, value in settings["template"].items()),
        "scored by an environment"
        if evaluation.has_environment
        else f"reward {PurePath(settings['reward']).name}",
        f"{settings['engine']} engine",
        *([f"precision {settings['precision']}"] if "precision" in settings else []),
        *(f"{name} {value}" for name, value in numerical_options(settings).items()),
        f"seed {settings['seed']}",
    ]
    return ", ".join(parts)


def _limits(settings: dict[str, Any]) -> list[str]:
    limits = [f"{settings['max_tokens']:,} tokens"]
    if "max_turn_tokens" in settings:
        limits.append(f"{settings['max_turn_tokens']:,} tokens a turn")
    if "tools" in settings or "environment" in settings:
        turns = settings.get("max_turns", Rollout().max_turns)
        limits.append(f"{turns:,} turn{'s' * (turns > 1)}")
    return limits


def score_line(name: str, score: Score) -> str:
    return f"{name} {percent(score.value)} (95% interval {interval(score)})"


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    summary = evaluation.summary
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in summary["verdicts"].items() if count)
    return [
        *(score_line(name, score) for name, score in evaluation.scores.items()),
        *([f"mean reward {summary['mean_reward']:.3g}. {THRESHOLD}"] * evaluation.gives_partial_credit),
        f"{verdicts}; {percent(summary['cut_share'])} hit the limit",
        protocol(evaluation),
        *(f"Note: {note}" for note in evaluation_cautions(evaluation)),
    ]


def loss_headline(validation: dict[int, float], test: dict[int, float]) -> str:
    """From the losses by step."""
    if len(validation) < 2:
        return "There are no two validations on the same batches, so there are only curves."
    (_, before), *_, (step, after) = validation.items()
    change = f"Validation loss {'fell' if after < before else 'rose'} from {before:.3f} to {after:.3f} by step {step}."
    return change + "".join(f" The test loss is {loss:.3f}." for loss in test.values())
