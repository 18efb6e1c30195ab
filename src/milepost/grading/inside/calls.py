"""Calls from a problem's tests to a model's functions, which live in another sandbox.

Only plain values cross, so the model's code can neither read the tests nor make a comparison lie. Any other object
stays on the model's side, and the tests get a handle that equals nothing else.
"""

from __future__ import annotations

import builtins
import os
import sys
from _collections import deque
from _json import encode_basestring_ascii, make_encoder, make_scanner

TYPE_CHECKING = False  # Importing typing would take longer than most tests do.
if TYPE_CHECKING:
    from typing import Any

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_MAX_BYTES = 64 << 20


class _Json:
    """The settings of JSON's C functions. Importing `json` itself would double the time that a response takes."""

    strict, object_hook, object_pairs_hook, parse_int = True, None, None, int
    parse_float = parse_constant = float


_decode = make_scanner(_Json)  # type: ignore[arg-type]
_encode = make_encoder(None, repr, encode_basestring_ascii, None, ":", ",", False, False, True)


class Line:
    def __init__(self, reading: int, writing: int) -> None:
        self.reading, self.writing = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self.objects: list[Any] = []

    def send(self, value: Any) -> None:
        self.writing.write("".join(_encode(self.packed(value), 0)).encode() + b"\n")
        self.writing.flush()

    def receive(self, handle: Any) -> Any:
        try:
            return self.unpacked(_decode(self.reading.readline(_MAX_BYTES).decode(), 0)[0], handle)
        except Exception:  # The other side has ended or talks nonsense, which no test may catch.
            os._exit(1)

    def packed(self, value: Any) -> Any:
        if isinstance(value, Handle):
            return ["handle", value.__dict__["number"]]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, dict):
            return ["dict", *map(self.packed, value.items())]
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return [name, *map(self.packed, value)]
        if type(value).__name__ in ("Decimal", "Fraction"):
            return ["ratio", *value.as_integer_ratio()]
        self.objects.append(value)
        return ["handle", len(self.objects) - 1]

    def unpacked(self, value: Any, handle: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, items = value[0], [self.unpacked(item, handle) for item in value[1:]]
        if kind == "ratio":
            return __import__("fractions").Fraction(*items)
        single = {"handle": handle, "complex": complex, "bytes": bytes.fromhex}
        return single[kind](*items) if kind in single else {"dict": dict, **_SEQUENCES}[kind](items)


class Handle:
    def __init__(self, line: Line, number: int) -> None:
        self.__dict__.update(line=line, number=number)

    def _ask(self, action: str, *arguments: Any, **named: Any) -> Any:
        line = self.__dict__["line"]
        line.send((action, self, arguments, named))
        error, result, changed = line.receive(lambda number: Handle(line, number))
        if error:  # A test may expect an exception, but none may end the tests early.
            kind = getattr(builtins, error, None)
            is_plain = isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
            raise kind() if kind and is_plain else RuntimeError()
        for argument, now in zip(arguments, changed, strict=True):
            if isinstance(argument, list | dict | set) and argument != now:
                argument.clear()
                argument.extend(now) if isinstance(argument, list) else argument.update(now)
        return result

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._ask("call", *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return self._ask("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", name, value)

    def __bool__(self) -> bool:
        return bool(self._ask("bool"))

    def __iter__(self) -> Any:
        return iter(self._ask("list"))


def serve(reading: int, writing: int, code: str) -> None:
    """Run the model's code, and then answer calls. Object 0 is its module."""
    line, module = Line(reading, writing), type(sys)("solution")
    line.objects.append(sys.modules.setdefault("solution", module))
    exec(code, vars(module))
    while True:
        action, target, arguments, named = line.receive(line.objects.__getitem__)
        try:
            result = (
                target(*arguments, **named)
                if action == "call"
                else getattr(builtins, action)(target, *arguments)
            )
            line.send((None, result, arguments))
        except Exception as error:
            line.send((type(error).__name__, None, None))


def check(reading: int, writing: int, head: str, names: list[str], tests: str, passed: int) -> None:
    """Run the tests, in which `names` are the model's. Only their end is reached with the status `passed`."""
    solution, space = Handle(Line(reading, writing), 0), {"__name__": "tests"}
    exec(head, space)
    exec(tests, space | {name: getattr(solution, name) for name in names})
    os._exit(passed)
