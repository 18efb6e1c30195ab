"""One recipe file, read strictly, with the line of every key."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from milepost.errors import UserError

type Keys = tuple[str, ...]

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number. Keeps `0123` and `4:00:00` as typed, where YAML 1.1 would compute a number."""

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        return node.value if re.match(r"0\d|.*:", node.value) else self.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,2}$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


@dataclass(frozen=True)
class Document:
    path: Path
    settings: dict[str, Any]
    lines: dict[Keys, int]

    @classmethod
    def read(cls, path: Path) -> Self:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise UserError(f"{path} has {size:,} bytes, and a recipe may have {MAX_BYTES:,}.")
        settings, lines = _parse(path.read_bytes(), str(path))
        if not isinstance(settings, dict):
            raise UserError(f"{path} should hold settings, each as `key: value`.")
        return cls(path, settings, lines)


def parse_value(text: str | bytes, where: str) -> Any:
    return _parse(text, where)[0]


def _parse(source: str | bytes, where: str) -> tuple[Any, dict[Keys, int]]:
    try:
        loader = _Loader(source)
        node = loader.get_single_node()
        if node is None:
            return None, {}
        lines = _key_lines(node, where)
        return loader.construct_document(node), lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{where} is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise UserError(f"{where}: {error}.") from None


def _key_lines(root: yaml.Node, where: str) -> dict[Keys, int]:
    """Return each key's line. Refuse a repeated key, of which YAML would keep the last, and runaway aliases."""
    lines: dict[Keys, int] = {}
    pending: list[tuple[Keys, yaml.Node]] = [((), root)]
    for keys, node in pending:
        if len(keys) > MAX_DEPTH or len(pending) > MAX_VALUES:
            raise UserError(
                f"{where} is nested more than {MAX_DEPTH} deep or has over {MAX_VALUES:,} values."
            )
        if isinstance(node, yaml.SequenceNode):
            pending += [((*keys, str(index)), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise UserError(f"{where}, line {key.start_mark.line + 1}: a key should be a name.")
                path, line = (*keys, str(key.value)), key.start_mark.line + 1
                if path in lines:
                    raise UserError(
                        f"{where}, line {line}: {'.'.join(path)} is also set on line {lines[path]}."
                    )
                lines[path] = line
                pending.append((path, value))
    return lines
