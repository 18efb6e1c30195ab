"""Messages for the person watching. They go to standard error, so standard output stays data."""

import re

from rich.console import Console

# Messages quote paths, recipes and model output, none of which may be read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(f"Warning: {message}", style="yellow")


def printable(text: str) -> str:
    """Return text with its control characters spelt out, so that a model's words cannot command a terminal."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    """Write a length of time as a person would say it: `42s`, `3m 07s`, `51h 20m`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
