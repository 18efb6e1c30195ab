"""What training did to the score on one evaluation set."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from milepost.evaluation.gains import Part, split_gain
from milepost.evaluation.intervals import Score, paired_gain
from milepost.evaluation.results import ORIGIN, Evaluation
from milepost.recipe.problems import Published


@dataclass(frozen=True)
class Selection:
    """The choice of a snapshot by its score on one set."""

    set: str
    scores: dict[int, Score]
    """Of every candidate, by its step."""

    @property
    def step(self) -> int:
        """The best, and of several the latest."""
        return max(self.scores, key=lambda step: (self.scores[step].value, step))


@dataclass(frozen=True)
class Result:
    """One evaluation set, before and after training."""

    name: str
    before: Evaluation
    after: Evaluation
    twins: dict[str, str]
    """The problems that also occur in training, that of earlier stages included."""
    findings: dict[str, dict[str, Any]]
    """What preparing the set found."""
    stages: tuple["Result", ...] = ()
    """The same for each stage of a run that has earlier ones, under its recipe's name. The run itself is the last."""
    published: Published | None = None
    selection: Selection | None = None
    """If there is one, `after` is of the snapshot that it chose."""
    selected_with: int = 0
    """How many of these problems the choice was made on."""
    last: Evaluation | None = None
    """Of the last step."""

    @cached_property
    def parts(self) -> dict[str, Part]:
        """What the gain is made of. A mean reward has no such parts."""
        return split_gain(self.before, self.after) if self.is_accuracy else {}

    @cached_property
    def gain(self) -> Score:
        return self._gain(list(self.before.shares))

    @cached_property
    def whole(self) -> "Result":
        """The same result, measured from the start of the first stage."""
        return replace(self, before=self.stages[0].before, stages=()) if self.stages else self

    @cached_property
    def unseen_gain(self) -> Score | None:
        """The gain on the problems that were not trained on, if some were and some were not."""
        unseen = [problem for problem in self.before.shares if problem not in self.twins]
        return self._gain(unseen) if self.twins and unseen else None

    def _gain(self, problems: list[str]) -> Score:
        return paired_gain(
            [self.before.shares[p] for p in problems],
            [self.after.shares[p] for p in problems],
            self.is_accuracy,
        )

    @property
    def is_accuracy(self) -> bool:
        return self.before.is_accuracy and self.after.is_accuracy


def protocol_differences(one: Evaluation, other: Evaluation) -> list[str]:
    """Return what makes two scores incomparable. Where the problems came from and the seed do not."""

    def protocol(evaluation: Evaluation) -> dict[str, Any]:
        manifest = evaluation.manifest
        settings = {key: value for key, value in manifest.settings.items() if key not in (*ORIGIN, "seed")}
        problems = {(problem.id, problem.label) for problem in evaluation.problems}
        return settings | {"reward": manifest.inputs["reward"], "problems": problems}

    ours, theirs = protocol(one), protocol(other)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
