"""Whether a recipe's footprint fits its devices and nodes."""

from collections.abc import Iterator
from math import ceil

from milepost.launch.site import Site
from milepost.models import Architecture
from milepost.plan import engines
from milepost.plan.memory import GB, Footprint, Parts, cache_bytes, engine_bytes, parks, resident, total
from milepost.recipe import AnyRecipe, Posttraining, Recipe

ACCURACY = 0.1
"""The estimate of a rank's peak is within this share of the measured one."""


def problems(recipe: AnyRecipe, model: Architecture, need: Footprint, site: Site) -> Iterator[str]:
    """Yield what cannot fit. An estimate stops a run only against a site's stated memory, and beyond its error."""
    size, have = recipe.cluster.memory_gb, device_size(recipe, site)
    if (state := resident(need.trainer) / GB) > size:
        yield (
            f"The trainer's weights, gradients and optimiser take {state:.0f} GB a device, and {have}; "
            f"{_way_to_fit(recipe, need)}."
        )
    elif site.gpu_memory_gb and (peak := total(need.trainer) / GB) > size * (1 + ACCURACY):
        yield f"The trainer needs about {peak:.0f} GB a device, and {have}."
    elif site.gpu_memory_gb and (peak := total(need.update) / GB) > size * (1 + ACCURACY):
        yield f"A weight update needs about {peak:.0f} GB a device, and {have}."
    if site.host_memory_gb and (host := total(need.host) / GB) > site.host_memory_gb:
        yield f"A node needs {host:.0f} GB during a save, and has {site.host_memory_gb:g} (the site's host_memory_gb)."
    if not (isinstance(recipe, Posttraining) and need.engine):
        return
    rollout = recipe.rollout
    share = rollout.memory_fraction if rollout.engine != "local" else 1
    which, parts = _fullest_engine(recipe, model, need)
    if (engine := total(parts) / GB) > size * share:
        works = rollout.engine_devices
        while engine * rollout.engine_devices / works > size * share:
            works *= 2
        engine_kind = "set rollout.engine to sglang and " * (rollout.engine == "local")
        yield (
            f"{which} needs {engine:.0f} GB a device and may use {share:g} of it, and {have}; "
            f"{engine_kind}set rollout.engine_devices ({works} works)."
        )


def risks(recipe: AnyRecipe, need: Footprint, site: Site) -> Iterator[str]:
    """Yield what may not fit."""
    size, have = recipe.cluster.memory_gb, device_size(recipe, site)
    if (peak := total(need.trainer) / GB) > size:
        lighter = "lower train.tokens_per_device" if recipe.train.recompute else "set train.recompute"
        yield f"The trainer may need {peak:.1f} GB, and {have}. If it fails, {lighter}."
    if not isinstance(recipe, Recipe):
        return
    if (peak := total(need.update) / GB) > size:
        yield f"A weight update may need {peak:.1f} GB, and {have}. If it fails, lower rollout.bucket_mib."
    if not (recipe.rollout.nodes or parks(recipe)) and recipe.rollout.engine != "local":
        both = resident(need.trainer) / GB + size * recipe.rollout.memory_fraction
        if both > size:
            yield f"With train.offload off, the trainer and an engine take {both:.0f} GB together, and {have}."


def waste(recipe: Recipe, model: Architecture, need: Footprint) -> Iterator[str]:
    """Yield what fits, but makes the engines slower than they need be."""
    rollout, cluster = recipe.rollout, recipe.cluster
    if rollout.engine == "local":
        return
    # Each attention rank has a cache of its own, spread over the devices of its tensor parallelism.
    caches = (
        (rollout.nodes or cluster.nodes) * cluster.devices // rollout.engine_devices * rollout.attention_dp
    )
    responses = ceil(rollout.prompts * rollout.samples / caches)
    if 0 < (room := cache_bytes(recipe, need.engine) // need.engine["cache of one response"]) < responses:
        yield (
            f"An engine's cache holds {room} responses of rollout.max_tokens, and a step gives it {responses}. If "
            "they grow that long, the rest will wait. Raise rollout.memory_fraction, or give the engines more nodes."
        )
    if rollout.engine_devices > cluster.devices:
        sizes = {"engine_devices": cluster.devices, "attention_dp": 1, "ep": min(rollout.ep, cluster.devices)}
        changes = {key: size for key, size in sizes.items() if getattr(rollout, key) != size}
        alone = rollout.model_copy(update=changes)
        smaller = recipe.model_copy(update={"rollout": alone})
        weights = engine_bytes(smaller, model, rollout.max_tokens, fp8=rollout.fp8 and not recipe.eval)
        refused = [*engines.rollout_problems(smaller), *engines.serving_problems(smaller, model)]
        if not refused and cache_bytes(smaller, weights) >= weights["weights"] / 2:
            settings = " ".join(f"rollout.{key}={size}" for key, size in changes.items())
            yield (
                f"An engine spans {rollout.engine_devices // cluster.devices} nodes, so every token crosses the "
                f"network. With {settings} it fits one, with "
                f"{cache_bytes(smaller, weights) / GB:.0f} GB a device for its cache."
            )


def _fullest_engine(recipe: Posttraining, model: Architecture, need: Footprint) -> tuple[str, Parts]:
    """Find the fullest engine. An evaluation's has weights that are not FP8, and may have longer responses."""
    served = [("An engine", need.engine)]
    for name, protocol in recipe.eval.items():
        parts = engine_bytes(recipe, model, protocol.max_tokens or recipe.rollout.max_tokens, fp8=False)
        served.append((f"For eval.{name}, an engine", parts))
    limit = recipe.cluster.memory_gb * GB * recipe.rollout.memory_fraction
    return served[0] if total(need.engine) > limit else max(served, key=lambda item: total(item[1]))


def device_size(recipe: AnyRecipe, site: Site) -> str:
    key = "the site's gpu_memory_gb" if site.gpu_memory_gb else "cluster.memory_gb"
    return f"a device has {recipe.cluster.memory_gb:g} GB ({key})"


def _way_to_fit(recipe: AnyRecipe, need: Footprint) -> str:
    without_optimizer = total(need.trainer, ("weights", "gradients")) / GB
    if recipe.train.precision == "bf16" and without_optimizer <= recipe.cluster.memory_gb:
        return "set train.offload_optimizer (true works)"
    return "split the model further with parallel.pp, tp or ep"
