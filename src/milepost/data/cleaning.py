"""From rows to distinct problems, noting each thing that is wrong on the way."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from milepost.console import warn
from milepost.data.chat import Chat
from milepost.data.findings import Findings
from milepost.data.instructions import asks_for_marker, pose
from milepost.data.layouts import Layout, is_prepared, read_label, read_prompt
from milepost.data.problems import Messages, Problem
from milepost.data.rows import Row
from milepost.data.tasks import posed
from milepost.errors import UserError
from milepost.grading import Grader
from milepost.grading.exact import Answer
from milepost.recipe import Data, Prompt
from milepost.recipe.problems import GENERATED
from milepost.recipe.rewards import MATHEMATICAL, REWARDS, UNGRADED, Grading, Rewards, task_of, uses
from milepost.store import hash_json

# What remains of \frac, \boxed, \times, \right and the like once their backslash was read as an escape.
_CORRUPT = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffd\ud800-\udfff][a-z]{0,6}|\r[a-z]{1,6}"
    r"|\t(?:imes|ext|heta|riangle|frac|an|o|au)(?:bf|it)?\b"
)
_NUMBERING = re.compile(r"(?:\w*_)?(?:u?u?id|index|idx)|unnamed: 0", re.IGNORECASE)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass
class _Entry:
    problem: Problem
    row: Row
    whole: str = ""
    """A hash of its exact prompt and its other columns, where those count."""
    rivals: dict[str, int] = field(default_factory=dict)
    """Other labels given to the same prompt, each with its first row."""


def clean(
    rows: Iterable[Row],
    data: Data,
    prompt: Prompt,
    reward: Rewards,
    chat: Chat | None,
    findings: Findings,
    max_tokens: int = 0,
    playing: bool = False,
    grading: Grading | None = None,
) -> list[Problem]:
    """Return the distinct problems. Memory grows with those, not with the rows.

    `playing` says that an environment reads them. It needs no label, and may pose many games with one prompt, so
    then a problem is its whole row. With a recipe's `grading`, and no environment, a user's reward is tried.
    """
    entries, task = [], task_of(reward)
    rows, data = posed(rows, data, task)
    for entry in _distinct(rows, data, prompt, reward, findings, playing):
        if entry.rivals:
            rivals = ", ".join(f"{label:.40} at {entry.row.unit} {at}" for label, at in entry.rivals.items())
            findings.add("conflict", entry.row, f"{entry.problem.label:.40}, but {rivals:.200}")
        elif chat is None or _fits(entry, data, chat, findings, max_tokens):
            entries.append(entry)
    # The built-in problems ask for one number, which `math` finds without a marker.
    needs_marker = not playing and not (task == "math" and data.source in GENERATED)
    _inspect(entries, task, findings, needs_marker)
    if reward != UNGRADED:
        _try_rewards(entries, reward, grading or Grading(), findings, call=bool(grading) and not playing)
    problems = [entry.problem for entry in entries]
    return _plain_integers(problems) if task in MATHEMATICAL and not playing else problems


def _distinct(
    rows: Iterable[Row], data: Data, prompt: Prompt, reward: Rewards, findings: Findings, playing: bool
) -> Iterable[_Entry]:
    """Merge the rows that are one problem.

    A maths problem is its words. To any other reward, spacing and the other columns may matter too. Where nothing is
    graded or played, a problem is its prompt, and no label is read.
    """
    entries: dict[str, _Entry] = {}
    repeats: dict[int, _Entry] = {}
    task, has_function = task_of(reward), any(use not in (*REWARDS, UNGRADED) for use in uses(reward))
    prompts_only = reward == UNGRADED and not playing
    mathematical, own = task in MATHEMATICAL, task == "judge" or task not in REWARDS
    for row, layout, cells, labelled in _laid_out(rows, data, findings, playing or own, prompts_only):
        state = json.dumps(layout.others(row), sort_keys=True, default=str) if playing else ""
        state = state or (
            "" if mathematical or task == "choice" or prompts_only else _state(layout.others(row))
        )
        # DAPO-Math has each row 100 times, so a plain repeat is known before any work is done on it.
        written = hash((repr(cells), getattr(cells[1], "text", None), state))
        if (entry := repeats.get(written)) is None:
            messages = read_prompt(cells[0], row)
            label = read_label(cells[1], row, layout.label, mathematical=mathematical)
            if not messages or (labelled and not label):
                findings.add("empty", row, "no label" if messages else "no prompt")
                continue
            messages = [_encodable(message) for message in pose(messages, prompt)]
            key = hash_json([_identify(messages), label, state])[:16] if playing else _identify(messages)
            whole = hash_json([messages, state])[:16] if state and not playing else ""
            if key in entries and entries[key].whole != whole:
                key = whole
            plain = (is_prepared(row) and row.cells.get("plain") is True) or (
                has_function
                and layout.prompt == ("prompt",)
                and isinstance(cells[0], str)
                and cells[0].lstrip()[:2] != "[{"
            )
            problem = Problem(key, messages, label, layout.others(row), plain=plain)
            entry = entries.setdefault(problem.id, _Entry(problem, row._replace(cells={}), whole))
            if not _same_label(label, entry.problem.label, mathematical):
                entry.rivals.setdefault(label, row.number)
                continue
            repeats[written] = entry
            if entry.problem is problem:
                continue
        findings.add("duplicate", row, f"of {entry.row.unit} {entry.row.number}")
    return entries.values()


def _state(cells: dict[str, Any]) -> str:
    """Return a row's other columns as text, but for those that only number it."""

    def kept(value: Any) -> Any:
        is_table = isinstance(value, dict)
        return (
            {k: kept(v) for k, v in value.items() if not _NUMBERING.fullmatch(str(k))} if is_table else value
        )

    return json.dumps(kept(cells), sort_keys=True, default=str)


