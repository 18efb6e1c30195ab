"""What preparing a data set found wrong with it: all of it counted, and the first of each kind listed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.data.rows import Row

LISTED = 1000

KINDS = {
    "empty": "Rows with no prompt or no label, dropped",
    "duplicate": "Repeats of an earlier row, dropped",
    "conflict": "Prompts with different labels, dropped",
    "too_long": "Prompts over the length limit, dropped",
    "shortened": "Prompts that leave less than max_tokens of the context for their response, kept",
    "corrupt": "Problems with corrupt text, kept",
    "unreadable_label": "Labels that the reward cannot parse, kept",
    "failing_solution": "Problems whose own solution fails their tests, kept",
    "no_instruction": "Prompts that do not say how to mark the answer (set prompt.instruction), kept",
    "empty_chat": "Chats with no question, or with no answer to train on, dropped",
    "long_chat": "Chats longer than chats.length, dropped",
    "marker": "Chats with one of the template's special tokens in their text, dropped",
    "refused": "Chats that the template cannot render, dropped",
    "lost_reasoning": "Chats from which the template leaves out some reasoning, kept",
}


class Findings:
    def __init__(self) -> None:
        self.kinds: dict[str, dict[str, Any]] = {}

    def add(self, kind: str, row: Row, note: str = "") -> None:
        finding = self.kinds.setdefault(kind, {"count": 0, "rows": []})
        finding["count"] += 1
        if finding["count"] <= LISTED:
            finding["rows"].append({"file": Path(row.file).name, row.unit: row.number, "note": note})


def place(entry: dict[str, Any]) -> str:
    return f"line {entry['line']}" if "line" in entry else f"row {entry['row']}"


def describe(kinds: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield one sentence for each kind of finding."""
    for kind, finding in kinds.items():
        shown = [place(row) + (f" ({row['note']})" if row["note"] else "") for row in finding["rows"][:3]]
        more = ", and more" if finding["count"] > len(shown) else ""
        yield f"{KINDS[kind]}: {finding['count']:,}, at {', '.join(shown)}{more}."
