"""The commands that look after runs and clusters."""

import json
import os
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.options import Overrides, RunArgument, SiteFile
from milepost.errors import MilepostError, UserError

commands = typer.Typer()

Hostfile = Annotated[Path | None, typer.Option(metavar="FILE", help="Machines to reach by ssh, one a line.")]


@commands.command()
def status(
    results: Annotated[
        Path, typer.Argument(metavar="RESULTS", help="The workflow's results, or one run's folder.")
    ] = Path("results"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print each change, until nothing runs or waits.")
    ] = False,
    every: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="How often to look.")] = 10,
) -> None:
    """Show each run's stage, step, recent reward, time left and job, what sets it apart, and why it failed."""
    from milepost.maintenance.status import as_table, statuses

    shown = None
    while True:
        if not (runs := statuses(results)) and not as_json:
            raise UserError(f"There is no run under {results / 'runs'}.")
        text = (
            json.dumps([asdict(run) for run in runs], indent=None if follow else 2)
            if as_json
            else as_table(runs)
        )
        if text != shown:
            if follow and not as_json:
                print("\033[H\033[J" if sys.stdout.isatty() else "\n" * bool(shown), end="")
            print(shown := text, flush=True)
        if not (follow and any(run.active for run in runs)):
            return
        time.sleep(every)


@commands.command()
def verify(folder: RunArgument) -> None:
    """Hash a run's files again, and compare them with its manifests."""
    from milepost.maintenance.verifying import verify
    from milepost.store import RunFolder

    count, faults = verify(RunFolder(folder))
    if faults:
        raise MilepostError("\n- ".join([f"{folder} is not as it was written:", *faults]))
    print(f"All {count:,} files of {folder} are as they were written.")


@commands.command()
def doctor(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder on the shared disk.")] = Path(),
    hostfile: Hostfile = None,
    site: SiteFile = None,
    recipe: Annotated[
        str | None, typer.Option("--recipe", metavar="RECIPE", help="Check only what this recipe needs.")
    ] = None,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file for a bug report.")] = Path(
        "milepost-doctor.txt"
    ),
) -> None:
    """Try kernels, limits, all-reduce and the shared disk: here, or on every node of an allocation."""
    from milepost.cluster.session import NODES
    from milepost.doctor import diagnosis
    from milepost.launch.site import Site
    from milepost.recipe import load_recipe
    from milepost.workflow.jobs import SITE

    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    site = site or (SITE if SITE.exists() else None)
    settings, loaded = Site.read(site), load_recipe(recipe, overrides or ()) if recipe else None
    launched = hostfile or "SLURM_JOB_ID" in os.environ
    elsewhere = launched or settings.python or settings.container or settings.setup or settings.environment
    if not elsewhere or NODES in os.environ or diagnosis.INSIDE in os.environ:
        return diagnosis.diagnose(folder, settings, loaded, out)

    given = {"site": site, "recipe": recipe, "out": out}
    command = ["doctor", str(folder), *(f"--{name}={value}" for name, value in given.items() if value)]
    command += [f"--set={setting}" for setting in overrides or ()]
    out.unlink(missing_ok=True)
    try:
        if launched:
            launch(command, hostfile=hostfile, site=site)
        raise typer.Exit(diagnosis.enter_site(settings, command))
    finally:
        if not out.exists():
            cause = "Milepost did not start with the site's setup, python and container."
            print(f"FAIL  {cause}")
            diagnosis.write_report(out, [("FAIL", cause)], settings)


@commands.command()
def launch(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: train RECIPE RUN_DIR.")
    ],
    nodes: Annotated[int | None, typer.Option(min=1, help="By default all.")] = None,
    hostfile: Hostfile = None,
    job: Annotated[
        str | None, typer.Option(help="A Slurm allocation. By default the one this runs in.")
    ] = None,
    site: SiteFile = None,
    watch: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The command's folder. Restart it when it fails or stalls."),
    ] = None,
    requeue: Annotated[bool, typer.Option(help="Restart by requeueing the Slurm job.")] = False,
    gpus: Annotated[bool, typer.Option(help="Whether Ray may use the nodes' GPUs.")] = True,
) -> None:
    """Form a Ray cluster on an allocation or over ssh, and run one milepost command on it."""
    from milepost.launch import slurm
    from milepost.launch.job import Launch, read_hostfile
    from milepost.launch.site import Site

    hosts = read_hostfile(hostfile) if hostfile else None
    job = None if hostfile else job or os.environ.get("SLURM_JOB_ID")
    if not (hosts or job):
        raise UserError(
            "There are no nodes. Run this inside a Slurm allocation, or give a --hostfile that lists some."
        )
    nodes = nodes or (slurm.allocation(job).nodes if job else len(hosts or ()))
    raise typer.Exit(
        Launch(command, nodes, None if gpus else 0, Site.read(site), watch, job, hosts, requeue).run()
    )


@commands.command(hidden=True)
def node(rendezvous: Path, rank: int | None = None) -> None:
    """Run one node's part of `launch`."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    from milepost.launch.node import Launcher
    from milepost.launch.rendezvous import Rendezvous

    Launcher(
        Rendezvous(rendezvous),
        int(os.environ["SLURM_PROCID"]) if rank is None else rank,
        over_ssh=rank is not None,
    ).run()
