"""An evaluation's folder: its problems, its responses, and the manifest that holds protocol and scores."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from milepost.data import Problem, read_problems
from milepost.errors import MilepostError, UserError
from milepost.evaluation.intervals import Score, mean_reward, mean_score
from milepost.evaluation.metrics import accuracy, majority, pass_at
from milepost.evaluation.responses import Response, dump_responses, read_responses
from milepost.grading import Verdict
from milepost.recipe.rewards import CORRECT, MATHEMATICAL
from milepost.store import MANIFEST, Manifest, hash_file, write_atomically
from milepost.store.damage import describe, find_damage
from milepost.store.run import PROBLEMS as PROBLEMS
from milepost.store.run import RESPONSES as RESPONSES
from milepost.store.run import STARTED as STARTED

_UNGRADED = (Verdict.error, Verdict.timeout)
ORIGIN = ("source", "revision", "config", "split")
"""The settings that say where the problems came from."""


@dataclass(frozen=True)
class Evaluation:
    manifest: Manifest
    """Its settings are the protocol."""
    problems: Sequence[Problem]
    responses: Sequence[Response]

    def __post_init__(self) -> None:
        samples = self.manifest.settings["samples"]
        wanted = Counter((problem.id, index) for problem in self.problems for index in range(samples))
        if Counter(response.key for response in self.responses) != wanted:
            raise MilepostError(
                f"{len(wanted):,} samples were asked for ({samples} a problem), "
                f"and the {len(self.responses):,} at hand are not those. Run the evaluation again."
            )

    @classmethod
    def read(cls, folder: Path) -> Self:
        manifest = Manifest.read(folder / MANIFEST)
        if manifest.step != "evaluate":
            raise UserError(f"{folder} is not an evaluation's folder.")
        if damage := find_damage(folder / MANIFEST, thorough=True):
            raise UserError(
                f"{describe(damage)} since it was graded. Restore it, or evaluate anew: in a run, the command "
                "that began the run does that."
            )
        return cls(manifest, read_problems(folder / PROBLEMS), read_responses(folder / RESPONSES))

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).unlink(missing_ok=True)
        write_atomically(folder / RESPONSES, dump_responses(self.responses))
        self.manifest.outputs = {name: hash_file(folder / name) for name in (PROBLEMS, RESPONSES)}
        self.manifest.details = self.summary
        self.manifest.write(folder / MANIFEST)

    @cached_property
    def samples(self) -> dict[str, list[Response]]:
        """The responses by the id of their problem, in the problems' order."""
        groups: dict[str, list[Response]] = {problem.id: [] for problem in self.problems}
        for response in self.responses:
            groups[response.problem].append(response)
        return groups

    @cached_property
    def shares(self) -> dict[str, float]:
        """The share of each problem's samples that are correct or, where that means nothing, their mean reward."""
        if not self.is_accuracy:
            lowest = min(
                each.reward for each in self.responses
            )  # So a sample without a reward flatters nothing.
            return {
                problem: fmean(lowest if each.verdict in _UNGRADED else each.reward for each in samples)
                for problem, samples in self.samples.items()
            }
        return {problem: accuracy(samples) for problem, samples in self.samples.items()}

    @cached_property
    def is_accuracy(self) -> bool:
        """Whether a part called `correct`, or a reward of only 0 and 1, says which responses are right."""
        named = (self.manifest.settings.get("parts", ()), *(each.parts or () for each in self.responses))
        return any(CORRECT in parts for parts in named) or not self.gives_partial_credit

    @cached_property
    def scores(self) -> dict[str, Score]:
        """`accuracy` and, with several samples, pass@k for k = 2, 4, ... and the majority's vote. Or `mean reward`."""
        if not self.is_accuracy:
            return {"mean reward": mean_reward(list(self.shares.values()))}
        count = self.manifest.settings["samples"]
        metrics: dict[str, Callable[[list[Response]], float]] = {"accuracy": accuracy}
        for k in sorted({count, *(1 << power for power in range(count.bit_length()))} - {1}):
            metrics[f"pass@{k}"] = partial(pass_at, k)
        if count > 1 and self._decided_by in (*MATHEMATICAL, "choice") and not self.has_environment:
            metrics[f"majority@{count}"] = majority
        groups = self.samples.values()
        return {name: mean_score([metric(group) for group in groups]) for name, metric in metrics.items()}

    @property
    def score(self) -> Score:
        return next(iter(self.scores.values()))

    @property
    def _decided_by(self) -> str:
        settings = self.manifest.settings
        return settings.get("parts", {}).get(CORRECT, {}).get("use", settings["reward"])

    @property
    def has_environment(self) -> bool:
        """Whether an environment gave the scores. Its episodes have no final answer to vote on or to grade again."""
        return "environment" in self.manifest.settings

    @property
    def gives_partial_credit(self) -> bool:
        return any(response.reward not in (0, 1) for response in self.responses)

    @cached_property
    def summary(self) -> dict[str, Any]:
        verdicts = Counter(response.verdict for response in self.responses)
        return {
            "problems": len(self.problems),
            "scores": {name: asdict(score) for name, score in self.scores.items()},
            "verdicts": {verdict.value: verdicts[verdict] for verdict in Verdict},
            "cut_share": fmean(response.cut for response in self.responses),
            "mean_tokens": fmean(response.tokens for response in self.responses),
            "mean_reward": fmean(response.reward for response in self.responses),
        } | ({"parts": self.part_means} if self.part_means else {})

    @cached_property
    def part_means(self) -> dict[str, float]:
        given = [each.parts for each in self.responses if each.parts]
        names = sorted({name for parts in given for name in parts})
        return {name: fmean(parts[name] for parts in given if name in parts) for name in names}
