"""Grading a file of responses that were sampled anywhere."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from milepost.data import Problem
from milepost.data.layouts import PROMPTS, read_label
from milepost.data.rows import Row, read_rows
from milepost.data.tasks import lettered
from milepost.errors import UserError
from milepost.grading import Grade, Grader
from milepost.grading.answers import ends_in_box, is_thinking
from milepost.recipe.rewards import MATHEMATICAL, REWARDS

AHEAD = 1024
"""How many responses are being graded while the first is waited for."""


def grade_file(path: Path, reward: str) -> Iterator[tuple[Row, Grade]]:
    """Yield each row with its grade.

    Each row has `response`, and `answer` or `label`. It may have `cut` and `opened_thinking`.
    """
    waiting: deque[tuple[Row, Future[Grade]]] = deque()
    with Grader(reward) as grader:
        for row in read_rows(path, lambda names: "response" in map(_plain, names)):
            if any(cell not in ("", None) for cell in row.cells.values()):
                waiting.append((row, _submit(grader, row, reward)))
            if len(waiting) > AHEAD:
                first, future = waiting.popleft()
                yield first, future.result()
        yield from ((row, future.result()) for row, future in waiting)


def _submit(grader: Grader, row: Row, reward: str) -> Future[Grade]:
    cells = {_plain(name): cell for name, cell in row.cells.items()}
    columns = [name for name in ("answer", "label") if name in cells]
    needs_label = reward in MATHEMATICAL or (len(columns) > 1 and reward not in REWARDS)
    if (needs_label and len(columns) != 1) or not isinstance(response := cells.get("response"), str):
        raise UserError(
            f"{row.place}: a row needs a response, as text, and either an answer or a label. "
            f"Its columns are: {', '.join(row.cells):.400}."
        )
    others = {name: cell for name, cell in row.cells.items() if _plain(name) not in ("response", *columns)}
    if reward == "choice":
        label, others["options"] = lettered(row)
        if not label:
            raise UserError(f"{row.place}: the row has no answer or label, as an option's letter or number.")
    elif columns and reward != "code":
        label = read_label(cells[columns[0]], row, tuple(columns), mathematical=reward in MATHEMATICAL)
    else:
        label = ""
    opened = _is_true(cells.get("opened_thinking"))
    unfinished = (reward != "code" and ends_in_box(response)) or is_thinking(response, opened)
    cut = _is_true(cells["cut"]) if "cut" in cells else unfinished
    asked = next((cells[name] for name in PROMPTS if isinstance(cells.get(name), str)), None)
    prompt = [{"role": "user", "content": asked}] if asked else []
    problem = Problem("", prompt, label, others, plain=isinstance(cells.get("prompt"), str))
    return grader.grade(problem.attempt([{"role": "assistant", "content": response}], cut, opened))


def _plain(name: str) -> str:
    return name.strip().lower()


def _is_true(cell: object) -> bool:
    return str(cell).strip().lower() in ("true", "1", "yes")
