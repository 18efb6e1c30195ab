"""Records a release's interface and one of its runs, for the tests of the two promises.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=src:. python PATH/TO/record.py

It writes COMMIT.json and COMMIT.tar.xz beside this file, so that the tests need no history.
"""

import ast
import inspect
import json
import re
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

import typer

STORED = ["rollout.ahead=true", "rollout.nodes=1", "train.save_every=2", "train.lr=1e-4", "train.steps=4"]
SIZES = {"family": "qwen3", "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}


def imports(nodes):
    """Yield the local name and the full name of everything that is imported from the package."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("milepost"):
            yield from ((each.asname or each.name, f"{node.module}:{each.name}") for each in node.names)


def used_names():
    """Yield what a package exports, and what the tests, benchmarks and docs import, patch or take from a module."""
    for file in Path("src").rglob("__init__.py"):
        module = ".".join(file.parts[1:-1])
        if "__all__" in file.read_text():
            yield from (f"{module}:{name}" for name in resolve_name(module).__all__)
    texts = [file.read_text() for folder in ("tests", "bench") for file in Path(folder).rglob("*.py")]
    for file in (Path("README.md"), *Path("docs").glob("*.md")):
        texts += re.findall(r"^ *(from milepost\S* import [\w, ]+)$", file.read_text(), re.MULTILINE)
    for nodes in (list(ast.walk(ast.parse(text))) for text in texts):
        local = dict(imports(nodes))
        yield from local.values()
        for node in nodes:
            match node:
                case (
                    ast.Attribute(ast.Name(owner), name)
                    | ast.Call(args=[ast.Name(owner), ast.Constant(str(name)), *_])
                ) if owner in local and name.isidentifier():
                    yield f"{local[owner]}.{name}"
                case ast.Constant(str(name)) if re.fullmatch(r"milepost(\.\w+){2,}", name):
                    yield name


def members(kind):
    """Yield the name and parameters of each public method and property that Milepost gives a class."""
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("milepost")):
        for key in (key for key in vars(owner) if key[0] != "_" and not key.startswith("model_")):
            value = getattr(kind, key)
            yield key, parameters(value) if inspect.isroutine(value) else None


def find(name):
    module, _, path = name.partition(":")
    with suppress(ImportError, ValueError):
        resolve_name(f"{module}.{path.partition('.')[0]}:")
    return resolve_name(name)


def parameters(value):
    """Return a callable's parameters, with a ? after those that may be left out."""
    try:
        listed = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    marks = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
        inspect.Parameter.KEYWORD_ONLY: "=",
    }
    return [marks.get(p.kind, "") + p.name + "?" * (p.default is not p.empty) for p in listed]


def commands():
    from milepost.cli import app

    def walk(command, path):
        yield (
            path,
            [option for p in command.params for option in (*p.opts, *p.secondary_opts) if option[0] == "-"],
        )
        for name, each in getattr(command, "commands", {}).items():
            yield from () if each.hidden else walk(each, f"{path} {name}")

    return dict(walk(typer.main.get_command(app), "milepost"))


def recipe_keys():
    """Return the default of each key, by its section's class."""
    from milepost.recipe import Pretraining, Recipe

    keys = {}
    for kind in (Recipe, Pretraining):
        schema = kind.model_json_schema()
        for name, section in {kind.__name__: schema, **schema["$defs"]}.items():
            for key, about in section.get("properties", {}).items():
                keys[f"{name}.{key}"] = None if "$ref" in about else about.get("default")
    return keys


def run_ids():
    from milepost.recipe import list_recipes, load_cells, run_id

    return {cell: run_id(recipe) for name in list_recipes() for cell, recipe in load_cells(name).items()}


def record(stem):
    from tests.runs import train

    with tempfile.TemporaryDirectory() as scratch, tarfile.open(f"{stem}.tar.xz", "w:xz") as archive:
        run = train(Path(scratch) / "run", *STORED, **SIZES)
        (run.path / "attempts.jsonl").write_text("")  # It names the machine.
        dropped = ("logs", "step4", "trained", "progress.json")
        archive.add(
            run.path,
            "run",
            filter=lambda each: None if Path(each.name).name in dropped else each,
        )
    import tests.ranks_preload  # noqa: F401

    names = {}
    for name in sorted(set(used_names())):
        with suppress(AttributeError):  # It belongs to an instance, or to a local variable of the same name.
            names[name] = parameters(value := find(name))
            names |= {f"{name}.{key}": each for key, each in members(value)} if inspect.isclass(value) else {}
    sections = {"names": names, "commands": commands(), "keys": recipe_keys(), "ids": run_ids()}
    rows = ",\n".join(
        json.dumps([kind, name, value]) for kind in sections for name, value in sections[kind].items()
    )
    Path(f"{stem}.json").write_text(f"[\n{rows}\n]\n")


if __name__ == "__main__":
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    record(Path(__file__).resolve().with_name(commit))
