"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's name or YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as train.lr=2e-5. Repeatable."),
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
SiteFile = Annotated[Path | None, typer.Option("--site", metavar="FILE", help="The site's settings.")]
