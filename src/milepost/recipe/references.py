"""The settings that point outside the recipe: at a hub repository, a local path or a user's function."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal

from milepost.errors import UserError
from milepost.recipe.blends import find_set
from milepost.recipe.document import Keys
from milepost.recipe.functions import function_file, module_path
from milepost.recipe.pretraining import BYTES, MOCK, Pretraining
from milepost.recipe.problems import GENERATED, REWARDS, SHORT_NAMES, TOOLS, Data, Task
from milepost.recipe.rewards import MATHEMATICAL
from milepost.recipe.schema import Pin, Posttraining, Recipe, Training
from milepost.recipe.sft import Sft
from milepost.store import MANIFEST

GENERATED_MODEL = "generated"
"""As the source of a model or a teacher: random weights of its `sizes`, with a byte tokenizer."""
RESULT_OF = "recipe:"
"""Before a recipe's name, as such a source. Its pinned revision is that run's ID and step."""
TEMPLATES = Path(__file__).parent / "templates"

_MODELS = (("model", "source"), ("teacher", "source"))
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_DATA_FILE = re.compile(r".*\.(jsonl?|parquet|arrow|csv|tsv|txt|gz)", re.IGNORECASE)


@dataclass(frozen=True)
class Reference:
    keys: Keys
    kind: Literal["model", "dataset", "function", "checkpoint", "corpus", "tokenizer", "template"]
    value: str

    @property
    def setting(self) -> str:
        return ".".join(self.keys)

    @property
    def on_hub(self) -> bool:
        """Whether it names something on the hub. This holds for a loaded recipe, whose local paths are absolute."""
        made_here = self.is_generated or self.result_of
        return self.kind in ("model", "dataset") and not (made_here or Path(self.value).is_absolute())

    @property
    def is_local(self) -> bool:
        return not (self.on_hub or self.is_generated or self.result_of)

    @property
    def result_of(self) -> str | None:
        """The name of the recipe whose result this is."""
        chained = self.keys in _MODELS and self.value.startswith(RESULT_OF)
        return self.value.removeprefix(RESULT_OF).strip() if chained else None

    @property
    def is_checkpoint(self) -> bool:
        """A model may be a checkpoint too, which has its config and tokenizer in `hf/`."""
        path = Path(self.value)
        as_model = self.kind == "model" and path.is_absolute() and (path / "hf" / "config.json").exists()
        return self.kind == "checkpoint" or (as_model and (path / MANIFEST).exists())

    @property
    def description(self) -> Path:
        """The folder with a local model's `config.json`."""
        return Path(self.value) / "hf" if self.is_checkpoint else Path(self.value)

    @property
    def is_generated(self) -> bool:
        return self.keys in _MODELS and self.value == GENERATED_MODEL

    @property
    def revision_keys(self) -> Keys:
        return (*self.keys[:-1], self.keys[-1].replace("source", "revision"))


def model_reference(recipe: Training) -> Reference:
    return Reference(("model", "source"), "model", recipe.model.source)


def references(recipe: Training) -> Iterator[Reference]:
    yield model_reference(recipe)
    if recipe.model.fp8_source:
        yield Reference(("model", "fp8_source"), "model", recipe.model.fp8_source)
    if recipe.branch:
        yield Reference(("branch",), "checkpoint", recipe.branch)
    if isinstance(recipe, Recipe) and recipe.teacher:
        yield Reference(("teacher", "source"), "model", recipe.teacher.source)
    if isinstance(recipe, Posttraining):
        yield from _problems_and_functions(recipe)
        if recipe.prompt.template_file:
            yield Reference(("prompt", "template_file"), "template", recipe.prompt.template_file)
    if isinstance(recipe, Pretraining):
        if recipe.corpus.source != MOCK:
            yield Reference(("corpus", "source"), "corpus", recipe.corpus.source)
        if recipe.corpus.tokenizer not in (None, BYTES):
            yield Reference(("corpus", "tokenizer"), "tokenizer", str(recipe.corpus.tokenizer))


