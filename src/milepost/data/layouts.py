"""Which columns hold the prompt and the label, and what their cells say."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

from milepost.data.problems import Messages
from milepost.data.rows import TABLES, Row, Single, Written, file_kind
from milepost.errors import UserError
from milepost.grading.answers import last_boxes
from milepost.recipe import Data

type Column = tuple[str, ...]
"""A column's name, then the keys that reach into it."""

PROMPTS = ("prompt", "problem", "question", "messages")
LABELS = ("label", "answer", "reward_model.ground_truth", "ground_truth", "final_answer", "expected_answer")
SOLUTION = "solution"
"""The label's column when there is no other. MATH gives its answers only there, in a box."""

_EXACT_BELOW: dict[type, int] = {Single: 2**24, float: 2**53}
_MISSING = re.compile(r"#?N/A|n/a|NA|NaN|nan|null|NULL|#[A-Z/0]+[!?]|-|\?")
_TOTAL = re.compile(r"\s*(?:grand |sub)?(?:totals?|sum):?\s*", re.IGNORECASE)
_SHORTENED = re.compile(r"-?\d\.(?P<places>\d{4,})[eE]\+(?P<exponent>[1-9]\d)")
"""How a spreadsheet saves a long number that does not fit its column."""
_TEMPLATED = re.compile(
    r"<[|\uff5c][^>\s]{1,40}[|\uff5c]>|(?:<s> ?)?\[INST\]|\[gMASK\]|<bos>|<start_of_turn>"
)
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']""")


@dataclass(frozen=True)
class Layout:
    prompt: Column
    label: Column
    """Empty if no label is read."""
    twins: tuple[Column, ...] = ()
    """Other columns that could be the prompt, and must equal it in every row."""

    @classmethod
    def of(cls, row: Row, data: Data, *, labelled: bool = True) -> Self:
        columns = _columns(row.cells)
        labels = LABELS if any(plain_name(".".join(column)) in LABELS for column in columns) else (SOLUTION,)
        usual = [
            column for column in columns if plain_name(".".join(column)) in PROMPTS and not data.prompt_column
        ]
        are_equal = len(usual) > 1 and all(row.cells[each[0]] == row.cells[usual[0][0]] for each in usual)
        twins = tuple(usual[1:]) if are_equal else ()
        columns = [column for column in columns if column not in twins]
        return cls(
            _choose(row, columns, "prompt", (data.prompt_column,) if data.prompt_column else PROMPTS),
            _choose(row, columns, "label", (data.label_column,) if data.label_column else labels)
            if labelled
            else (),
            twins,
        )

    def cells(self, row: Row) -> tuple[Any, Any]:
        """Return the prompt's cell and the label's. Raise KeyError if the row has other columns."""
        label = row.cells[self.label[0]] if self.label else None
        for key in self.label[1:]:
            label = (label or {}).get(key)
        prompt = row.cells[self.prompt[0]]
        for key in self.prompt[1:]:
            prompt = (prompt or {}).get(key)
        for twin in (twin for twin in self.twins if row.cells.get(twin[0]) != prompt):
            _choose(row, [self.prompt, twin], "prompt", PROMPTS)
        return prompt, label

    def others(self, row: Row) -> dict[str, Any]:
        if is_prepared(row):
            return row.cells["row"]
        return {name: cell for name, cell in row.cells.items() if (name,) not in (self.prompt, self.label)}


def is_prepared(row: Row) -> bool:
    names = row.cells.keys() - {"source", "plain"}
    return names == {"id", "prompt", "label", "row"} and isinstance(row.cells["row"], dict)


def is_header(names: list[str], data: Data) -> bool:
    wanted = (plain_name(data.prompt_column),) if data.prompt_column else (*PROMPTS, "test_list")
    return sum(map(bool, names)) > 1 and any(plain_name(name) in wanted for name in names)


def read_prompt(cell: Any, row: Row) -> Messages:
    """Return the chat messages of a cell. No messages if it is blank, or heads a spreadsheet's row of totals."""
    if isinstance(cell, str) and _CHAT_AS_TEXT.match(cell):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
        if isinstance(cell, str):
            raise UserError(f"{row.place}: the prompt looks like chat messages, but is not valid JSON.")
    if not cell or (isinstance(cell, float) and math.isnan(cell)) or _TOTAL.fullmatch(str(cell)):
        return []
    listed = [{"role": "user", "content": cell}] if isinstance(cell, str) else cell
    try:
        messages = [
            {key: value for key, value in message.items() if value is not None}
            | {"role": message["role"].strip().lower(), "content": _trim(_text(message["content"] or ""))}
            for message in listed
        ]
    except (AttributeError, KeyError, TypeError):
        raise UserError(
            f"{row.place}: a prompt is text, or a list of messages with role and content, not {cell!r:.60}."
        ) from None
    if templated := next(filter(None, (_TEMPLATED.match(message["content"]) for message in messages)), None):
        raise UserError(
            f"{row.place}: the prompt begins with {templated[0]}, so it has been through a chat template and would go "
            "through it twice. Give the plain text, or messages."
        )
    if messages[-1]["role"] == "assistant":
        raise UserError(
            f"{row.place}: the prompt ends with an assistant's message, which gives the answer away."
        )
    return messages if any(message["role"] == "user" and message["content"] for message in messages) else []


