"""responses.jsonl: every sample of an evaluation, one a line."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.grading import Verdict


@dataclass(frozen=True)
class Response:
    problem: str
    sample: int
    response: str
    label: str
    tokens: int
    cut: bool
    opened_thinking: bool
    verdict: Verdict | None = None
    """A sample is written as soon as it exists, and gets its grade when the evaluation ends."""
    reward: float = 0.0
    final_answer: str | None = None
    messages: list[dict[str, Any]] | None = None
    """With tools or an environment, all that followed the prompt."""
    settled: bool = False
    """Whether the episode itself gave the grade."""
    parts: dict[str, float] | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.problem, self.sample

    @property
    def correct(self) -> bool:
        return self.verdict == Verdict.correct


def dump_responses(responses: Iterable[Response]) -> str:
    rows = (
        {k: v for k, v in vars(each).items() if v or k not in ("messages", "settled", "parts")}
        for each in responses
    )
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def read_responses(path: Path) -> list[Response]:
    """Read the responses, but for a last line that a kill cut short."""
    responses = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                break
            try:
                fields = json.loads(line)
                responses.append(
                    Response(**fields | {"verdict": fields["verdict"] and Verdict(fields["verdict"])})
                )
            except (ValueError, TypeError, KeyError):
                raise UserError(f"{path}, line {number} is damaged. Delete it to sample it again.") from None
    return responses
