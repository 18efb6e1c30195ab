"""The commands that show a run to others: samples and publish."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.options import Results, RunOrName, agrees
from milepost.errors import UserError

commands = typer.Typer()


@commands.command()
def samples(
    run: RunOrName,
    step: Annotated[int | None, typer.Option(min=1, help="By default the newest steps.")] = None,
    source: Annotated[str | None, typer.Option(metavar="NAME", help="A source of the recipe's mix.")] = None,
    verdict: Annotated[
        str | None, typer.Option(help="correct, wrong, no_answer, cut_off, timeout or error.")
    ] = None,
    count: Annotated[int, typer.Option("--count", "-n", min=1, help="How many to print.")] = 4,
    full: Annotated[bool, typer.Option("--full", help="Keep the middle of long messages.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line a sample.")] = False,
    results: Results = Path("results"),
) -> None:
    """Print a run's recent training conversations, with their rewards."""
    from milepost.console import say
    from milepost.report.names import find_run
    from milepost.report.samples import describe, read_samples
    from milepost.store import RunFolder

    found = list(islice(read_samples(RunFolder(find_run(run, results)), step, source, verdict), count))
    for sample in sorted(found, key=lambda sample: sample["step"]):
        print(json.dumps(sample) if as_json else describe(sample, None if full else 2000) + "\n")
    if not found:
        say("No kept sample matches.")


@commands.command()
def publish(
    run: RunOrName,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="The hub's repository, as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it.")] = False,
    merged: Annotated[bool, typer.Option("--merged", help="Of a LoRA run, send the merged model.")] = False,
    bundle: Annotated[bool, typer.Option(help="Send the bundle, which has your problems and code.")] = True,
    license: Annotated[str | None, typer.Option(metavar="ID", help="Such as apache-2.0.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the card and the files, and stop.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Send without asking.")] = False,
    results: Results = Path("results"),
) -> None:
    """Upload a run's model or adapter to the hub, with a model card and the bundle. It is private by default."""
    from milepost.console import printable
    from milepost.report.names import find_run
    from milepost.sharing.publishing import CARD, Publication

    path = find_run(run, results)
    publication = Publication.of(path, repo, merged=merged, bundled=bundle, license=license)
    card = publication.files[CARD]
    if dry_run and isinstance(card, bytes):
        print(printable(card.decode()))
    print(f"From {path} to the {'PUBLIC' if public else 'private'} repository {repo}:")
    print("\n".join(publication.listing()))
    if bundle:
        print(
            "The bundle holds your training and evaluation problems, and your code. --no-bundle leaves it out."
        )
    if dry_run:
        return
    present = publication.present(public)
    stale, replaced = publication.stale(present), [name for name in present if name in publication.files]
    for what, names in (("replaces", replaced), ("removes", stale)):
        if names:
            print(printable(f"It {what} these files there: {', '.join(names)}."))
    if not (yes or agrees("Send it?")):
        raise UserError("Nothing was sent. To send it without being asked, give --yes.")
    print(f"Published at {publication.send(public, stale)}")
