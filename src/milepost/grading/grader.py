"""Grading that runs beside sampling: the final answer, exact comparisons, and only then algebra."""

from concurrent.futures import Future
from typing import Any, Self

from milepost.console import warn
from milepost.errors import UserError
from milepost.grading.answers import FINDERS, final_answer
from milepost.grading.exact import MAX_LENGTH, Answer, compare_exactly
from milepost.grading.pool import ALGEBRA, Pool
from milepost.grading.verdicts import Grade, Verdict
from milepost.recipe.functions import function_file

_NUMERIC = ("last_number", "gsm8k")


class Grader:
    """`reward` is a built-in name, or a user's function from (response, label[, row]) to a float."""

    def __init__(self, reward: str) -> None:
        self._reward = resolve_reward(reward)
        self._pool = Pool(ALGEBRA if self._reward in FINDERS else self._reward)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    def load(self) -> None:
        """Import a user's function now, so that a fault in that is found before the queue."""
        if self._reward not in FINDERS:
            self._pool.submit(self._pool.start).result()

    def submit(
        self, response: str, label: str, row: dict[str, Any], *, cut: bool, opened_thinking: bool
    ) -> Future[Grade]:
        """Returns at once. Take the result before leaving the grader.

        The result raises UserError if a user's function raised, crashed or returned no finite number.
        """
        if self._reward not in FINDERS:
            return self._pool.submit(lambda: self._by_function(response, label, row, cut))
        answer = final_answer(self._reward, response, cut=cut, opened_thinking=opened_thinking)
        wanted = Answer.read(label)
        if self._is_unusable(wanted):
            return _done(Grade(0.0, Verdict.error, answer))
        if answer is None:
            return _done(Grade(0.0, Verdict.cut_off if cut else Verdict.no_answer))
        equal = compare_exactly(Answer.read(answer), wanted)
        if equal is None and self._reward not in _NUMERIC:
            return self._pool.submit(lambda: self._by_algebra(answer, label, cut))
        return _done(_grade(float(bool(equal)), cut, answer))

    def can_read(self, label: str) -> Future[bool]:
        """Whether the reward understands a label. Under `math`, any other is matched only by its own text."""
        wanted = Answer.read(label)
        if self._reward not in FINDERS or wanted.number is not None:
            return _done(True)
        if self._is_unusable(wanted) or len(label) > MAX_LENGTH:
            return _done(False)
        return _done(True) if wanted.is_words else self._pool.submit(lambda: self._parses(label))

    def _is_unusable(self, label: Answer) -> bool:
        if self._reward in _NUMERIC:
            return label.number is None
        braces = label.text.replace("\\{", "").replace("\\}", "")
        return label.is_blank or braces.count("{") != braces.count("}")

    def _parses(self, label: str) -> bool:
        try:
            return self._pool.call(None, label)
        except (TimeoutError, RuntimeError):
            return False

    def _by_algebra(self, answer: str, label: str, cut: bool) -> Grade:
        try:
            return _grade(float(self._pool.call(answer, label)), cut, answer)
        except TimeoutError:
            return Grade(0.0, Verdict.timeout, answer)
        except RuntimeError:
            return Grade(0.0, Verdict.error, answer)

    def _by_function(self, response: str, label: str, row: dict[str, Any], cut: bool) -> Grade:
        try:
            return _grade(self._pool.call(response, label, row), cut)
        except TimeoutError as error:
            warn(f"The reward {self._reward} gave {error}. The response scores 0 and counts as a timeout.")
            return Grade(0.0, Verdict.timeout)
        except RuntimeError as error:
            raise UserError(
                f"The reward {self._reward} failed on the label {label!r:.80}: {error}."
            ) from None


def resolve_reward(reward: str) -> str:
    """A built-in name, or a user's function by the whole path of its file."""
    if reward.lower() in FINDERS:
        return reward.lower()
    if ":" not in reward:
        raise UserError(f"There is no reward {reward!r}. Use {', '.join(FINDERS)}, or module:function.")
    return f"{function_file(reward)}:{reward.rpartition(':')[2]}"


def _grade(reward: float, cut: bool, answer: str | None = None) -> Grade:
    failure = Verdict.cut_off if cut else Verdict.wrong
    return Grade(reward, Verdict.correct if reward >= 1 else failure, answer)


def _done[T](result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