def unpinned_results(recipe: Training) -> dict[Reference, str]:
    """Return the name of each recipe whose result this one needs, where no run of it is named yet."""
    return {
        each: each.result_of
        for each in references(recipe)
        if each.result_of and setting(recipe, each.revision_keys) == "main"
    }


def training_data(recipe: Posttraining) -> Data:
    """Return where the problems or the chats are read from."""
    if isinstance(recipe, Sft):
        return Data(**recipe.chats.model_dump(include=set(Data.model_fields)))
    assert isinstance(recipe, Recipe)
    return recipe.data


def _problems_and_functions(recipe: Posttraining) -> Iterator[Reference]:
    tasks: dict[Keys, Task] = {("mix", name): source for name, source in getattr(recipe, "mix", {}).items()}
    own = ("chats",) if isinstance(recipe, Sft) else ("data",)
    sources: dict[Keys, Data] = {} if tasks else {own: training_data(recipe)}
    tasks |= {("eval", name): protocol for name, protocol in recipe.eval.items()}
    for keys, data in (sources | tasks).items():
        yield from [] if data.source in GENERATED else [Reference((*keys, "source"), "dataset", data.source)]
    yield from _functions((), recipe)
    for name in ("advantage", "policy_loss", "group_filter"):
        if isinstance(recipe, Recipe) and (function := getattr(recipe.algorithm, name)):
            yield Reference(("algorithm", name), "function", function)
    for keys, task in tasks.items():
        yield from _functions(keys, task)


def _functions(keys: Keys, section: Posttraining | Task) -> Iterator[Reference]:
    named: dict[Keys, Any] = {("reward",): section.reward, ("environment",): section.environment}
    if isinstance(section.reward, dict):
        named |= {("reward",): None} | {
            ("reward", name, "use"): part.use for name, part in section.reward.items()
        }
    named |= {("tools", name): spec for name, spec in (section.tools or {}).items()}
    for own, function in named.items():
        if function and function not in _built_in((*keys, *own)):
            yield Reference((*keys, *own), "function", function)


def _built_in(keys: Keys) -> Collection[str]:
    setting = keys[2] if keys[0] in ("eval", "mix") else keys[0]
    return TOOLS if setting == "tools" else REWARDS if setting == "reward" else ()


def setting(recipe: Training, keys: Keys) -> Any:
    return reduce(getitem, keys, recipe.model_dump())


def with_settings[R: Training](recipe: R, changes: dict[Keys, Any]) -> R:
    settings = recipe.model_dump()
    for keys, value in changes.items():
        reduce(getitem, keys[:-1], settings)[keys[-1]] = value
    return type(recipe).model_validate(settings)


def pinned_hash(recipe: Training, reference: Reference) -> str | None:
    pin = recipe.pins.get(reference.setting)
    return pin.sha256 if pin and pin.path == reference.value else None


def with_pins[R: Training](
    recipe: R, hashes: dict[Reference, str], moved: dict[Reference, str] | None = None
) -> R:
    """Pin references to these hashes. `moved` has the new values of those whose files are now elsewhere."""
    values = {each: (moved or {}).get(each, each.value) for each in hashes}
    pins = {
        each.setting: recipe.pins[each.setting] for each in references(recipe) if pinned_hash(recipe, each)
    }
    pins |= {each.setting: Pin(path=values[each], sha256=hashes[each]) for each in hashes}
    changes: dict[Keys, Any] = {each.keys: value for each, value in values.items()}
    return with_settings(recipe, changes | {("pins",): dict(sorted(pins.items()))})


def anchored(reference: Reference, home: Path) -> str:
    """Return a pinned value with its whole path. The file need not be there any more."""
    is_module = reference.kind == "function" and ".py:" not in reference.value
    return reference.value if is_module else str(home / reference.value)


