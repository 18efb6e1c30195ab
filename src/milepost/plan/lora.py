"""What LoRA can train, and how large its adapter is."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from pathlib import Path

from milepost.models import Architecture, Parameter, Role
from milepost.recipe import Training
from milepost.recipe.lora import Lora
from milepost.recipe.references import model_reference
from milepost.weights.adapter import AdapterRecord

_TARGETS = {Role.ATTENTION: "attention", Role.MLP: "mlp", Role.EXPERT: "experts"}
_REFUSED = {
    "tp_comm_overlap": "is not tested with an adapter",
    "use_transformer_engine_op_fuser": "is not tested with an adapter",
    "cuda_graph_impl": "would replay the adapter where the reference has it off",
    "enable_cuda_graph": "would replay the adapter where the reference has it off",
    "external_cuda_graph": "would replay the adapter where the reference has it off",
    "delay_wgrad_compute": "calls a method that Bridge's LoRA layers lack",
    "moe_router_bias_update_rate": "would change the base, which no checkpoint holds",
}


def setting_problems(recipe: Training) -> Iterator[str]:
    """Yield the problems that need no model. A recipe without LoRA has some if it starts from an adapter."""
    source, lora, p = model_reference(recipe), recipe.lora, recipe.parallel
    if recipe.keep_optimizer and (lora or (source.is_checkpoint and AdapterRecord.read(Path(source.value)))):
        yield "keep_optimizer cannot carry Adam's state into or out of a LoRA run; set it to false, or use branch."
    if recipe.branch:
        theirs = AdapterRecord.read(Path(recipe.branch))
        if fault := branch_fault(lora, theirs):
            yield f"branch: {recipe.branch} {fault}."
    if lora is None:
        return
    if lora.rank % p.tp and set(lora.targets) != {"experts"}:
        works = lora.rank + -lora.rank % p.tp
        yield f"lora.rank={lora.rank} does not split over tp={p.tp}; set lora.rank ({works} works)."
    if "experts" in lora.targets and p.etp > 1:
        yield f"Bridge's adapters on experts are wrong at etp={p.etp}; set parallel.etp (1 works)."
    if recipe.train.fp8:
        yield "train.fp8 is not tested with lora; set it to false."
    for key, why in _REFUSED.items():
        if recipe.megatron.get(key) not in (None, False, "none"):
            yield f"With lora, megatron.{key} {why}; remove it."


def branch_fault(ours: Lora | None, theirs: AdapterRecord | None) -> str | None:
    """Return why a run cannot go on from a checkpoint, as the rest of a sentence about that checkpoint."""
    if theirs is None:
        return "holds no adapter; remove lora, or use it as model.source" if ours else None
    if ours and (ours.rank, ours.alpha, ours.targets) == (theirs.rank, theirs.alpha, theirs.targets):
        return None
    section = f"{{rank: {theirs.rank}, alpha: {theirs.alpha:g}, targets: [{', '.join(theirs.targets)}]}}"
    return f"holds an adapter; set lora to {section}, or use it as model.source"


def model_problems(recipe: Training, model: Architecture, stages: list[list[int]]) -> Iterator[str]:
    """Yield what the adapter cannot do with this model. `stages` has the layers of each pipeline stage."""
    if not (lora := recipe.lora):
        return
    if not model.adaptable:
        yield f"Milepost has no LoRA for a {model.family}; remove lora."
        return
    if "experts" in lora.targets and "experts" not in model.adaptable:
        yield f"Milepost adapts no experts of a {model.family}; remove them from lora.targets."
    adapted, tp = {layer for layer, _ in adapter_sizes(lora, model)}, recipe.parallel.tp
    if not all(adapted.intersection(layers) for layers in stages):
        what, fix = (
            ("a pipeline stage", "add others, or lower parallel.pp")
            if adapted
            else ("the model", "add others")
        )
        yield f"lora.targets ({', '.join(lora.targets)}) leave {what} with nothing to train; {fix}."
    if model.hidden % tp:
        yield f"With lora, {model.hidden} hidden columns do not split over tp={tp}; set parallel.tp (1 works)."


def suggestions(recipe: Training) -> Iterator[str]:
    if recipe.lora and recipe.train.lr < 5e-6:
        yield f"train.lr={recipe.train.lr:g} suits full training. An adapter usually needs about ten times that."


@lru_cache(maxsize=4)
def adapter_sizes(lora: Lora, model: Architecture) -> Counter[tuple[int | None, bool]]:
    """Count the adapter's parameters, by layer and by whether they belong to experts."""
    sizes: Counter[tuple[int | None, bool]] = Counter()
    for parameter in _adapted(lora, model):
        sizes[parameter.layer, parameter.role is Role.EXPERT] += lora.rank * sum(parameter.shape)
    return sizes


@lru_cache(maxsize=4)
def largest_adapted(lora: Lora, model: Architecture) -> int:
    return max((prod(parameter.shape) for parameter in _adapted(lora, model)), default=0)


def _adapted(lora: Lora, model: Architecture) -> Iterator[Parameter]:
    for parameter in model.megatron_parameters():
        # Neither a shared expert nor the projection into a latent is adapted.
        is_plain = ".shared_experts." not in parameter.key and "_down_proj." not in parameter.key
        if _TARGETS.get(parameter.role) in lora.targets and is_plain:
            yield parameter
