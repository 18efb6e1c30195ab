"""How a run is cut into updates and checkpoints, which each source states in its own units."""

from milepost.errors import UserError
from milepost.importing.ledger import Ledger

NEVER = 10**9
_RESAMPLE = 8


def put_updates(ledger: Ledger, whole: int, name: str, default: int, unit: str) -> int:
    """Set the updates a step, and return them. `name` says how much of a rollout's `whole` one optimiser step takes."""
    updates, rest = divmod(whole, share := ledger.count(name, default))
    if rest:
        raise UserError(
            f"{ledger.shown(name)}: a rollout's {whole} {unit} do not split into batches of {share}."
        )
    ledger.put("train.updates", updates, name)
    return int(updates)


def put_saving(ledger: Ledger, steps: int | None, every: int | None, keep: int | None) -> None:
    """Set how often to save. Unless told otherwise, the sources save nothing on the way, and delete no checkpoint."""
    ledger.put("train.save_every", every or steps or NEVER)
    saves = -(-steps // every) if steps and every else None
    if keep or (saves and saves > 2):
        ledger.put("train.keep", keep or saves)
    if every and not keep and not (saves and saves <= 2):
        kept = (
            f"train.keep keeps all {saves}"
            if saves
            else "Milepost keeps the last two, unless train.keep is set"
        )
        ledger.notes.append(f"{ledger.origin} deletes no checkpoint. {kept}.")


def put_endless_resampling(ledger: Ledger, name: str) -> None:
    ledger.put("algorithm.resample", _RESAMPLE)
    ledger.notes.append(
        f"{name} draws until the batch is full. algorithm.resample stops after {_RESAMPLE} more rounds."
    )


def put_engine_nodes(ledger: Ledger, serving: int, name: str) -> None:
    """Give the engines whole nodes for their `serving` devices."""
    devices = ledger.settings["cluster"]["devices"]
    ledger.put("rollout.nodes", nodes := -(-serving // devices))
    if serving % devices:
        ledger.notes.append(
            f"{name}: engines take whole nodes like the trainer's, so they get {nodes * devices} devices for {serving}."
        )
