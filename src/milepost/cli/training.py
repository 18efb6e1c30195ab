"""The commands that plan and train a recipe."""

import json
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.options import Overrides, RecipeArgument, RunArgument, SiteFile

commands = typer.Typer()


@commands.command()
def plan(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the resolved recipe.")] = False,
    model: Annotated[
        Path | None, typer.Option(metavar="HF_DIR", help="The downloaded model, for the checks that need it.")
    ] = None,
    site: SiteFile = None,
    teacher: Annotated[Path | None, typer.Option(metavar="HF_DIR", help="The downloaded teacher.")] = None,
) -> None:
    """Check a recipe, and estimate its nodes, memory and disk. Needs no network."""
    from milepost.launch.site import Site
    from milepost.plan import display, make_plan
    from milepost.plan.layouts import Sweep, as_flags
    from milepost.plan.sweeps import SweepSize, sweep_notes
    from milepost.recipe import load_cells, load_recipe

    loaded, cluster = load_recipe(recipe, overrides or ()), Site.read(site) if site else None

    def spell(remedy: str) -> str:
        return as_flags(remedy) + " added" * bool(overrides)

    cells = load_cells(recipe, overrides or ()) if loaded.sweep else {}
    plans = []
    for name, cell in cells.items():
        plans.append(make_plan(cell, model, cluster, Sweep.of(loaded, cells), teacher=teacher))
        plans[-1].require(spell, name)
    result = make_plan(loaded, model, cluster, teacher=teacher)
    result.require(spell)
    if plans:  # The recipe itself is not trained, so only its cells' notes count.
        notes = (note for each in plans for note in each.suggestions)
        result.suggestions = list(dict.fromkeys([*sweep_notes(loaded, cells), *notes]))
    size = SweepSize.of(plans) if plans else None
    print(json.dumps(display.as_json(result, size), indent=2) if as_json else display.as_text(result, size))


@commands.command()
def sizes(
    folder: Annotated[Path, typer.Argument(metavar="HF_DIR", help="A folder with a config.json.")],
) -> None:
    """Print a model's sizes, for a recipe's `model` section."""
    import yaml

    from milepost.models import read_config
    from milepost.plan.sizes import sizes_of

    print(
        yaml.safe_dump({"sizes": sizes_of(read_config(folder))}, sort_keys=False, default_flow_style=None),
        end="",
    )


@commands.command()
def train(
    recipe: RecipeArgument,
    folder: RunArgument,
    overrides: Overrides = None,
    export: Annotated[bool, typer.Option(help="Leave the Hugging Face model in RUN_DIR/model.")] = True,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where downloaded and converted models live. By default in RUN_DIR."
        ),
    ] = None,
    ray: Annotated[
        bool | None,
        typer.Option(help="Without Ray, one device is used from this process. By default a lone CPU is."),
    ] = None,
) -> None:
    """Train, or resume from the newest checkpoint in RUN_DIR."""
    from milepost.recipe import load_recipe

    settings = load_recipe(recipe, overrides or ())

    from milepost.chain.training import train

    train(settings, folder, results, then_export=export, ray=ray)


@commands.command()
def tokenize(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="Text, JSON Lines or FASTA, a folder of them, or a blend file."
        ),
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the .bin and .idx files go.")],
    tokenizer: Annotated[
        str | None, typer.Option(help="bytes, a sentencepiece model, or a tokenizer.json or its folder.")
    ] = None,
    column: Annotated[str, typer.Option(help="The column of JSON Lines that holds a document.")] = "text",
    split: Annotated[
        str,
        typer.Option(help="The shares of training, validation and test. A document is cut where one ends."),
    ] = "1,0,0",
    expect: Annotated[str, typer.Option(hidden=True)] = "{}",
) -> None:
    """Turn a corpus into Megatron's indexed sets."""
    from pydantic import ValidationError

    from milepost.errors import UserError
    from milepost.recipe.blends import find_set
    from milepost.recipe.pretraining import Corpus

    if (path := find_set(Path(source).resolve())) is None:
        raise UserError(f"There is no file, folder or .bin/.idx pair {source}.")
    try:
        corpus = Corpus.model_validate(
            {"source": str(path), "tokenizer": tokenizer, "column": column, "split": split}
        )
    except ValidationError:
        raise UserError(f"--split {split} should be three shares, such as 969,30,1.") from None

    from milepost.corpus.tokenize import tokenize

    tokenize(corpus, folder, json.loads(expect))
