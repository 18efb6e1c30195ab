"""The account of one import. Each setting ends up in the recipe, in a note, or among those left out."""

import math
import re
from fnmatch import fnmatchcase
from typing import Any

from milepost.errors import UserError
from milepost.importing.words import SECRET, Given
from milepost.recipe.document import Keys, parse_value


class Ledger:
    """A script's settings, and the recipe that is made of them.

    Reading a setting takes it, so whatever no rule has read is left over at the end.
    """

    def __init__(self, given: Given, origin: str) -> None:
        self.origin = origin
        self.settings: dict[str, Any] = {}
        self.origins: dict[Keys, str] = {}
        self.notes: list[str] = []
        self.needless: dict[str, list[str]] = {}
        self.left_out: dict[str, str] = {}
        self.given: dict[str, list[str]] = {}
        for name, values in given:
            if self.given.get(name, values) != values:
                self.notes.append(f"{name} is given more than once, and the last counts.")
            self.given[name] = values
        self.unread = dict.fromkeys(self.given)

    def names(self, pattern: str) -> list[str]:
        """Return the names that match and have not been read."""
        return [name for name in self.unread if fnmatchcase(name, pattern)]

    def either(self, *names: str) -> str:
        """Return the first that is given of several names for one setting."""
        first, *others = [name for name in names if name in self.given] or names[:1]
        for name in others:
            if self.words(name) != self.given[first]:
                self.leave_out(name, f"{self.shown(first)} sets the same thing.")
        return first

    def words(self, name: str) -> list[str] | None:
        self.unread.pop(name, None)
        return self.given.get(name)

    def text(self, name: str, default: Any = None) -> Any:
        if (words := self.words(name)) is None:
            return default
        if len(words) != 1:
            raise UserError(f"{self.shown(name)}: this takes one value.")
        return None if words[0] in ("null", "None") else words[0]

    def value(self, name: str, default: Any = None) -> Any:
        """Return a setting with its type. A flag without a value is true, and one with several is a list."""
        if (words := self.words(name)) is None:
            return default
        values = [_parse(word, name) for word in words] or [True]
        return values[0] if len(values) == 1 else values

    def number(self, name: str, default: Any = None) -> Any:
        """Return a number. Null stands for the default."""
        if (value := self.value(name)) is None:
            return default
        if type(value) not in (int, float) or not math.isfinite(value):
            raise UserError(f"{self.shown(name)}: this takes a number.")
        return value

    def count(self, name: str, default: Any = None) -> Any:
        value = self.number(name)
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"{self.shown(name)}: this takes a whole number, from 1.")
        return value or default

    def limit(self, name: str) -> Any:
        """Return a count, for which 0 and -1 stand for none."""
        return self.count(name) if self.number(name, 0) > 0 else None

    def switch(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.value(name, default), bool):
            raise UserError(f"{self.shown(name)}: this is a switch.")
        return value

    def mapping(self, name: str) -> dict[str, Any]:
        """Return a mapping, which may be given whole, key by key, or both."""
        if not isinstance(found := self.value(name) or {}, dict):
            raise UserError(f"{self.shown(name)}: this takes a mapping.")
        for below in self.names(f"{name}.*"):
            if not SECRET.search(below):
                *sections, key = below.removeprefix(f"{name}.").split(".")
                place = found
                for section in sections:
                    place = place.setdefault(section, {})
                place[key] = self.value(below)
        if SECRET.search(str(found)):
            self.leave_out(name, "It holds a key, and a recipe must not.")
            return {}
        return found

    def put(self, path: str, value: Any, name: str | None = None) -> None:
        """Set the recipe's `path`, unless the value is None. `name` is the setting to blame for it."""
        if value is None:
            return
        *sections, key = keys = tuple(path.split("."))
        place = self.settings
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value
        if name:
            self.origins[keys] = self.shown(name) if name in self.given else f"The default of {name}"

    def carry(self, table: dict[str, tuple[str, Any]], prefix: str = "") -> None:
        """Copy the numbers that mean the same on both sides. `table` has each one's path here and default there."""
        for name, (path, default) in table.items():
            self.put(path, self.number(prefix + name, default), prefix + name)

    def choose(self, name: str, default: Any, choices: dict[Any, Any]) -> Any:
        """Return our word for the source's. None, with the setting left out, if we have no such thing."""
        value = self.value(name, default)
        if isinstance(value, list | dict) or value not in choices:
            self.leave_out(name, f"Milepost has only {' and '.join(map(str, choices))}, not {value}.")
            return None
        return choices[value]

    def require(self, name: str, default: Any, ours: Any, why: str) -> None:
        """Leave out a setting unless it has the one value that Milepost has."""
        if self.value(name, default) != ours:
            self.leave_out(name, why)

    def pass_over(self, why: str, *patterns: str) -> None:
        """Note as needless the settings that cannot change what is learnt, or whose effect Milepost has anyway."""
        for pattern in patterns:
            for name in self.names(pattern):
                if len(self.words(name) or ()) > 1:
                    self.leave_out(name, "It has more values than it takes.")
                else:
                    self.needless.setdefault(why, []).append(name)

    def needed(self, name: str, value: Any) -> Any:
        """Return the value of a setting that has no default."""
        if value is None:
            raise UserError(f"{self.origin} needs {name}, and so does the recipe.")
        return value

    def leave_out(self, name: str, why: str) -> None:
        self.unread.pop(name, None)
        self.left_out[name] = why

    def close(self) -> None:
        for name in list(self.unread):
            self.leave_out(name, "Milepost has no such setting.")

    def shown(self, name: str) -> str:
        if name not in self.given:
            return f"{name} (not given)"
        values = ["(hidden)"] if SECRET.search(" ".join([name, *self.given[name]])) else self.given[name]
        return " ".join([name, *values]) if name.startswith("--") else "=".join([name, *values])

    def refused(self, allowed: list[str]) -> list[str]:
        """Return what was left out and is not `allowed`. A pattern may have wildcards, and needs no dashes."""
        patterns = [_plain(pattern.partition("=")[0]) for pattern in allowed]
        return [
            name for name in self.left_out if not any(fnmatchcase(_plain(name), each) for each in patterns)
        ]


def _plain(name: str) -> str:
    return name.lstrip("-+").replace("_", "-")


def _parse(word: str, name: str) -> Any:
    """Give a word its type.

    YAML reads Hydra's values and JSON, once a mapping's colons have a space. Anything else is text.
    """
    if word.startswith("{"):
        word = re.sub(r"""("[^"]*"|'[^']*')|([{,]\s*\w+:)""", lambda match: match[1] or f"{match[2]} ", word)
    elif not re.fullmatch(r"\[.*\]|[-+.\deE_]+|true|false|null", word, re.IGNORECASE | re.DOTALL):
        return None if word == "None" else word
    value = parse_value(word, name)
    return value if isinstance(value, int | float | list | dict | None) else word
