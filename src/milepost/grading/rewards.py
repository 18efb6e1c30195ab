"""The kinds of reward. Each takes an attempt, and returns at once with the future of its grade."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

from milepost.console import warn
from milepost.errors import UserError
from milepost.grading import code, sandbox
from milepost.grading.answers import final_answer, is_thinking
from milepost.grading.choice import chosen
from milepost.grading.exact import MAX_LENGTH, Answer, compare_exactly
from milepost.grading.lanes import Lanes
from milepost.grading.pool import ALGEBRA, Pool
from milepost.grading.verdicts import Attempt, Grade, Verdict, graded
from milepost.recipe.rewards import Grading, Judging

ASYNC_CALLS = 512
JUDGE_CALLS = 32
_NUMERIC = ("last_number", "gsm8k")


class Reward(Protocol):
    def submit(self, attempt: Attempt) -> Future[Grade]: ...

    def load(self) -> None:
        """Find now what would fail at the first response."""
        return

    def can_read(self, label: str) -> Future[bool]:
        return done(True)

    def close(self) -> None:
        return


class Mathematical(Reward):
    """The final answer, exact comparisons, and only then algebra."""

    def __init__(self, name: str, settings: Grading) -> None:
        self.name, self.settings, self.pool = name, settings, Pool(ALGEBRA)

    def submit(self, attempt: Attempt) -> Future[Grade]:
        cut, wanted = attempt.cut, Answer.read(attempt.label)
        answer = final_answer(self.name, attempt.response, cut=cut, opened_thinking=attempt.opened_thinking)
        if self._is_unusable(wanted):
            return done(Grade(0.0, Verdict.error, answer))
        if answer is None:
            return _unanswered(attempt)
        equal = compare_exactly(Answer.read(answer), wanted)
        if equal is None and self.name not in _NUMERIC:
            return self.pool.submit(lambda: self._by_algebra(answer, attempt.label, cut))
        return done(graded(float(bool(equal)), cut, answer))

    def can_read(self, label: str) -> Future[bool]:
        """Say whether a label can be read. Under `math`, any other is matched only by its own text."""
        if (wanted := Answer.read(label)).number is not None:
            return done(True)
        if self._is_unusable(wanted) or len(label) > MAX_LENGTH:
            return done(False)
        return done(True) if wanted.is_words else self.pool.submit(lambda: self._parses(label))

    def close(self) -> None:
        self.pool.close()

    def _is_unusable(self, label: Answer) -> bool:
        if self.name in _NUMERIC:
            return label.number is None
        braces = label.text.replace("\\{", "").replace("\\}", "")
        return label.is_blank or braces.count("{") != braces.count("}")

    def _parses(self, label: str) -> bool:
        try:
            return self.pool.call(None, label)
        except (TimeoutError, RuntimeError):
            return False

    def _by_algebra(self, answer: str, label: str, cut: bool) -> Grade:
        try:
            return graded(float(self.pool.call(answer, label)), cut, answer)
        except TimeoutError:
            return Grade(0.0, Verdict.timeout, answer, left_out=self.settings.on_timeout == "leave_out")
        except RuntimeError:
            return Grade(0.0, Verdict.error, answer)


class Choice(Reward):
    def submit(self, attempt: Attempt) -> Future[Grade]:
        options = attempt.row.get("options")
        if is_thinking(attempt.response, attempt.opened_thinking) or not (
            letters := chosen(attempt.response, options if isinstance(options, list) else ())
        ):
            return _unanswered(attempt)
        return done(graded(float(letters == attempt.label), attempt.cut, letters))


class Code(Reward):
    def __init__(self, settings: Grading) -> None:
        self.settings = settings
        self.threads = ThreadPoolExecutor(settings.concurrency or len(os.sched_getaffinity(0)))

    def load(self) -> None:
        if self.settings.sandbox:
            sandbox.require()

    def submit(self, attempt: Attempt) -> Future[Grade]:
        if is_thinking(attempt.response, attempt.opened_thinking) or not (
            blocks := code.find_programs(attempt.response)
        ):
            return _unanswered(attempt)
        return self.threads.submit(self._grade, blocks, attempt)

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)

    def _grade(self, blocks: list[str], attempt: Attempt) -> Grade:
        """Run the tests. A program that runs out of time is the model's fault, so it is never left out."""
        self.load()
        if (tests := code.Tests.of(attempt.row)) is None:
            raise UserError(f"The reward `code` finds no tests in the columns {', '.join(attempt.row):.300}.")
        program = code.choose_program(blocks, tests)
        verdict = code.run_tests(program, tests, self.settings.code_seconds, self.settings.sandbox)
        return (
            Grade(0.0, verdict)
            if verdict is Verdict.timeout
            else graded(float(verdict is Verdict.correct), attempt.cut)
        )


class Judged(Reward):
    def __init__(self, settings: Grading, judging: Judging, rubric: str | None, folder: Path | None) -> None:
        from milepost.grading.judge import Judge

        cache = folder and folder / "verdicts.jsonl"
        self.judge = Judge(judging, rubric or judging.rubric or "", settings.timeout_seconds or 600, cache)
        self.threads = ThreadPoolExecutor(settings.concurrency or JUDGE_CALLS)

    def submit(self, attempt: Attempt) -> Future[Grade]:
        return self.threads.submit(self._grade, attempt)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.judge.close()

    def _grade(self, attempt: Attempt) -> Grade:
        score = self.judge.score(attempt)
        return Grade(0.0, Verdict.error, left_out=True) if score is None else graded(score, attempt.cut)


class Function(Reward):
    """A user's function, in worker processes. A plain one takes a sample at a time, and an async one a batch."""

    def __init__(self, spec: str, settings: Grading) -> None:
        self.spec, self.settings, self.lock = spec, settings, threading.Lock()
        self.pool = Pool(spec, settings.concurrency, settings)
        self.lanes: Lanes | None = None

    def load(self) -> None:
        with self.lock:
            if self.lanes is None:
                size = 1
                if self.pool.submit(self.pool.start).result():
                    self.pool.close()
                    calls = self.settings.concurrency or ASYNC_CALLS
                    self.pool, size = (
                        Pool(self.spec, workers := min(2, calls), self.settings),
                        calls // workers,
                    )
                self.lanes = Lanes(self.pool.submit, self._grade, size)

    def submit(self, attempt: Attempt) -> Future[Grade]:
        try:
            self.load()
        except UserError as error:
            (failed := Future[Grade]()).set_exception(error)
            return failed
        assert self.lanes
        return self.lanes.submit(attempt)

    def close(self) -> None:
        self.pool.close()

    def _grade(self, attempts: list[Attempt]) -> list[Any]:
        try:
            results = self.pool.call(attempts)
        except TimeoutError as error:
            results = [error] * len(attempts)
        except RuntimeError as error:
            raise UserError(
                f"The reward {self.spec} failed on the label {attempts[0].label!r:.80}: {error}."
            ) from None
        leave = self.settings.on_timeout == "leave_out"
        for late in [result for result in results if isinstance(result, TimeoutError)][:1]:
            fate = "is left out" if leave else "scores 0"
            warn(f"The reward {self.spec} gave {late}. The response {fate} and counts as a timeout.")
        return [
            Grade(0.0, Verdict.timeout, left_out=leave) if isinstance(r, TimeoutError) else r for r in results
        ]


def done[T](result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def _unanswered(attempt: Attempt) -> Future[Grade]:
    return done(Grade(0.0, Verdict.cut_off if attempt.cut else Verdict.no_answer))
