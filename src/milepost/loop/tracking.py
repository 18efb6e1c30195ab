"""Weights & Biases and TensorBoard."""

import os
import uuid
from typing import Any

from milepost.console import warn
from milepost.errors import UserError
from milepost.recipe import Training
from milepost.store import RunFolder, write_atomically

FINISH_SECONDS = 120
"""How long the devices may wait for W&B at the end. What was not sent stays in the run's folder."""


def start_wandb(run: RunFolder, recipe: Training) -> Any:
    """Join the same W&B run at every start. None if neither the recipe nor `WANDB_PROJECT` names a project."""
    settings = recipe.logging.wandb
    if settings is None and not os.environ.get("WANDB_PROJECT"):
        return None
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # It would go to a third party.
    import wandb
    from wandb.errors import AuthenticationError, CommError

    id_file = run.path / "wandb" / "id"
    if not id_file.exists():
        write_atomically(id_file, uuid.uuid4().hex)
    options: dict[str, Any] = {"name": f"{run.path.parent.name}-{run.path.name}"}
    options |= settings.model_dump(exclude_none=True) if settings else {}
    options |= {"id": id_file.read_text(), "resume": "allow", "dir": run.path}
    options["config"] = recipe.model_dump(mode="json")
    options["settings"] = wandb.Settings(console="off", quiet=True, finish_timeout=FINISH_SECONDS)
    try:
        tracked = wandb.init(**options)
    except wandb.Error as error:
        outage = isinstance(error, CommError) and not isinstance(error, AuthenticationError)
        if not (outage or run.attempts.exists()):  # A run that has begun is not given up for its charts.
            raise UserError(
                f"W&B did not start: {error}\nRun `wandb login`, or set logging.wandb.mode to offline."
            ) from None
        warn(
            f"W&B did not start, so the log is kept offline. Send it: wandb sync {id_file.parent}/offline-run-*"
        )
        wandb.teardown()  # It would hold on to the run's ID.
        options["mode"], options["settings"].init_timeout = "offline", 90  # A short one was for the server.
        tracked = wandb.init(**options)
    # W&B's own step cannot go back, so it would drop the steps that a resumed run takes again.
    tracked.define_metric("*", step_metric="step")
    return tracked


def start_tensorboard(run: RunFolder, step: int) -> Any:
    """Open the log, hiding what an earlier start wrote after `step`, as that is taken again."""
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1, flush_secs=10)