def read_label(cell: Any, row: Row, column: Column, *, mathematical: bool) -> str:
    """Return a label with all its digits. For a user's reward, which is not `mathematical`, text stays as it is."""
    if isinstance(cell, str) and mathematical and cell.startswith('["'):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    match cell:
        case None:
            return ""
        case str():
            return _final_answer(_trim(cell), row, column) if mathematical else _trim(cell)
        case float() | Decimal():
            return _digits(cell, row)
        case int():
            return str(cell)
        case list() | dict() if not mathematical:
            return json.dumps(cell, default=str)
        case [str() | int() | float() as only]:
            return read_label(only, row, column, mathematical=True)
    raise UserError(f"{row.place}: the label is {cell!r:.60}, but should be one number or one text.")


def marked_answer(text: str) -> str | None:
    """Return the answer of a worked solution: the line that ends it after ####, or what it boxes."""
    _, marker, rest = text.rpartition("####")
    if marker and "\n" not in (rest := rest.strip()):
        return last_boxes(rest) or re.sub(r"(?<=\d),(?=\d{3}\b)", "", rest)
    return last_boxes(text)


def _final_answer(text: str, row: Row, column: Column) -> str:
    if _MISSING.fullmatch(text):
        return ""
    if (marked := marked_answer(text)) is not None:
        return marked
    if plain_name(column[-1]) == SOLUTION and len(text.split()) > 10:
        return ""  # A worked solution that does not mark its answer.
    if row.decimal_comma and re.fullmatch(r"-?[\d.]+,\d+", text):
        raise UserError(
            f"{row.place}: in a file with semicolons the label {text} could be a decimal or a list. "
            "Write a decimal with a point, and a list with a space after each comma."
        )
    if row.decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2}(?:\.\d{3})+", text):
        raise UserError(
            f"{row.place}: in a file with semicolons the point in {text} could mark thousands or decimals. "
            "Write thousands with no mark, and end such a decimal with one more 0."
        )
    shortened = _SHORTENED.fullmatch(text)
    if shortened and len(shortened["places"]) < int(shortened["exponent"]) and _is_table(row):
        raise UserError(
            f"{row.place}: the label {text} has lost digits in a spreadsheet. Save the column as text. "
            "If the label is exact, write its power as \\times 10^{n}."
        )
    return text


def _is_table(row: Row) -> bool:
    return file_kind(Path(row.file)) in TABLES


def _digits(cell: float | Decimal, row: Row) -> str:
    number = Decimal(cell.text if isinstance(cell, Written) else str(cell))
    if number.is_nan():
        return ""
    if abs(number.adjusted()) > 999 or abs(number) >= _EXACT_BELOW.get(type(cell), math.inf):
        raise UserError(f"{row.place}: the label {cell} has lost digits as a float. Store labels as text.")
    return f"{number.to_integral() if number == number.to_integral() else number:f}"


def _text(content: Any) -> str:
    """Return a message's text, which may be a list of parts. An image among them raises KeyError."""
    return "".join(part["text"] + "" for part in content) if isinstance(content, list) else content


def _trim(text: str) -> str:
    """Strip white space, but not a leading form feed or tab: that is what is left of \frac or \text."""
    return re.sub(r"^[ \n\xa0]+|^\t+(?![a-z])", "", text.replace("\r\n", "\n")).rstrip()


def _columns(cells: dict[str, Any]) -> list[Column]:
    inner = [(name, key) for name, cell in cells.items() if isinstance(cell, dict) for key in cell]
    return [*((name,) for name in cells), *inner]


def _choose(row: Row, columns: list[Column], role: str, names: tuple[str, ...]) -> Column:
    exact = [column for column in columns if (".".join(column),) == names]
    found = exact or [column for column in columns if plain_name(".".join(column)) in map(plain_name, names)]
    if len(found) == 1:
        return found[0]
    either = " or ".join(".".join(column) for column in found)
    fault = f"the {role} could be {either}" if found else f"no column holds the {role}"
    listed = ", ".join(f"{'.'.join(column):.40}" for column in columns[:40])
    raise UserError(
        f"{row.place}: {fault}. The columns are: {listed}. "
        f"Name the right one as {role}_column in the recipe, or with --{role}-column."
    )


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())
