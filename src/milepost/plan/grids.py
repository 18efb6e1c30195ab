"""All of the trainer's parallel arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from milepost.models import Architecture
from milepost.plan import lora
from milepost.recipe import Recipe, Training
from milepost.recipe.schema import Parallel


@dataclass(frozen=True)
class Grids:
    """The same ranks form two grids: TP × CP × PP × DP, and for the experts ETP × EP × PP × expert DP."""

    ranks: int
    dp: int
    expert_dp: int

    @classmethod
    def of(cls, recipe: Training) -> Self:
        p, ranks = recipe.parallel, recipe.cluster.nodes * recipe.cluster.devices
        return cls(ranks, ranks // (p.tp * p.cp * p.pp), ranks // (p.etp * p.ep * p.pp))


def stage_layers(parallel: Parallel, layers: int) -> list[int] | None:
    """Layers in each pipeline stage, or None if they do not split."""
    first, last = parallel.first_stage, parallel.last_stage
    stated = [count for count in (first, last) if count is not None]
    stages, rest = parallel.pp - len(stated), layers - sum(stated)
    if (stated and parallel.pp == 1) or (rest % stages or rest < stages if stages else rest):
        return None
    middle = [rest // stages] * stages if stages else []
    counts = [*filter(None, [first]), *middle, *filter(None, [last])]
    return None if any(count % parallel.vp for count in counts) else counts


def layers_by_stage(parallel: Parallel, layers: int) -> list[list[int]]:
    """Return the layers that each pipeline stage holds. Virtual stages go round the pipeline."""
    counts, numbers = stage_layers(parallel, layers) or [], iter(range(layers))
    held: list[list[int]] = [[] for _ in counts]
    for _ in range(parallel.vp):
        for stage, count in zip(held, counts, strict=True):
            stage += islice(numbers, count // parallel.vp)
    return held


def grid_problems(recipe: Training) -> Iterator[str]:
    p, cluster = recipe.parallel, recipe.cluster
    ranks = cluster.nodes * cluster.devices
    have = f"cluster.nodes={cluster.nodes} × cluster.devices={cluster.devices} give {ranks}"
    for factors in ({"tp": p.tp, "cp": p.cp, "pp": p.pp}, {"etp": p.etp, "ep": p.ep, "pp": p.pp}):
        size = math.prod(factors.values())
        if ranks % size and ("tp" in factors or p.ep * p.etp > 1):
            named = " × ".join(f"{name}={value}" for name, value in factors.items())
            yield f"parallel: {named} needs a multiple of {size} ranks, and {have}; {_ranks_fix(recipe, factors)}."
    if p.vp > 1 and p.pp == 1:
        yield f"parallel.vp={p.vp} needs a pipeline; set parallel.pp (2 works) or parallel.vp to 1."
    yield from lora.setting_problems(recipe)


def model_problems(recipe: Training, model: Architecture) -> Iterator[str]:
    p = recipe.parallel
    yield from _must_split(model.tensor_splits(), "tp", p.tp) or _recurrence_problems(p, model)
    if isinstance(recipe, Recipe) and not model.served:
        yield f"No engine can sample from a {model.family}, so it trains only on a corpus."
    for key, reason in model.unsplit.items():
        if getattr(p, key) > 1:
            yield f"{reason} of a {model.family}; set parallel.{key} to 1."
    if model.experts:
        yield from _must_split({"experts": model.experts}, "ep", p.ep)
        yield from _must_split({"columns of an expert": model.expert_ffn}, "etp", p.etp)
        if p.tp > 1 and not p.sequence:
            yield f"Megatron trains a mixture at tp={p.tp} only with sequence parallelism; set parallel.sequence."
    elif p.ep * p.etp > 1:
        yield "The model has no experts; set parallel.ep and parallel.etp to 1."
    if stage_layers(p, model.layers) is None and (p.vp == 1 or p.pp > 1):
        stated = "".join(
            f", {key}={getattr(p, key)}" for key in ("first_stage", "last_stage") if getattr(p, key)
        )
        virtual = f" × vp={p.vp}" if p.vp > 1 else ""
        yield f"{model.layers} layers do not split over pp={p.pp}{virtual}{stated}; {_stages_fix(p, model.layers)}."
    yield from lora.model_problems(recipe, model, layers_by_stage(p, model.layers))


def nearest_divisor(sizes: list[int], wanted: int) -> int:
    common = math.gcd(*sizes)
    return min((d for d in range(1, common + 1) if common % d == 0), key=lambda d: (abs(d - wanted), d))


def _must_split(widths: dict[str, int], key: str, parts: int) -> list[str]:
    if not (uneven := [f"{size} {name}" for name, size in widths.items() if size % parts]):
        return []
    works = nearest_divisor(list(widths.values()), parts)
    return [f"{' and '.join(uneven)} do not split over {key}={parts}; set parallel.{key} ({works} works)."]


def _recurrence_problems(parallel: Parallel, model: Architecture) -> Iterator[str]:
    """Context parallelism shares out again what tensor parallelism has left each rank."""
    tp, cp = parallel.tp, parallel.cp
    widths = model.context_splits(tp * cp)
    if uneven := [f"{size} {name}" for name, size in widths.items() if size % (tp * cp)]:
        works = nearest_divisor([size // tp for size in widths.values()], cp)
        yield f"{' and '.join(uneven)} do not split over tp={tp} × cp={cp}; set parallel.cp ({works} works)."


def _ranks_fix(recipe: Training, factors: dict[str, int]) -> str:
    cluster, size = recipe.cluster, math.prod(factors.values())
    ranks = cluster.nodes * cluster.devices
    if factors.get("etp", 1) > 1 and ranks % (size // factors["etp"]) == 0:
        return "set parallel.etp (1 works)"
    if cluster.nodes == 1 and size <= 8:
        return f"set cluster.devices ({size} works)"
    p = recipe.parallel
    both = math.lcm(p.tp * p.cp * p.pp, p.etp * p.ep * p.pp)
    step = both // math.gcd(both, cluster.devices)
    return f"set cluster.nodes ({math.ceil(cluster.nodes / step) * step} works)"


def _stages_fix(parallel: Parallel, layers: int) -> str:
    if parallel.pp == 1:
        return "remove parallel.first_stage and parallel.last_stage"
    even = layers / parallel.pp
    # The last stage also holds the output layer, so it should be the lighter one.
    for last in sorted(range(1, layers), key=lambda count: (count > even, abs(count - even))):
        if stage_layers(parallel.model_copy(update={"last_stage": last}), layers):
            return f"set parallel.last_stage ({last} works)"
    if parallel.vp > 1:
        return (
            "set parallel.vp (1 works)"
            if stage_layers(parallel.model_copy(update={"vp": 1}), layers)
            else "set parallel.vp to 1 first"
        )
    return f"set parallel.pp ({nearest_divisor([layers], parallel.pp)} works) and remove the uneven stages"
