"""Results in words, the same on the console and on the page."""

from pathlib import PurePath
from typing import Any

from milepost.data.findings import describe
from milepost.evaluation.intervals import Score
from milepost.evaluation.results import Evaluation
from milepost.evaluation.sampling import numerical_options
from milepost.grading import explain_zero
from milepost.recipe.problems import Published
from milepost.recipe.rewards import REWARDS
from milepost.recipe.rollout import Rollout
from milepost.report.results import Result
from milepost.report.runs import RunResults

NEAR_ZERO = 0.05
MUCH_CUT = 0.1
MOSTLY_CUT = 0.5
DEPENDS_ON_TIMING = (
    "With rollout.ahead above 1, which weights sample a token depends on timing. "
    "Training it again gives other samples and weights, as another seed would."
)
PARTS = {
    "in_time": ("answering in time", "cut off"),
    "in_form": ("answering in the right form", "without an answer"),
    "right": ("being right", "wrong"),
    "graded": ("being graded at all", "not graded"),
}
"""Each part of a gain, and the responses that lack it."""
NO_ACCURACY = "The reward is not only 0 or 1, and has no part called `correct`, so there is no accuracy."


def percent(share: float, is_share: bool = True) -> str:
    """Write a share as a percentage, and a reward as a number. So do the next three."""
    return f"{share:.1%}" if is_share else f"{share:.3g}"


def points(change: float, is_share: bool = True) -> str:
    return (f"{change * 100:+z.1f}" if is_share else f"{change:+z.3g}").replace("-", "−")


def interval(score: Score, is_share: bool = True) -> str:
    return " to ".join(percent(end, is_share).removesuffix("%") for end in (score.low, score.high))


def signed_interval(gain: Score, is_share: bool = True) -> str:
    return f"{points(gain.low, is_share)} to {points(gain.high, is_share)}"


def headline(result: Result) -> str:
    before, after, gain = result.before.score.value, result.after.score.value, result.gain
    if not result.is_accuracy:
        change = f"{points(gain.value, False)} (95% interval {signed_interval(gain, False)})"
        noise = "" if gain.excludes_zero else ", which is within noise"
        return (
            f"On {result.name}, the mean reward went from {before:.3g} to {after:.3g}. "
            f"The change is {change}{noise}."
        )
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


def stage_rows(result: Result) -> list[tuple[str, str, str, str]]:
    """Return each stage's name, scores and gain, and then those of all stages together."""
    named = [
        *((stage.name, stage) for stage in result.stages),
        *[("all stages", result.whole)] * bool(result.stages),
    ]
    share = all(stage.is_accuracy for _, stage in named)
    return [
        (
            name,
            percent(stage.before.score.value, share),
            percent(stage.after.score.value, share),
            f"{points(stage.gain.value, share)}{' points' * share} (95% interval {signed_interval(stage.gain, share)})",
        )
        for name, stage in named
    ]


def stage_lines(result: Result) -> list[str]:
    return [f"{name}: from {before} to {after}, {gain}" for name, before, after, gain in stage_rows(result)]


def gain_rows(result: Result) -> list[tuple[str, str, str, str]]:
    """Return each part of the gain: its name, its points, their interval, and how often responses fail there."""
    knows_form = result.after.manifest.settings["reward"] in set(REWARDS) - {"judge"}
    always = ("in_time", "right", *["in_form"] * (knows_form and not result.after.has_environment))
    return [
        (
            PARTS[name][0],
            points(part.gain.value),
            signed_interval(part.gain),
            f"{percent(part.failed_before)} before, {percent(part.failed_after)} after",
        )
        for name, part in result.parts.items()
        if name in always or part.failed_before or part.failed_after
    ]


def remarks(result: Result) -> list[str]:
    """Return the sentences that follow the headline: the gain's parts, the chosen step and the published figures."""
    parts = ", ".join(f"{gain} from {name}" for name, gain, _, _ in gain_rows(result))
    return [
        *[f"Of the change in points, {parts}."] * bool(parts),
        *selection_lines(result),
        *published_lines(result),
    ]


def selection_lines(result: Result) -> list[str]:
    if not (chosen := result.selection) or not result.last:
        return []
    last = score_line(f"The last step, {max(chosen.scores):,}, has", result.last.score, result.is_accuracy)
    choice = f"The model is that of step {chosen.step:,}, the best of {len(chosen.scores)} on {chosen.set}."
    return [choice + f" {last}." * (chosen.step != max(chosen.scores))]


def published_lines(result: Result) -> list[str]:
    if not (published := result.published):
        return []
    start = f"Before {result.stages[0].name}" if result.stages else "Before training"
    pairs = (
        (start, result.whole.before, published.before),
        ("After training", result.after, published.value),
    )
    return [beside(when, ours, theirs, published) for when, ours, theirs in pairs if theirs is not None]


def beside(when: str, ours: Evaluation, figure: float, published: Published) -> str:
    """Return our score beside a published one."""
    inside = ours.score.low <= figure <= ours.score.high
    advice = " Check the protocol." * (not inside and when.startswith("Before"))
    return (
        f"{score_line(f'{when} we measure', ours.score, ours.is_accuracy)}. The published "
        f"{percent(figure, ours.is_accuracy)} ({published.by}) lies {'inside' if inside else 'outside'} that.{advice}"
    )


