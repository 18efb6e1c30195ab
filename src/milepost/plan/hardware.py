"""What a site's GPUs and nodes cannot do, with the settings that avoid it."""

import re
from collections.abc import Iterator
from typing import Any

from milepost.cluster.placement import Placement
from milepost.launch.site import Site
from milepost.recipe import AnyRecipe, Posttraining, Recipe

type Settings = dict[str, Any]
"""Values by their dotted keys."""

_CAPABILITIES = {
    "[km][468]0|p4|p40|p100|1080|pascal": 6.0,
    "v100|volta": 7.0,
    "t4|2080|turing": 7.5,
    "a100|a800|a30|ampere": 8.0,
    "a10g?|a16|a40|a[456]000|3090": 8.6,
    "l4|l20|l40s?|4090": 8.9,
    "g?h200|h100|h800|h20|hopper": 9.0,
    "g?b[123]00|blackwell": 10.0,
}


def capability(gpu_type: str | None) -> float | None:
    """Return the compute capability of a GPU from Slurm's name for it, such as `nvidia_a100-sxm4-80gb`."""
    for names, found in _CAPABILITIES.items():
        if re.search(rf"(?:^|[^a-z0-9]|nvidia|tesla|[gr]tx)({names})(?![0-9])", (gpu_type or "").lower()):
            return found
    return None


def obstacles(recipe: AnyRecipe, site: Site) -> Iterator[tuple[str, Settings]]:
    """Yield what cannot work at a site whatever its memory, each with the settings that remove it."""
    cluster = recipe.cluster
    if site.gpus_per_node and cluster.devices > site.gpus_per_node:
        parts = next(
            n for n in range(2, cluster.devices + 1) if _fits(cluster.devices, n, site.gpus_per_node)
        )
        spread = {"cluster.devices": cluster.devices // parts, "cluster.nodes": cluster.nodes * parts}
        if isinstance(recipe, Recipe) and recipe.rollout.nodes:
            spread["rollout.nodes"] = recipe.rollout.nodes * parts
        if isinstance(recipe, Recipe) and recipe.teacher and recipe.teacher.nodes:
            spread["teacher.nodes"] = recipe.teacher.nodes * parts
        yield (
            f"cluster.devices is {cluster.devices}, and the site's nodes have {site.gpus_per_node} GPUs.",
            spread,
        )
    if site.max_nodes and (nodes := Placement.of_training(recipe).nodes) > site.max_nodes:
        yield f"The job needs {nodes} nodes, and the site's max_nodes allows {site.max_nodes}.", {}
    if (level := capability(site.gpu_type)) is None:
        return
    gpu = f"the site's GPUs are of type {site.gpu_type}"
    if level < 7.5:
        yield f"The locked CUDA 13 needs a Turing GPU or a later one, and {gpu}.", {}
    elif level < 8 and recipe.train.precision == "bf16":
        yield f"bf16 needs an Ampere GPU or a later one, and {gpu}.", {"train.precision": "fp32"}
    if level < 8.9 and recipe.train.fp8:
        yield f"train.fp8 needs a GPU that multiplies in FP8, and {gpu}.", {"train.fp8": False}
    if (
        not (isinstance(recipe, Posttraining) and recipe.tasks)
        or (rollout := recipe.rollout).engine == "local"
    ):
        return
    plain: Settings = {"rollout.fp8": False} | ({"model.fp8_source": None} if recipe.model.fp8_source else {})
    if rollout.fp8 and level < 8.9:
        yield f"rollout.fp8 needs a GPU that multiplies in FP8, and {gpu}.", plain
    if rollout.fp8 and level >= 10 and rollout.engine == "sglang":
        yield f"On Blackwell SGLang repacks FP8 scales, so no update fits them, and {gpu}.", plain
    if rollout.deepep and level < 9:
        yield f"rollout.deepep needs a Hopper GPU or a later one, and {gpu}.", {"rollout.deepep": None}


def _fits(devices: int, parts: int, most: int) -> bool:
    return devices % parts == 0 and devices // parts <= most
