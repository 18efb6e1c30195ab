"""Which files of a data set's folder make up the split that was asked for."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from milepost.console import say
from milepost.data.rows import SUFFIXES, file_kind
from milepost.errors import UserError
from milepost.recipe import Data

CARD = "README.md"
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?:ing)?(?![a-z])")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json")


def choose_files(names: list[str], card: Path | None, data: Data, usual_split: str) -> list[str]:
    """Choose a data set's files for a split.

    `names` are the paths of all its files. `card` is its README.md, which may list the splits.
    """
    names = sorted(name for name in names if is_data(Path(name)))
    if not names:
        raise UserError(f"{data.source} has no data file ({' '.join(SUFFIXES)}).")
    if configs := _configs(card, data):
        config = configs[_pick(data, "config", data.config, list(configs), _defaults(configs))]
        splits = _listed_splits(names, config)
    else:
        splits = _named_splits([name for name in names if not data.config or data.config in Path(name).parts])
        if not splits:
            raise UserError(f"{data.source} has no config {data.config}.")
    split = _pick(data, "split", data.split, list(splits), [usual_split])
    files = splits[split]
    # Shards differ only in their numbers. Anything else may be two sets, which must not be scored as one.
    shapes = {re.sub(r"\d+-of-\d+[-0-9a-f]*|(?<![A-Za-z\d])0\d*", "", name) for name in files}
    if not files or (not configs and len(shapes) > 1):
        raise UserError(
            f"Cannot tell which files of {data.source} are the split {split}: "
            f"{', '.join(files or names):.400}. Give one file as the source, or its folder as config."
        )
    if len(splits) > 1 and not data.split:
        say(f"Reading the split {split} of {data.source}, which has {', '.join(splits)}.")
    return files


def is_data(path: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.parts) or path.name.endswith("manifest.json")
    return file_kind(path) in SUFFIXES and path.name not in _NOT_DATA and not hidden


def _configs(card: Path | None, data: Data) -> dict[str, dict[str, Any]]:
    text = card.read_text(errors="replace") if card else ""
    if not (header := re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)):
        return {}
    try:
        return {config["config_name"]: config for config in yaml.safe_load(header[1]).get("configs", [])}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"Cannot read the configs at the top of the README.md of {data.source}.") from None


def _defaults(configs: dict[str, dict[str, Any]]) -> list[str]:
    return [*(name for name, config in configs.items() if config.get("default")), "default", "main"]


def _listed_splits(names: list[str], config: dict[str, Any]) -> dict[str, list[str]]:
    def matching(patterns: str | list[str]) -> list[str]:
        listed = [patterns] if isinstance(patterns, str) else patterns
        whole = [str(Path(config.get("data_dir", ""), pattern)) for pattern in listed]
        return [
            name for name in names if any(Path("/", name).match(f"/{p}") or _deep(name, p) for p in whole)
        ]

    files = config.get("data_files")
    if files is None:
        return _named_splits(matching("**"))
    if isinstance(files, list) and all(isinstance(entry, dict) for entry in files):
        return {entry["split"]: matching(entry["path"]) for entry in files}
    return {"train": matching(files)}


def _deep(name: str, pattern: str) -> bool:
    return "**" in pattern and fnmatchcase(name, pattern.replace("**/", "*"))


def _named_splits(names: list[str]) -> dict[str, list[str]]:
    """Sort files into splits by the word in their paths. As on the hub, files with no such word are `train`."""
    splits = defaultdict(list)
    for name in names:
        if words := _SPLIT.findall(name.lower()):
            splits[words[-1] if words[-1] in ("train", "test") else "validation"].append(name)
    return dict(splits) or ({"train": names} if names else {})


def _pick(data: Data, setting: str, asked: str | None, there: list[str], usual: list[str]) -> str:
    wanted = [asked] if asked else [*usual, *(there if len(there) == 1 else [])]
    if found := next((name for name in wanted if name in there), None):
        return found
    fault = f"has no {setting} {asked}" if asked else f"has more than one {setting}"
    raise UserError(f"{data.source} {fault}. Set {setting} to one of: {', '.join(there)}.")
