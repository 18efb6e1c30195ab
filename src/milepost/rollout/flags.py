"""From settings to the words of a server's command line."""

import json
from collections.abc import Collection
from typing import Any

from milepost.errors import UserError

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def further_options(options: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """Return `rollout.options`, with underscores in their names. They may not undo what Milepost sets."""
    further = {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}
    for name in further:
        if {name.partition(".")[0], name.removeprefix("no_")} & set(ours):
            raise UserError(f"rollout.options.{name} cannot be set: Milepost works it out from the recipe.")
    return further


def words(options: dict[str, Any]) -> list[str]:
    """Write options as the words of a command line. A switch that is off is left out."""
    line = []
    for name, value in options.items():
        head, dot, keys = name.partition(".")
        flag = f"--{head.replace('_', '-')}{dot}{keys}"
        if dot:
            line.append(f"{flag}={value if isinstance(value, str) else json.dumps(value)}")
        elif value is None or isinstance(value, bool):
            line += [flag] if value else []
        elif isinstance(value, list):
            line += [flag, *map(str, value)]
        else:
            line.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return line
