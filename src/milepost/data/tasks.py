"""The layouts of multiple-choice and programming sets, turned into rows with a prompt and a label."""

import random
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from string import ascii_uppercase
from typing import Any

from milepost.data.layouts import is_prepared, plain_name, read_prompt
from milepost.data.rows import Row
from milepost.errors import UserError
from milepost.grading.code import Tests, decoded
from milepost.recipe import Data

ALWAYS_FIRST = 10
"""With this many rows whose right option is the first, and no other, the set is taken to be written so."""
QUESTIONS = ("question", "problem", "prompt", "text", "query", "description")

_ASK = {
    "choice": 'Choose one option, and end with "The answer is (X)", where X is its letter.',
    "math": "Put the letter of the right option in \\boxed{}.",
    "code": "Answer with the whole program, in one ```python block.",
}
_LABELS = ("answer", "label", "answerkey", "answer_key", "answer_index", "correct", "target")


def posed(rows: Iterable[Row], data: Data, reward: str) -> tuple[Iterable[Row], Data]:
    """Return the rows as the reward needs them, and the settings by which they are then read."""
    rows = iter(rows)
    head = [row for row in (next(rows, None),) if row]
    rows = chain(head, rows)
    if head and is_prepared(head[0]):
        return rows, data
    filled = (row for row in rows if any(cell not in ("", None) for cell in row.cells.values()))
    if reward == "code":
        return (_program(row, data) for row in filled), _own_columns(data)
    if reward == "choice":
        return _choices(list(filled), data, _ASK[reward]), _own_columns(data)
    if reward in ("math", "deepscaler") and head and _is_choice(head[0], data):
        return _choices(list(filled), data, _ASK["math"]), _own_columns(data)
    return rows, data


def lettered(row: Row) -> tuple[str, list[str]]:
    """Return the right option's letter, and the options."""
    return _letter(row, None), _options(row)


def _label(row: Row, column: str | None) -> str:
    cells, names = _cells(row), (plain_name(column),) if column else _LABELS
    label = next((cells[name] for name in names if cells.get(name) not in (None, "")), "")
    return re.sub(
        r"(?<=\d)\.0$", "", str(label[0] if isinstance(label, list) and len(label) == 1 else label).strip()
    )


def _letter(row: Row, column: str | None) -> str:
    """Return the right option's letter, or nothing if the row has no label."""
    text, options, choices = _label(row, column), _options(row), decoded(_cells(row).get("choices"))
    if isinstance(choices, dict) and text in (own := list(map(str, choices.get("label") or choices))):
        return ascii_uppercase[own.index(text)]  # Some of ARC's rows count from 1.
    letters = ascii_uppercase[: len(options) or None]
    if not text or (len(bare := text.strip("().").upper()) == 1 and bare in letters):
        return text.strip("().").upper()
    if text.isdecimal() and int(text) < len(letters):
        return letters[int(text)]
    if options.count(text) == 1 and not (text.isdecimal() and int(text) == len(options)):
        return letters[options.index(text)]
    raise UserError(
        f"{row.place}: the label {text:.60} is none of the {len(options)} options. "
        "Give the right one's letter, or its number counted from 0."
    )


def _is_choice(row: Row, data: Data) -> bool:
    """Say whether a row is a multiple-choice question.

    In a maths set, columns called a and b may be operands, so there the label must be a letter.
    """
    cells = _cells(row)
    listed = cells.keys() & {"choices", "options"} or _label(row, data.label_column).strip("()").isalpha()
    try:
        return len(_options(row)) > 1 and bool(
            cells.get("correct_answer") or (listed and _letter(row, data.label_column))
        )
    except UserError:
        return False


def _letters(rows: list[Row], column: str | None) -> list[str]:
    """Return each label as its option's letter.

    A label such as 2 counts the options, unless the set as a whole shows that labels are their text.
    """
    pairs = [(_label(row, column), _options(row)) for row in rows]
    if all(options.count(label) == 1 for label, options in pairs if label) and any(
        len(label) > 1 or (label.isdecimal() and int(label) > len(options)) for label, options in pairs
    ):
        return [label and chr(ord("A") + options.index(label)) for label, options in pairs]
    return ["A" if _cells(row).get("incorrect_answer_1") else _letter(row, column) for row in rows]


