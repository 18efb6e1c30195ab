"""Commands that only the workflow's rules call. They are no part of the interface."""

import json
from pathlib import Path

import typer

commands = typer.Typer()


@commands.command(hidden=True)
def generate(sizes: str, folder: Path, scratch: str | None = None) -> None:
    """Write a model of these sizes, given as JSON, with random weights."""
    from milepost.chain.folders import Scratch, generate

    generate(json.loads(sizes), folder, Scratch(**json.loads(scratch)) if scratch else None)


@commands.command(hidden=True)
def index_corpus(folder: Path, results: Path) -> None:
    from milepost.chain.corpora import index_corpus
    from milepost.chain.steps import RunSteps
    from milepost.recipe import Pretraining
    from milepost.recipe.frozen import read_frozen
    from milepost.store import RunFolder

    run = RunSteps.of(read_frozen(RunFolder(folder)), RunFolder(folder.absolute()), results.absolute())
    assert isinstance(run.recipe, Pretraining)
    index_corpus(run.recipe, run.folder, run.models.base.hf, run.corpus.path if run.corpus else None)


@commands.command(hidden=True)
def export_step(folder: Path, step: int) -> None:
    from milepost.chain.exporting import export_step
    from milepost.store import RunFolder

    export_step(RunFolder(folder), step)


@commands.command(hidden=True)
def export_checked(checkpoint: Path, folder: Path, expect: str | None = None, rope: str = "null") -> None:
    from milepost.chain.exporting import export_checked

    export_checked(checkpoint, folder, expect, json.loads(rope))


@commands.command(hidden=True)
def rehearsed(folders: list[Path]) -> None:
    from milepost.recipe.frozen import read_frozen
    from milepost.rehearsal.checks import compare_with_transformers
    from milepost.rehearsal.shrinking import check_gradients
    from milepost.store import RunFolder

    recipes = {
        json.dumps(each.model.sizes): each for each in (read_frozen(RunFolder(path)) for path in folders)
    }
    for recipe in recipes.values():
        print(compare_with_transformers(recipe))
    for folder in folders:
        print(check_gradients(RunFolder(folder)))
