"""The `code` reward: a response's program against its problem's tests."""

import ast
import builtins
import json
import os
import re
import sys
import textwrap
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self

from milepost.grading import sandbox
from milepost.grading.verdicts import Verdict

_READS = r"^[^#\n]*(?:\binput\(|\bstdin\b|\b(?:open|read)\(0)"
_PASSED = 42
_CASES = ("verifier_metadata.unit_tests", "unit_tests", "input_output", "reward_model.ground_truth", "tests")


@dataclass(frozen=True)
class Tests:
    """Either code that calls the model's functions, or pairs of standard input and output."""

    checks: str = ""
    names: list[str] = field(default_factory=list)
    """What `checks` takes from the model's code."""
    head: str = ""
    """The start of the program, which the problem gives."""
    cases: list[tuple[str, str]] = field(default_factory=list)
    solution: str | None = None
    """The problem's own."""

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self | None:
        """Read a row of HumanEval, of MBPP or with inputs and outputs, or a prepared one."""
        cells = {name.strip().lower(): decoded(cell) for name, cell in row.items()}
        if isinstance(prepared := cells.get("tests"), dict) and prepared.keys() == vars(cls()).keys():
            return cls(**prepared)
        if cells.get("entry_point") and cells.get("test"):
            name, head, body = (
                cells["entry_point"],
                str(cells.get("prompt") or ""),
                cells.get("canonical_solution"),
            )
            if not str(name).isidentifier():
                return None
            head = head if _parsed(head) else ""  # The prompt may be words.
            return cls(f"{cells['test']}\ncheck({name})", [name], head, solution=body and head + body)
        if isinstance(asserts := cells.get("test_list"), list) and asserts:
            setup = [*(cells.get("test_imports") or ()), cells.get("test_setup_code") or ""]
            checks = "\n".join([*setup, *asserts]).replace("\r", "")
            return cls(*_with_names(checks, cells.get("code") or ""), solution=cells.get("code"))
        for path in _CASES:
            outer, _, inner = path.partition(".")
            found = (
                decoded(cell.get(inner))
                if inner and isinstance(cell := cells.get(outer), dict)
                else cells.get(path)
            )
            if isinstance(found, dict) and not found.get("fn_name") and found.get("inputs"):
                pairs = zip(found["inputs"], found.get("outputs") or (), strict=False)
                cases = [(_lines(given), _lines(wanted)) for given, wanted in pairs]
                own = cells.get("solutions") or [cells.get("solution")]
                return cls(cases=cases, solution=own[0]) if len(cases) == len(found["inputs"]) else None
        return None


def find_programs(response: str) -> list[str]:
    """Return the fenced blocks of Python or, with no fence, the whole text."""
    text = response.rpartition("</think>")[2].replace("\r\n", "\n")
    if "```" not in text:
        return [text] if text.strip() else []
    blocks, kind, margin, lines = list[str](), None, "", list[str]()
    for line in text.split("\n"):
        before, fence, after = line.partition("```")
        words, starts_line = after.lstrip("`").lower().split() or [""], not before.strip()
        if kind is None:
            if fence and "`" not in "".join(words) and (starts_line or len(words) == 1):
                kind, margin, lines = words[0], before * starts_line, []
        elif fence and (starts_line or words[0][:1] in ("", "<")):
            if kind in ("", "python", "python3", "py") and (block := "\n".join([*lines, before])).strip():
                # A block in a list is indented as its fence is.
                blocks.append(re.sub(f"(?m)^{margin}", "", block) if block.startswith(margin) else block)
            kind = None
        else:
            lines.append(line)
    return blocks


def choose_program(blocks: list[str], tests: Tests) -> str:
    """Return the last block that defines what the tests call, or reads their input. The others are examples."""
    names = "|".join(map(re.escape, tests.names))
    wanted = rf"^(?:(?:def|class) +(?:{names})\b|(?:{names}) *=)" if tests.checks else _READS
    for sign in (wanted, r"^[ \t]*(?:def|class|return)\b"):
        for block in reversed(blocks):
            if re.search(sign, block, re.MULTILINE):
                return block
    return blocks[-1]


def run_tests(program: str, tests: Tests, seconds: int, walls: bool) -> Verdict:
    for given, wanted in tests.cases:
        status, output = sandbox.run(_after("import site; site.setquit()", program), given, seconds, walls)
        if status != 0 or _words(output) != _words(wanted):
            return Verdict.timeout if status is None else Verdict.wrong
    return _run_checks(program, tests, seconds, walls) if tests.checks else Verdict.correct


def _after(head: str, program: str) -> str:
    """Join two pieces of code. Imports from `__future__` must come first, and a body alone must be indented."""
    if re.search(r"^return\b", program, re.MULTILINE):
        program = textwrap.indent(program, "    ")
    future = re.compile(r"^from __future__ import .*\n?", re.MULTILINE)
    whole = f"{head}\n{program}\n"
    return "".join(future.findall(whole)) + future.sub("", whole)


def _run_checks(program: str, tests: Tests, seconds: int, walls: bool) -> Verdict:
    with ExitStack() as running:
        with ExitStack() as pipes:
            asked, asking, answered, answering = ends = (*os.pipe(), *os.pipe())
            for end in ends:
                pipes.callback(os.close, end)
            code = _after(tests.head, program)
            calls = {
                f"serve({asked}, {answering}, {code!r})": (asked, answering),
                f"check({answered}, {asking}, {tests.head!r}, {tests.names}, {tests.checks!r}, {_PASSED})": (
                    answered,
                    asking,
                ),
            }
            model, checker = (
                running.enter_context(sandbox.python(f"{_calls()}\n{call}", seconds, walls, pass_fds=own))
                for call, own in calls.items()
            )
        if (status := sandbox.wait(checker, seconds)) == _PASSED:
            return Verdict.correct
        return Verdict.timeout if status is None or sandbox.wait(model, seconds) is None else Verdict.wrong


@cache
def _calls() -> str:
    return (Path(__file__).parent / "inside" / "calls.py").read_text()


def _with_names(checks: str, solution: str) -> tuple[str, list[str]]:
    """Return the tests, and the names that they take from the model.

    A name that the tests do not bind is the model's, unless it is Python's and the solution leaves it so.
    """
    nodes = _parsed(checks)
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    used -= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    used -= {getattr(node, key, None) for node in nodes for key in ("name", "asname", "arg")}
    defined = set(re.findall(r"^(?:def|class) +(\w+)", solution, re.MULTILINE))
    modules = sorted(used & sys.stdlib_module_names - defined)
    names = sorted(
        name for name in used if name in defined or not (name in modules or hasattr(builtins, name))
    )
    return "".join(f"import {module}\n" for module in modules) + checks, names


def _parsed(code: str) -> list[ast.AST]:
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(code)))
    return []


def decoded(cell: Any) -> Any:
    """Read a list or a mapping from a table's cell, where it is JSON or as Python writes it."""
    for read in (json.loads, ast.literal_eval) if isinstance(cell, str) and cell[:1] in "[{" else ():
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return read(cell)
    return cell


def _lines(cell: Any) -> str:
    return "\n".join(map(str, cell)) + "\n" if isinstance(cell, list) else str(cell)


def _words(output: str) -> list[list[str]]:
    return [line.split() for line in output.splitlines() if line.strip()]