def resolve_references[R: Training](recipe: R, homes: dict[Keys, Path]) -> R:
    """Make every local path absolute. `homes` has the folder of the file in which each key was set."""
    changes: dict[Keys, str] = {}
    resolvers = {"function": _resolve_function, "corpus": _resolve_corpus, "tokenizer": _resolve_tokenizer}
    pinned = {each: digest for each in references(recipe) if (digest := pinned_hash(recipe, each))}
    moved = {each: anchored(each, homes.get(each.keys, Path()).resolve()) for each in pinned}
    for reference in (each for each in references(recipe) if each not in pinned):
        resolve = resolvers.get(reference.kind, _resolve_source)
        changes[reference.keys] = resolve(reference, homes.get(reference.keys, Path()))
    recipe = with_pins(recipe, pinned, moved)
    if isinstance(recipe, Pretraining) and recipe.corpus.index_maps:
        changes["corpus", "index_maps"] = str(Path(recipe.corpus.index_maps).expanduser().absolute())
    return with_settings(recipe, changes)


def _resolve_source(reference: Reference, home: Path) -> str:
    if reference.is_generated:
        return reference.value
    if reference.result_of:
        return RESULT_OF + reference.result_of
    if reference.kind == "checkpoint":
        if path := _locate(Path(reference.value) / MANIFEST, reference, home):
            return str(path.parent)
        raise UserError(
            f"branch: {reference.value} is not a finished checkpoint, such as RUN/checkpoints/step20."
        )
    if path := _locate(Path(reference.value), reference, home):
        return str(path)
    if reference.kind == "template":
        if reference.value.lower() in ("plain", "chatml", "deepseek"):
            return str(TEMPLATES / f"{reference.value.lower()}.jinja")
        raise UserError(
            f"prompt.template_file: there is no file {reference.value}. Give one, plain, chatml or deepseek."
        )
    if reference.kind == "dataset" and (name := reference.value.lower()) in (*SHORT_NAMES, *GENERATED):
        return SHORT_NAMES.get(name, name)
    if _HUB_ID.fullmatch(reference.value) and not _DATA_FILE.fullmatch(reference.value):
        return reference.value
    wanted = "folder" if reference.kind == "model" else "file"
    raise UserError(
        f"{reference.setting}: there is no {wanted} {reference.value}. Give a path from the working "
        "directory or from the recipe's folder, or a hub id as owner/name."
    )


def _resolve_corpus(reference: Reference, home: Path) -> str:
    if reference.value.lower() == MOCK:
        return MOCK
    path = _locate(Path(f"{reference.value}.idx"), reference, home) or _locate(
        Path(reference.value), reference, home
    )
    if found := find_set(path or Path(reference.value)):
        return str(found)
    raise UserError(
        f"corpus.source: there is no file, folder or .bin/.idx pair {reference.value}. Give a path from the "
        f"working directory or from the recipe's folder, or {MOCK}."
    )


def _resolve_tokenizer(reference: Reference, home: Path) -> str:
    if path := _locate(Path(reference.value), reference, home):
        return str(path)
    if reference.value.lower() == BYTES:
        return BYTES
    raise UserError(
        f"corpus.tokenizer: there is no file {reference.value}. Give {BYTES}, or the path of a sentencepiece "
        "model or of a tokenizer.json. `hf download OWNER/NAME tokenizer.json` fetches one from the hub."
    )


def _resolve_function(reference: Reference, home: Path) -> str:
    module, colon, name = reference.value.rpartition(":")
    if reference.value.lower() in (built_in := _built_in(reference.keys)):
        return reference.value.lower()
    if not colon or not module:
        raise UserError(
            f"{reference.setting} is {reference.value!r}, but should be "
            f"{', '.join(MATHEMATICAL if built_in is REWARDS else built_in)}, or your own function as file.py:function."
            + " For other tasks than maths there are choice, code and judge."
            * (built_in is REWARDS)
        )
    if path := _locate(module_path(module), reference, home):
        return f"{path}:{name}"
    function_file(reference.value)
    return reference.value


def _locate(path: Path, reference: Reference, home: Path) -> Path | None:
    places = {(folder / path.expanduser()).resolve() for folder in (Path(), home)}
    found = sorted(place for place in places if place.exists())
    if len(found) > 1:
        raise UserError(
            f"{reference.setting}: {path} could be {found[0]} or {found[1]}. Give the whole path."
        )
    return found[0] if found else None
