"""The `milepost` command. Each module imports its work when called, so that `--help` is instant."""

import atexit
import faulthandler
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from milepost.cli import checkpoints, importing, operations, projects, scoring, sharing, steps, training
from milepost.console import console
from milepost.errors import MilepostError, explained

app = typer.Typer(
    help="From a Hugging Face model, through reinforcement learning, to a score that can be trusted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (projects, checkpoints, training, scoring, sharing, operations, importing, steps):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"milepost {version('milepost')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None: ...


def main() -> None:
    # TERM unwinds the stack as Ctrl-C does, so that every process we started is stopped.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # torch's threads spin while they wait for each other. Beside any other busy process, their default
    # makes a step take ten times as long.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    gc.set_threshold(50_000)  # At the default, collecting takes a quarter of the time that imports do.
    atexit.register(gc.freeze)  # Python would spend a second collecting what torch has imported.
    faulthandler.register(signal.SIGUSR2)
    try:
        app()
    except (MilepostError, OSError) as raised:
        if (error := explained(raised)) is None:
            raise
        console.print(f"Error: {error}", style="red")
        sys.exit(error.exit_status)
