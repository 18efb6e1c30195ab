"""What tells the runs of one recipe apart."""

from pathlib import Path
from typing import Any

from milepost.console import warn
from milepost.errors import UserError
from milepost.recipe.dotted import dotted
from milepost.recipe.frozen import read_frozen
from milepost.store import Manifest, RunFolder


def differences(runs: list[RunFolder]) -> list[dict[str, Any]]:
    """Return each run's value of the settings that count towards an ID and are not the same in all."""
    tables, counted = {}, set[str]()
    for run in runs:
        try:
            record = Manifest.read(run.record)
            # A record leaves out defaults and paths, so the values come from the frozen recipe.
            table = dotted(read_frozen(run).model_dump(mode="json"))
        except UserError as error:
            warn(str(error))
            continue
        for key, digest in record.inputs.items():
            table[key] = f"{Path(table.get(key) or '').name}@{digest[:8]}"
        tables[run.path] = table
        counted.update(dotted(record.settings), record.inputs)
    varying = [key for key in sorted(counted) if len({repr(table.get(key)) for table in tables.values()}) > 1]
    return [{key: tables[run.path].get(key) for key in varying if run.path in tables} for run in runs]
