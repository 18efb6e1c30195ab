"""A sweep as a whole: arms that must come out the same, arms that differ in more than they seem to, and its size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from milepost.plan.plan import Plan
from milepost.recipe import AnyRecipe, Posttraining, Recipe
from milepost.recipe.algorithm import Algorithm
from milepost.recipe.dotted import dotted
from milepost.recipe.identity import result_settings
from milepost.recipe.sweeps import cells as cells_of

_CLIPS = ("clip", "clip_high", "dual_clip", "sapo_positive", "sapo_negative")
_UNSAID = ("model.sizes.", "teacher.sizes.", "seed", "pins.")
_EPISODES = {"engine", "stop", "max_turns", "max_turn_tokens", "tool_seconds", "tool_characters"}
_SHARED_DISK = ("download", "torch_dist", "fp8", "teacher")


@dataclass(frozen=True)
class SweepSize:
    runs: int
    arms: int
    steps: int | None
    samples: int | None
    """Without any that resampling adds. None, as are the steps, until epochs are counted."""
    devices: int
    """If all runs train at once."""
    disk: int | None

    @classmethod
    def of(cls, plans: Sequence[Plan]) -> Self:
        recipes = [plan.recipe for plan in plans]
        counted = not any(recipe.train.epochs for recipe in recipes)
        disk: dict[tuple[Any, ...], int] = {}
        for number, plan in enumerate(plans):
            model = plan.recipe.model
            for part, size in plan.footprint.disk.items() if plan.footprint else ():
                owner = (model.source, model.revision, size) if part in _SHARED_DISK else (number,)
                disk[part, *owner] = size
        return cls(
            runs=len(plans),
            arms=len({each.model_dump_json(exclude={"seed"}) for each in recipes}),
            steps=sum(each.train.last_step for each in recipes) if counted else None,
            samples=sum(map(_samples, recipes)) or None if counted else None,
            devices=sum(plan.placement.nodes * plan.placement.devices for plan in plans),
            disk=sum(disk.values()) if all(plan.footprint for plan in plans) else None,
        )


def sweep_notes(recipe: AnyRecipe, cells: Mapping[str, AnyRecipe]) -> list[str]:
    """Return what to know before paying for the comparison. `cells` are those of the recipe's sweep."""
    if not recipe.sweep:
        return []
    stated = {
        name: {".".join(keys) for keys in changes}
        for name, changes in zip(cells, cells_of(recipe.sweep).values(), strict=True)
    }
    swept = {key for keys in stated.values() for key in keys}
    notes = [*_alike(cells), *_confounded(recipe, cells), *_unstated(cells, swept)]
    if "seed" not in swept and len(cells) > 1 and isinstance(recipe, Posttraining) and recipe.eval:
        notes.append(
            "Each arm has one seed, so no difference can be told from luck. Add sweep.seed: [0, 1, 2]."
        )
    return list(dict.fromkeys(notes))