def _laid_out(
    rows: Iterable[Row], data: Data, findings: Findings, label_optional: bool, prompts_only: bool
) -> Iterator[tuple[Row, Layout, tuple[object, object], bool]]:
    """Yield each row with its layout, its prompt and label, and whether the source has labels."""
    layout, lacking = None, dict[str, None]()
    for row in rows:
        if not row.cells:
            findings.add("empty", row)
            continue
        try:
            layout = layout or Layout.of(row, data, labelled=not prompts_only)
        except UserError:
            lacking = {"label": None}
            if not label_optional or not (layout := _layout(row._replace(cells=lacking | row.cells), data)):
                raise
            warn(f"{data.source} has no column of labels, so every label is empty.")
        try:
            cells = layout.cells(row._replace(cells=lacking | row.cells) if lacking else row)
        except (KeyError, AttributeError):
            wanted = " and ".join(".".join(column) for column in (layout.prompt, layout.label) if column)
            raise UserError(
                f"{row.place}: the rows before this one have {wanted}, "
                f"but its columns are: {', '.join(row.cells):.400}."
            ) from None
        yield row, layout, cells, not (lacking or prompts_only)


def _layout(row: Row, data: Data) -> Layout | None:
    try:
        return Layout.of(row, data)
    except UserError:
        return None


def _encodable(message: dict[str, str]) -> dict[str, str]:
    """Replace any half of a surrogate pair, which is valid in JSON but which no tokenizer takes."""
    return message | {"content": _SURROGATE.sub("\ufffd", message["content"])}


def _identify(messages: Messages) -> str:
    return hash_json([(message["role"], message["content"].split()) for message in messages])[:16]


def _same_label(one: str, other: str, mathematical: bool) -> bool:
    return one == other or (mathematical and Answer.read(one).key == Answer.read(other).key)


def _fits(entry: _Entry, data: Data, chat: Chat, findings: Findings, max_tokens: int) -> bool:
    if not (
        limit := min(filter(None, (data.max_prompt_tokens, chat.context and chat.context - 1)), default=0)
    ):
        return True
    if (tokens := chat.count(entry.problem, limit)) <= limit:
        if chat.context and tokens + max_tokens > chat.context:
            findings.add("shortened", entry.row, f"{chat.context - tokens:,} tokens are left")
        return True
    size = f"{'at least ' * (tokens > 2 * limit + 1000)}{tokens:,} tokens"
    if data.too_long == "error":
        raise UserError(
            f"{entry.row.place}: the prompt has {size}, and the limit is {limit:,}. "
            "Raise max_prompt_tokens if the model has room, or set too_long: drop."
        )
    findings.add("too_long", entry.row, size)
    return False


def _inspect(entries: list[_Entry], reward: str, findings: Findings, needs_marker: bool) -> None:
    with Grader(reward if reward in MATHEMATICAL else "choice") as grader:
        readable = {label: grader.can_read(label) for label in {entry.problem.label for entry in entries}}
        for entry in entries:
            problem = entry.problem
            text = " ".join([*(message["content"] for message in problem.prompt), problem.label])
            if reward != "code" and (corrupt := _CORRUPT.search(text)):
                findings.add("corrupt", entry.row, ascii(corrupt[0]))
            if problem.label and not readable[problem.label].result():
                findings.add("unreadable_label", entry.row, f"{problem.label!r:.60}")
            if needs_marker and not asks_for_marker(problem.prompt, reward):
                findings.add("no_instruction", entry.row)


def _try_rewards(
    entries: list[_Entry], reward: Rewards, grading: Grading, findings: Findings, call: bool
) -> None:
    """Run each programming problem's own solution. Load a user's function and, with `call`, call it once."""
    for use in (use for use in uses(reward) if use == "code" or use not in REWARDS):
        with Grader(use, grading) as grader:
            grader.load()
            if use == "code":
                solved = [(entry, entry.problem.row.get("tests", {}).get("solution")) for entry in entries]
                said = [(entry, f"```python\n{solution}\n```") for entry, solution in solved if solution]
            else:
                said = [
                    (entry, f"The answer is \\boxed{{{entry.problem.label}}}.") for entry in entries[:call]
                ]
            attempts = (
                e.problem.attempt([{"role": "assistant", "content": text}], False, False) for e, text in said
            )
            for (entry, _), future in zip(said, list(map(grader.grade, attempts)), strict=True):
                if not (grade := future.result()).reward and use == "code":
                    findings.add("failing_solution", entry.row, grade.verdict)


def _plain_integers(problems: list[Problem]) -> list[Problem]:
    """Write the labels plainly if all are whole numbers. Copies of AIME have 025 or 25.0."""
    labels = [Answer.read(problem.label) for problem in problems]
    if all(x.number is not None and x.number.denominator == 1 and x.unit in ("", "degree") for x in labels):
        return [replace(problem, label=label.key) for problem, label in zip(problems, labels, strict=True)]
    return problems
