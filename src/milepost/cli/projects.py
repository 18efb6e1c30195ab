"""The commands that make and look after a project's folder."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.options import Overrides, Results, agrees
from milepost.console import say
from milepost.errors import MilepostError, UserError

commands = typer.Typer()


@commands.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The project's folder.")]) -> None:
    """Start a project of your own, with a Makefile, a Snakefile, a recipe, environments and profiles."""
    from milepost.workflow.project import init

    init(folder)
    say(f"Wrote a project to {folder}. There, `make run` completes the install and runs the quickstart.")


@commands.command()
def schema(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a table of the settings instead.")
    ] = False,
) -> None:
    """Print the JSON Schema of a recipe, for an editor's completion."""
    from milepost.recipe import manual

    print(manual.markdown() if markdown else json.dumps(manual.json_schema(), indent=2) + "\n", end="")


@commands.command()
def reproduce(
    archive: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The zip that `milepost bundle` wrote.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to train. Give it again to resume.")],
    model: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The model that the run starts from, if not the hub's."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Run the bundle's code without asking.")] = False,
    overrides: Overrides = None,
    ray: Annotated[bool, typer.Option(help="Without Ray, one device is used from this process.")] = True,
) -> None:
    """Train a bundle's run again, and say whether its metrics, weights and scores are the same."""
    from milepost.sharing.unpacking import Bundle

    bundle = Bundle.unpack(archive, folder / "bundle")
    if (code := bundle.code()) and not yes:
        say(
            "\n  ".join(
                ["The bundle brings code, which would run with all your rights:", *dict.fromkeys(code)]
            )
        )
        if not agrees("Run it?"):
            raise UserError("Nothing was run. Read that code, and give --yes if you trust it.")

    from milepost.sharing.reproducing import Reproduction

    os.environ.pop("WANDB_PROJECT", None)
    run, findings = Reproduction((folder / "results").resolve(), model, overrides or (), ray).run(bundle)
    print("\n".join([*(text for _, text in findings), f"Report: {run.report}"]))
    if any(same is False for same, _ in findings):
        raise MilepostError(
            "The result differs from the bundle's. It repeats bit for bit only on a CPU, with the same layout, "
            "number of cores and packages; attempts.jsonl has those of each run."
        )
    if bundle.depends_on_timing:
        print(
            "The result depends on timing, so it cannot be the same. Compare the scores and their intervals."
        )
    else:
        print("The result is the same.")


@commands.command()
def clean(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN_DIR...]", help="By default all runs, and what they share."),
    ] = None,
    results: Results = Path("results"),
    delete: Annotated[
        bool, typer.Option("--delete", help="Remove them. Without this they are only listed.")
    ] = False,
) -> None:
    """Free the disk of finished runs' checkpoints, and of unused models. Scores and exported models stay."""
    from milepost.maintenance.cleaning import find_spare, remove

    spare, kept = find_spare(results, runs or ())
    total, checked = 0, set[Path]()
    for each in spare:
        total += (size := each.size)
        print(f"{size / 1e9:8.2f} GB  {each.path}: {each.reason}")
        if delete:
            remove(each, checked)
    for reason in kept:
        print(f"    kept     {reason}")
    if delete or not spare:
        print(f"Freed {total / 1e9:.2f} GB.")
    else:
        print(f"--delete frees {total / 1e9:.2f} GB. A run without checkpoints cannot go on to more steps.")
