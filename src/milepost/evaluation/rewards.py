"""How an evaluation records its reward, and keeps a copy with which it can be graded again."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.recipe.functions import copy_function, find_copy, hash_function
from milepost.recipe.rewards import REWARDS, Judging, Part, Rewards, parts_of
from milepost.store import Manifest, hash_json


def kept_reward(folder: Path, digest: str) -> str | None:
    """Return the copy of a reward that an evaluation keeps, or that its run does."""
    homes = (folder, *folder.resolve().parents[2:3])
    return find_copy((copy for home in homes for copy in sorted(home.glob("code/*"))), digest)


def own_copy(reward: Rewards, folder: Path) -> Rewards:
    """Return the reward as a copy, which no edit can reach while it grades."""
    if not isinstance(reward, str):
        return {
            name: part.model_copy(update={"use": own_copy(part.use, folder)}) for name, part in reward.items()
        }
    if reward in REWARDS:
        return reward
    digest = hash_function(reward)
    return kept_reward(folder, digest) or copy_function(reward, folder / "code" / digest[:8], digest)


def described(reward: Rewards) -> dict[str, Any]:
    """Return a manifest's settings for a reward. Parts name their functions by hash, so they hold no path."""
    if isinstance(reward, str):
        return {"reward": reward}
    terms = (f"{part.weight:g} × " * (part.weight != 1) + name for name, part in sorted(reward.items()))
    parts = {
        name: part.model_dump(exclude_defaults=True)
        | ({} if part.use in REWARDS else {"use": hash_function(part.use)})
        for name, part in reward.items()
    }
    return {"reward": " + ".join(terms), "parts": parts}


def hash_reward(reward: Rewards, judge: Judging) -> str:
    if isinstance(reward, str) and reward not in REWARDS:
        return hash_function(reward)
    judged = any(part.use == "judge" for part in parts_of(reward).values())
    further = [judge.model_dump(include={"model", "rubric", "options"})] * judged
    return hash_json([described(reward).get("parts", reward), version("milepost"), *further])


def recorded(manifest: Manifest, folder: Path) -> Rewards:
    """Return the reward that a manifest describes. The user's file may have gone, and a run's copy moves with it."""
    if "parts" not in manifest.settings:
        spec = manifest.settings["reward"]
        is_gone = ".py:" in spec and not Path(spec.rpartition(":")[0]).exists()
        return (is_gone and kept_reward(folder, manifest.inputs["reward"])) or spec
    parts = {}
    for name, part in manifest.settings["parts"].items():
        if not (use := part["use"] if part["use"] in REWARDS else kept_reward(folder, part["use"])):
            raise UserError(f"{folder} has no copy of the reward's part {name}. Give a reward with --reward.")
        parts[name] = Part(**part | {"use": use})
    return parts
