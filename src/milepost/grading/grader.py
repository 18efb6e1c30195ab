"""Grading that runs beside sampling, by one reward or by the weighted sum of several."""

import math
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from milepost.errors import UserError
from milepost.grading import rewards
from milepost.grading.answers import FINDERS
from milepost.grading.verdicts import CORRECT, Attempt, Grade, Verdict, graded
from milepost.recipe.functions import function_file
from milepost.recipe.rewards import REWARDS, Grading, Judging, Part, Rewards, parts_of


class Grader:
    def __init__(
        self,
        reward: Rewards,
        settings: Grading | None = None,
        judge: Judging | None = None,
        folder: Path | None = None,
    ) -> None:
        """Set up a reward.

        `reward` is a built-in name, a user's function, or parts by name. A judge's verdicts are kept in `folder`.
        """
        self._parts, self._is_sum = parts_of(reward), not isinstance(reward, str)
        self._rewards = {
            name: _reward(part, settings or Grading(), judge or Judging(), folder)
            for name, part in self._parts.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reward in self._rewards.values():
            reward.close()

    def load(self) -> None:
        """Import a user's function and try the sandbox now, so that a fault is found before the queue."""
        for reward in self._rewards.values():
            reward.load()

    def can_read(self, label: str) -> Future[bool]:
        """Say whether the reward that decides accuracy understands a label."""
        return self._rewards[CORRECT].can_read(label) if CORRECT in self._rewards else rewards.done(True)

    def submit(
        self, response: str, label: str, row: dict[str, Any], *, cut: bool, opened_thinking: bool
    ) -> Future[Grade]:
        """Grade a response without its conversation."""
        return self.grade(
            Attempt(response, label, row, cut, opened_thinking, [{"role": "assistant", "content": response}])
        )

    def grade(self, attempt: Attempt) -> Future[Grade]:
        """Return at once. Take the result before leaving the grader.

        The result raises UserError if a user's function raised, crashed or returned no reward.
        """
        futures = {name: reward.submit(attempt) for name, reward in self._rewards.items()}
        if not self._is_sum:
            return futures[CORRECT]
        total, lock = Future[Grade](), threading.Lock()
        total.set_running_or_notify_cancel()

        def add_up(_: object) -> None:
            with lock:
                if not total.done() and all(future.done() for future in futures.values()):
                    try:
                        total.set_result(
                            self._sum({name: each.result() for name, each in futures.items()}, attempt.cut)
                        )
                    except Exception as error:
                        total.set_exception(error)

        for future in futures.values():
            future.add_done_callback(add_up)
        return total

    def _sum(self, grades: dict[str, Grade], cut: bool) -> Grade:
        given = {name: grade for name, grade in grades.items() if not grade.abstains} or grades
        if missing := [grade for grade in given.values() if grade.left_out]:
            return Grade(0.0, missing[0].verdict, left_out=True)
        parts = {name: grade.reward for name, grade in given.items()}
        parts |= {
            f"{name}.{key}": value for name, grade in given.items() for key, value in grade.parts.items()
        }
        total = math.fsum(self._parts[name].weight * grade.reward for name, grade in given.items())
        if decisive := grades.get(
            CORRECT
        ):  # If it abstains, the other parts must not make a response correct.
            return Grade(total, decisive.verdict, decisive.answer, parts)
        late = any(grade.verdict is Verdict.timeout for grade in given.values())
        return Grade(total, Verdict.timeout, parts=parts) if late else graded(total, cut, parts=parts)


def resolve_reward(reward: str) -> str:
    """Return a built-in name, or a user's function by the whole path of its file."""
    if reward.lower() in REWARDS:
        return reward.lower()
    if ":" not in reward:
        raise UserError(f"There is no reward {reward!r}. Use {', '.join(REWARDS)}, or file.py:function.")
    return f"{function_file(reward)}:{reward.rpartition(':')[2]}"


def _reward(part: Part, settings: Grading, judge: Judging, folder: Path | None) -> rewards.Reward:
    match use := resolve_reward(part.use):
        case "choice":
            return rewards.Choice()
        case "code":
            return rewards.Code(settings)
        case "judge":
            return rewards.Judged(settings, judge, part.rubric, folder)
    return rewards.Mathematical(use, settings) if use in FINDERS else rewards.Function(use, settings)