def published_figures(result: Result) -> str:
    assert result.published is not None
    figures = {"before": result.published.before, "after": result.published.value}
    stated = [f"{percent(f, result.is_accuracy)} {when}" for when, f in figures.items() if f is not None]
    return f"Published on {result.name}: {' and '.join(stated)} ({result.published.by})."


def start_lines(run: RunResults, name: str) -> list[str]:
    """Return what is known of a set that has no score after training yet."""
    if not (found := run.start(name)):
        return []
    (start, published), when = found, f"Before training, on {name},"
    line = f"{score_line(f'{when} we measure', start.score, start.is_accuracy)}."
    if published and published.before is not None:
        line = beside(when, start, published.before, published)
    return [line, *(f"Before training, {note}" for note in evaluation_cautions(start))]


def progress(run: RunResults) -> str | None:
    """Return where a run stands that has not reached its last step."""
    if run.reached >= (last := run.recipe.train.last_step) or (run.keys and not run.unscored):
        return None
    live = [(name, row) for name in run.keys for row in run.metrics if row.get(f"eval/{name}") is not None]
    scores = "".join(
        f" At step {row['step']:,} the score on {name} was {row[f'eval/{name}']:.3f}."
        for name, row in dict(live).items()
    )
    return f"Training is at step {run.reached:,} of {last:,}.{scores}"


def shorten(text: str, length: int) -> str:
    """Return the text without its middle, if it is too long. The answer is at the end."""
    if len(text) <= length:
        return text
    head = length // 3
    return f"{text[:head]}\n\n[… {len(text) - length:,} characters left out …]\n\n{text[head - length :]}"


def cautions(result: Result) -> list[str]:
    """Return what a reader should know before quoting the headline."""
    notes = []
    if result.selected_with:
        count = len(result.after.problems)
        which = (
            "this set"
            if result.selected_with == count
            else f"{result.selected_with:,} of these {count:,} problems"
        )
        notes.append(f"The snapshot was chosen on {which}, so this score is too high. Quote another set's.")
    if not result.is_accuracy:
        notes.append(NO_ACCURACY)
    elif result.before.gives_partial_credit or result.after.gives_partial_credit:
        before, after = (each.summary["mean_reward"] for each in (result.before, result.after))
        notes.append(
            f"Accuracy is by the part `correct`. The mean reward went from {before:.3g} to {after:.3g}."
        )
    for name, after in result.after.part_means.items():
        if name != "correct" and name in result.before.part_means:
            notes.append(f"The part {name} went from {result.before.part_means[name]:.3g} to {after:.3g}.")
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
                f" On the others the change is {points(gain.value, result.is_accuracy)}"
                f"{' points' * result.is_accuracy} ({signed_interval(gain, result.is_accuracy)})."
            )
    notes += describe({kind: found for kind, found in result.findings.items() if kind != "duplicate"})
    for when, evaluation in (("Before", result.before), ("After", result.after)):
        notes += [f"{when} training, {note}" for note in evaluation_cautions(evaluation)]
    return notes


def evaluation_cautions(evaluation: Evaluation) -> list[str]:
    summary, settings, notes = evaluation.summary, evaluation.manifest.settings, []
    if evaluation.score.value == 0 and not (evaluation.gives_partial_credit or evaluation.has_environment):
        reason = explain_zero(settings["reward"], summary["verdicts"], list(_limits(settings)))
        notes.append(f"no response was correct: {reason}")
    if summary["cut_share"] >= MUCH_CUT:
        limits = " or of ".join(_limits(settings).values())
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
        f"at most {' and '.join(_limits(settings).values())}",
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


def _limits(settings: dict[str, Any]) -> dict[str, str]:
    """Describe each limit that can cut a response off, by its setting."""
    limits = {"max_tokens": f"{settings['max_tokens']:,} tokens"}
    if "max_turn_tokens" in settings:
        limits["max_turn_tokens"] = f"{settings['max_turn_tokens']:,} tokens a turn"
    if "tools" in settings or "environment" in settings:
        turns = settings.get("max_turns", Rollout().max_turns)
        limits["max_turns"] = f"{turns:,} turn{'s' * (turns > 1)}"
    return limits


def score_line(name: str, score: Score, is_share: bool = True) -> str:
    return f"{name} {percent(score.value, is_share)} (95% interval {interval(score, is_share)})"


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    summary = evaluation.summary
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in summary["verdicts"].items() if count)
    return [
        *(score_line(name, score, evaluation.is_accuracy) for name, score in evaluation.scores.items()),
        *(
            [f"mean reward {summary['mean_reward']:.3g}"]
            * (evaluation.gives_partial_credit and evaluation.is_accuracy)
        ),
        *(f"part {name} {value:.3g}" for name, value in evaluation.part_means.items()),
        *([NO_ACCURACY] * (not evaluation.is_accuracy)),
        f"{verdicts}; {percent(summary['cut_share'])} of all hit the limit",
        protocol(evaluation),
        *(f"Note: {note}" for note in evaluation_cautions(evaluation)),
    ]


def loss_headline(validation: dict[int, float], test: dict[int, float]) -> str:
    """Say how the loss changed, from the losses by step."""
    if len(validation) < 2:
        return "There are no two validations on the same batches, so there are only curves."
    (_, before), *_, (step, after) = validation.items()
    change = f"Validation loss {'fell' if after < before else 'rose'} from {before:.3f} to {after:.3f} by step {step}."
    return change + "".join(f" The test loss is {loss:.3f}." for loss in test.values())
