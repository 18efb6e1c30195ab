"""A command line as people paste it, read into named settings."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from milepost.errors import UserError

type Given = Iterator[tuple[str, list[str]]]
"""Each setting's name and values, in order."""

KEYED_ADDRESS = re.compile(r"://[^/\s]*@|[?&](\w*token|key)=", re.IGNORECASE)
SECRET = re.compile(
    rf"(api|wandb|access)[-_]key|hf[-_]token|secret|password|env[-_]vars|runtime[-_]env|{KEYED_ADDRESS.pattern}",
    re.IGNORECASE,
)
"""The names of settings whose values are never printed, and addresses that hold a key."""

_OVERRIDE = re.compile(r"(?:\+{0,2}([a-z_][\w.@/-]*)=(.*)|(~[\w.]+)(?:=.*)?)", re.DOTALL)
_SEVERAL = re.compile(r"^--[\w-]+\s|\s--[a-z]|\s\+{0,2}\w+\.[\w.]+=")
_VARIABLE = re.compile(r"\$(?:\{[^}]*\}|\([^)]*\)?|[A-Za-z_]\w*|[@*\d])|`[^`]*`?")
_MISTYPED = re.compile(r"[-\u2010-\u2015\u2212]+[a-zA-Z]|\+{0,2}[a-z_]\w*(\.\w+)+=")
_QUOTED = r"""(?P<quoted>'[^']*'|"(?:\\.|[^"\\])*"|\\.)"""
_REDIRECTION = r"""(?<!\S)[\d&]?>[>&]?(?:\s*(?!--|\S*=)(?:"[^"]*"|'[^']*'|[^\s;|&])+)?"""
"""With its file. Before a setting, a `>` is the prompt of the terminal that the lines were copied from."""
_END = "\0"
"""Stands between two commands. No argument can hold it."""


@dataclass(frozen=True)
class Command:
    program: str | None
    """The script or module, if the command names one."""
    variables: list[str]
    """The names of the environment variables that it sets."""
    words: list[str]
    unread: list[str]
    """What else it has, which is no argument of the program."""

    @property
    def is_hydra(self) -> bool:
        first = next((word for word in self.words if word.startswith("--") or _OVERRIDE.fullmatch(word)), "")
        return not first.startswith("--") or first.startswith("--config-")


def read_command(arguments: Sequence[str]) -> Command:
    words = []
    for argument in arguments:
        words += _split(argument) if len(arguments) == 1 or _SEVERAL.search(argument) else [argument]
    words = [word for word in map(str.strip, words) if word != "\\"]
    start = _after_the_program(words)
    end = [*words, _END].index(_END, start)
    launcher, words, later = words[:start], words[start:end], words[end:]
    if not words:
        raise UserError("Give miles' or slime's flags, or verl's overrides: milepost import -- ARGS...")
    unexpanded = {
        name: None
        for before, word in pairwise(["", *words])
        if not SECRET.search(word.partition("=")[0]) and not (SECRET.search(before) and "=" not in before)
        for name in _VARIABLE.findall(word)
    }
    if unexpanded:
        raise UserError(
            f"No shell has expanded {', '.join(unexpanded)}. Write the values in, or in the launch script put "
            "`milepost import --` in place of the program."
        )
    variables = [word.partition("=")[0] for word in launcher if re.match(r"[A-Z_][A-Z\d_]*=", word)]
    unread = [word.partition("=")[0] for word in launcher if word.startswith("--runtime-env")]
    return Command(launcher[-1] if launcher else None, variables, words, unread + _later_commands(later))


def flags(words: list[str]) -> Given:
    """Read flags as argparse does. Dashes and underscores are alike."""
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    if starts[0]:
        raise UserError(f"{words[0]!r} is not a flag, and follows none.")
    for before, word in pairwise(words):
        if _MISTYPED.match(word) and not word.startswith("--") and not SECRET.search(before):
            raise UserError(f"{word.partition('=')[0]!r} is not a flag, which starts with two plain hyphens.")
    for start, end in pairwise([*starts, len(words)]):
        name, equals, value = words[start].partition("=")
        yield name.replace("_", "-"), [value] * bool(equals) + words[start + 1 : end]


def overrides(words: list[str]) -> Given:
    """Read overrides as Hydra does. Its own flags keep their dashes."""
    rest = iter(words)
    for word in rest:
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            yield name, [_unquoted(value if equals else next(rest, ""))]
        elif match := _OVERRIDE.fullmatch(word):
            yield (match[1], [_unquoted(match[2])]) if match[1] else (match[3], [])
        else:
            raise UserError(f"{word!r} is not an override, which is written key=value.")


def _split(text: str) -> list[str]:
    """Split a script into words. shlex knows quotes, but not comments, continued lines or a command's end."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if _END in text:
        raise UserError("The arguments are not UTF-8 text. Save them as UTF-8.")
    text = _outside_quotes(text, r"(?<!\S)#[^\n]*", "")
    text = re.sub(r"\\[^\S\n]*(\n|\Z)", " ", text)
    text = _outside_quotes(text, rf"{_REDIRECTION}|\s", " ")  # shlex would not split at a no-break space.
    try:
        return shlex.split(_outside_quotes(text, r"[;|&]+", f" {_END} "))
    except ValueError as error:
        raise UserError(f"The arguments cannot be split into words. {error}.") from None


def _outside_quotes(text: str, pattern: str, replacement: str) -> str:
    return re.sub(f"{_QUOTED}|{pattern}", lambda match: match["quoted"] or replacement, text, flags=re.DOTALL)


def _later_commands(words: list[str]) -> list[str]:
    """Return the names of the commands that follow.

    A `tee` does no harm, but a second launch, or settings cut off by a `;`, would be lost.
    """
    starts = [index for index, word in enumerate(words) if word == _END]
    commands = [words[start + 1 : end] for start, end in pairwise([*starts, len(words)]) if end > start + 1]
    for command in commands:
        if command[0].startswith("--") or _OVERRIDE.fullmatch(command[0]) or _after_the_program(command):
            raise UserError(
                f"A `;`, `&` or `|` ends the command before {command[0].partition('=')[0]!r}. "
                "Give one command, and quote any value that has those."
            )
    return [command[0].partition("=")[0] for command in commands]


def _after_the_program(words: list[str]) -> int:
    """Return where the arguments start, after such as `ray job submit ... -- python3 train.py`."""
    if not words or words[0].startswith("--") or _OVERRIDE.fullmatch(words[0]):
        return 0
    for index, (before, word) in enumerate(pairwise(["", *words])):
        if before == "-m" or (word.endswith(".py") and "=" not in word):
            return index + 1
    return 0


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value
