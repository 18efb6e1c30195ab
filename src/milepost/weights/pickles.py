"""Reading a pickle as plain data. Nothing that it names is imported or called."""

import pickle
from functools import cache
from typing import IO, Any

FAULTS = (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, OverflowError)
"""What reading a damaged pickle, or looking in it for what is not there, can raise."""


class Record:
    """Stands for any object: `name` is its class or function, called with `arguments` and given `state`."""

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drop the items of a subclass of dict, like those of a subclass of list."""

    def extend(self, items: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _stand_in(f"{module}.{name}")

    def persistent_load(self, reference: Any) -> Any:
        return reference


@cache
def _stand_in(name: str) -> type:
    return tuple if name == "torch.Size" else type("Record", (Record,), {"name": name})


def read(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()