def _choices(rows: list[Row], data: Data, ask: str) -> Iterator[Row]:
    labels = _letters(rows, data.label_column)
    always_first = len(rows) >= ALWAYS_FIRST and set(labels) <= {"A", ""}
    for row, label in zip(rows, labels, strict=True):
        cells, options, question = _cells(row), _options(row), _question(row, data)
        if not 1 < len(options) <= len(ascii_uppercase):
            raise UserError(
                f"{row.place}: a problem needs 2 to 26 options, as `choices`, `options` or columns A, B and so on. "
                f"The columns are: {', '.join(row.cells):.400}."
            )
        *earlier, last = read_prompt(question, row) or [{"content": ""}]
        is_listed = all(
            re.search(rf"\b{letter}[).:] *{re.escape(option)}", last["content"])
            for letter, option in zip(ascii_uppercase, options, strict=False)
        )
        if label and not is_listed and (always_first or cells.get("incorrect_answer_1")):
            # By the question alone, so that runs with other seeds have the same problems.
            draw = random.Random(" ".join(str(question).split()))
            order = sorted(range(len(options)), key=lambda _: draw.random())
            options, label = [options[index] for index in order], ascii_uppercase[order.index(0)]
        listed = "\n".join(
            f"({letter}) {option}" for letter, option in zip(ascii_uppercase, options, strict=False)
        )
        parts = (cells.get("passage"), last["content"], "" if is_listed else listed, ask)
        text = "\n\n".join(str(part).strip() for part in parts if part)
        yield _with(
            row, [*earlier, last | {"content": text}] if last["content"] else "", label, options=options
        )


def _options(row: Row) -> list[str]:
    cells = _cells(row)
    found = decoded(cells.get("choices") or cells.get("options"))
    if cells.get("incorrect_answer_1"):
        found = [
            cells.get("correct_answer"),
            *(cells[key] for key in sorted(cells) if re.fullmatch(r"incorrect_answer_\d", key)),
        ]
    elif isinstance(found, dict):
        found = found.get("text") or list(found.values())
    elif not found:
        found = [cells.get(letter, cells.get(f"option_{letter}")) for letter in ascii_uppercase.lower()]
        found = found[: next((place for place, option in enumerate(found) if option in (None, "")), None)]
    options = (
        [str(option).replace("\r\n", "\n").strip() for option in found] if isinstance(found, list) else []
    )
    marks = [
        re.match(rf"\(?{letter} ?[.):]\s*", option)
        for letter, option in zip(ascii_uppercase, options, strict=False)
    ]
    if all(marks) and len(marks) == len(options):
        return [option[mark.end() :] for option, mark in zip(options, marks, strict=True) if mark]
    return options


def _program(row: Row, data: Data) -> Row:
    if (tests := Tests.of(row.cells)) is None:
        raise UserError(
            f"{row.place}: there are no tests, as HumanEval's `test` and `entry_point`, MBPP's `test_list`, or "
            f"`inputs` and `outputs` under `input_output`. The columns are: {', '.join(row.cells):.400}."
        )
    prompt = _question(row, data)
    if isinstance(prompt, str) and prompt.strip():
        if tests.head:
            prompt = f"Complete this function:\n\n```python\n{tests.head.strip()}\n```"
        elif tests.checks:
            prompt += f"\nIt should pass tests such as this one:\n\n{decoded(_cells(row)['test_list'])[0]}"
        else:
            prompt += "\n\nRead standard input, and write to standard output."
        prompt += f"\n\n{_ASK['code']}"
    label = ", ".join(tests.names) or f"{len(tests.cases)} cases"
    small = {name: cell for name, cell in row.cells.items() if len(str(cell)) < 100}
    return _with(row._replace(cells=small), prompt, label, tests=vars(tests))


def _question(row: Row, data: Data) -> Any:
    cells = _cells(row)
    if isinstance(request := decoded(cells.get("responses_create_params")), dict) and not data.prompt_column:
        return request.get("input")
    if names := [
        name
        for name in ((plain_name(data.prompt_column),) if data.prompt_column else QUESTIONS)
        if name in cells
    ]:
        return cells[names[0]]
    raise UserError(
        f"{row.place}: no column holds the prompt. The columns are: {', '.join(row.cells):.400}. "
        "Name the right one as prompt_column in the recipe, or with --prompt-column."
    )


def _with(row: Row, prompt: Any, label: str, **further: Any) -> Row:
    return row._replace(cells=row.cells | further | {"posed prompt": prompt, "posed label": label})


def _own_columns(data: Data) -> Data:
    return data.model_copy(update={"prompt_column": "posed prompt", "label_column": "posed label"})


def _cells(row: Row) -> dict[str, Any]:
    return {plain_name(name): cell for name, cell in row.cells.items()}
