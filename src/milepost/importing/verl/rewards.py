"""verl's rewards: by the data's name, or the script's own function."""

import re
from pathlib import Path

from milepost.errors import UserError
from milepost.importing.ledger import Ledger

_MATH = re.compile(r"math|aime|numina_|deepscaler")
_SIGNED = re.compile(r"dapo|aime|^math$")
"""The data that verl rewards with −1 and 1."""


def read(ledger: Ledger, names: list[str], manager: str) -> float:
    """Return our reward's range as a share of verl's. `manager` is the program's default."""
    key = function_key(ledger)
    name = ledger.text(key.replace(".path", ".name")) or "compute_score"
    if path := ledger.text(key):
        ledger.put("reward", f"{path.removeprefix('pkg://').removeprefix('file://')}:{name}", key)
    for switch in ("reward_model.enable", "reward.reward_model.enable"):
        if ledger.value(switch):
            ledger.leave_out(
                switch, "Milepost runs no reward model. Serve it, and call it from your own reward."
            )
    key = ledger.either("reward.reward_manager.name", "reward_model.reward_manager")
    manager = ledger.choose(key, manager, {"naive": "naive", "prime": "naive", "dapo": "dapo"})
    signed = {bool(_SIGNED.search(each)) for each in names} if not path else {False}
    scale = 0.5 if signed == {True} else 1.0
    _put_overlong(ledger, manager == "dapo", scale, mixed=len(signed) > 1)
    workers = ("reward.num_workers", "reward_model.num_workers", "reward_model.launch_reward_fn_async")
    ledger.pass_over("Milepost grades beside the sampling", *workers, "reward_model.use_reward_loop")
    return scale


def function_key(ledger: Ledger) -> str:
    return "reward." * ("reward.custom_reward_function.path" in ledger.given) + "custom_reward_function.path"


def data_names(source: str) -> list[str]:
    """Return the rows' data_source, by which verl picks the reward. Without the file, its name must do."""
    names = ["/".join(Path(source).parts[-2:])]
    if source.endswith(".parquet") and Path(source).is_file():
        import pyarrow.dataset

        try:
            names = pyarrow.dataset.dataset(source).to_table(["data_source"])[0].unique().to_pylist()
        except (ValueError, OSError):
            raise UserError(
                f"{source} is not one of verl's Parquet files, which have a column data_source."
            ) from None
    return [str(name).lower() for name in names]


def built_in(ledger: Ledger, source: str, names: list[str]) -> str | None:
    kinds = {"gsm8k" if "gsm8k" in name else "math" if _MATH.search(name) else None for name in names}
    if len(kinds) != 1 or None in kinds:
        ledger.leave_out(
            "reward",
            f"No one reward of Milepost's is known to be verl's for {', '.join(names[:4])}.",
        )
        return None
    if kinds == {"math"}:
        ledger.notes.append(
            f"{source} is graded by mathematical equality, which accepts more than verl's text match."
        )
    return kinds.pop()


def _put_overlong(ledger: Ledger, applies: bool, scale: float, mixed: bool) -> None:
    """Translate the overlong penalty.

    verl's penalty begins `len` before `max_resp_len`, and goes on rising if responses may be longer than that.
    """
    places = (
        "reward.reward_kwargs.overlong_buffer_cfg",
        "reward_model.reward_kwargs.overlong_buffer_cfg",
        "reward_model.overlong_buffer",
        "custom_reward_function.overlong_buffer",
    )
    place = ledger.either(*(f"{each}.enable" for each in places)).removesuffix("enable")
    if ledger.switch(f"{place}enable") and applies:
        longest = ledger.settings["rollout"]["max_tokens"]
        end = ledger.count(
            ledger.either(*(f"{k}.reward_kwargs.max_resp_len" for k in ("reward", "reward_model")))
        )
        if not (length := ledger.count(f"{place}len")):
            raise UserError(f"The overlong buffer needs {place}len.")
        tokens, factor = longest - (end or longest) + length, ledger.number(f"{place}penalty_factor", 0)
        if tokens > 0 and factor:
            ledger.put("algorithm.overlong", {"tokens": tokens, "penalty": factor * scale * tokens / length})
        if scale != 1:
            ledger.notes.append(
                "verl rewards this data with −1 and 1, and we with 0 and 1, so the penalty is halved."
            )
        if mixed:
            ledger.leave_out(
                f"{place}penalty_factor", "verl's rewards have two ranges here, and ours have one."
            )
    idle = (f"{each}.*" for each in places)
    ledger.pass_over("They have no effect on verl's reward here", *idle, "reward*.reward_kwargs.max_resp_len")