def _alike(cells: Mapping[str, AnyRecipe]) -> Iterator[str]:
    """Yield one note for each group of cells that train alike, or all but alike. Other seeds repeat it."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, cell in cells.items():
        groups[repr(result_settings(_effective(cell)))].append(name)
    said = set()
    for names in (names for names in groups.values() if len(names) > 1):
        alike = [cells[name] for name in names]
        if (keys := tuple(_varying(alike))) in said:
            continue
        said.add(keys)
        listed, changed = " and ".join(names), ", ".join(keys)
        if not keys:
            yield f"{listed} have the same settings, so they must come out the same. Remove one."
        elif all(result_settings(each) == result_settings(alike[0]) for each in alike):
            yield f"{listed} must train alike, but for rounding: {changed} cannot change what is learnt."
        elif not any(map(_ratio_is_one, alike)) or not {f"algorithm.{k}" for k in ("name", *_CLIPS)} & {
            *keys
        }:
            yield f"{listed} must come out the same: with their other settings, {changed} has no effect."
        else:
            weighted = "algorithm.name" in keys and any(map(_shares_token_weights, alike))
            how = (
                "differ only in how importance weights fall on tokens"
                if weighted
                else "must come out the same"
            )
            yield (
                f"{listed} {how}: with one update a rollout the ratio is 1, so no clip acts and every loss has "
                "GRPO's gradient. Set train.updates to 2 or more in all arms."
            )


def _effective(recipe: AnyRecipe) -> AnyRecipe:
    """Return the recipe with every setting that has no effect at its default."""
    train = recipe.train.model_copy(update={"min_lr": 0.0} if recipe.train.schedule == "constant" else {})
    if not isinstance(recipe, Recipe):
        return recipe.model_copy(update={"train": train})
    algorithm = recipe.algorithm
    tis = algorithm.tis or _adds_tis(recipe)
    idle = ["name", *_CLIPS] if _ratio_is_one(recipe) else []
    idle += ["clip_high"] * (algorithm.clip_high == algorithm.clip) + ["kl"] * (algorithm.kl == 0)
    idle += ["tis_cap"] * (not tis) + ["divide_by_std"] * bool(algorithm.advantage)
    changes = {key: getattr(Algorithm(), key) for key in idle} | {"tis": tis}
    return recipe.model_copy(update={"train": train, "algorithm": algorithm.model_copy(update=changes)})


def _ratio_is_one(recipe: AnyRecipe) -> bool:
    return (
        isinstance(recipe, Recipe)
        and recipe.train.updates == 1
        and recipe.algorithm.old_logprobs == "trainer"
        and not recipe.algorithm.policy_loss
    )


def _adds_tis(recipe: AnyRecipe) -> bool:
    return isinstance(recipe, Recipe) and recipe.rollout.streams and not recipe.algorithm.corrects_for_engine


def _shares_token_weights(recipe: AnyRecipe) -> bool:
    """Say whether GSPO's shared ratio gives each token the mean of its response's weights."""
    if not isinstance(recipe, Recipe) or recipe.algorithm.name != "gspo" or recipe.teacher:
        return False
    mis = recipe.algorithm.mis
    return recipe.algorithm.tis or _adds_tis(recipe) or bool(mis and mis.level == "token")


def _confounded(recipe: AnyRecipe, cells: Mapping[str, AnyRecipe]) -> Iterator[str]:
    """Yield a note for each named cell that is more than one setting away from every earlier one."""
    named = [name for name, value in recipe.sweep.items() if isinstance(value, dict)]
    first = list(cells.values())[:: len(cells) // len(named)] if named else []
    tables = [dotted(result_settings(each)) for each in first]
    for number in range(1, len(named)):
        changes = [
            [key for key in _varying([first[other], first[number]]) if key in tables[other] | tables[number]]
            for other in range(number)
        ]
        if len(keys := min(changes, key=len)) > 1:
            yield (
                f"{named[changes.index(keys)]} and {named[number]} differ in {', '.join(keys)}, so a difference "
                "between them cannot be put down to one setting."
            )


def _unstated(cells: Mapping[str, AnyRecipe], swept: set[str]) -> Iterator[str]:
    """Yield what changes with the swept settings, although the sweep does not name it."""
    recipes = list(cells.values())

    def is_swept(key: str) -> bool:
        return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in swept)

    if keys := [key for key in _varying(recipes) if not is_swept(key) and ".published" not in key]:
        yield f"The arms also differ in {', '.join(keys)}, which the sweep does not name."
    scored = [each for each in recipes if isinstance(each, Posttraining)]
    for name in dict.fromkeys(name for each in scored for name in each.eval):
        protocols = [_protocol(each, name) for each in scored if name in each.eval]
        if keys := [key for key in _differing(protocols) if not is_swept(f"eval.{name}.{key}")]:
            own = [key for key in keys if key in ("max_tokens", "reward", "prompt", "tools", "environment")]
            remedy = f" Set {', '.join(own)} under eval.{name}." * bool(own)
            yield f"The arms are also scored differently: {name} takes its {', '.join(keys)} from training.{remedy}"
    if len({_adds_tis(each) for each in recipes}) > 1 and not is_swept("algorithm.tis"):
        yield "Only the arms with rollout.ahead above 1 get importance sampling. Set algorithm.tis in all arms."
    if is_swept("train.steps") and any(each.train.schedule != "constant" for each in recipes):
        yield "The schedule follows train.steps, so the arms also differ in their learning rate at each step."
    lengths = is_swept("train.steps") or is_swept("train.epochs")
    if not lengths and len(counts := {_samples(each) for each in recipes if not each.train.epochs}) > 1:
        yield f"The arms also differ in how many samples they train on: from {min(counts):,} to {max(counts):,}."


def _protocol(recipe: Posttraining, name: str) -> dict[str, Any]:
    """Return the settings of an evaluation that may come from training's."""
    own = recipe.eval[name]
    return recipe.rollout.model_dump(include=_EPISODES) | {
        "max_tokens": own.max_tokens or recipe.rollout.max_tokens,
        "reward": recipe.reward_of(own),
        "prompt": recipe.prompt_of(own),
        "tools": recipe.tools_of(own),
        "environment": recipe.environment_of(own),
        "precision": recipe.train.precision,
    }


def _samples(recipe: AnyRecipe) -> int:
    return (
        recipe.train.last_step * recipe.rollout.prompts * recipe.rollout.samples
        if isinstance(recipe, Recipe)
        else 0
    )


def _varying(recipes: Sequence[AnyRecipe]) -> list[str]:
    keys = _differing([dotted(each.model_dump(mode="json")) for each in recipes])
    return [key for key in keys if not key.startswith(_UNSAID)]


def _differing(tables: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]
