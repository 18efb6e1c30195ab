"""Estimates of memory and disk, in bytes. `bench/memory.py` holds the trainer's against measured peaks."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil, prod

from milepost.models import Architecture, Parameter, Role
from milepost.plan.engines import dense_ranks
from milepost.plan.grids import Grids, layers_by_stage
from milepost.plan.lora import adapter_sizes, largest_adapted
from milepost.recipe import AnyRecipe, Posttraining, Recipe, Sft, Training

GB = 10**9
PROCESS_BYTES = 4 * GB
"""An allowance for the host memory of a rank's Python, CUDA's libraries and its share of a batch."""
_STATE = ("weights", "gradients", "optimizer")
_SHARED, _LATENT = "shared expert", "latent"

type Parts = dict[str, int]
"""Bytes, by what takes them."""


@dataclass(frozen=True)
class Stage:
    """The parameters that one rank of a pipeline stage holds."""

    layers: int
    dense: int
    expert: int
    adapter: tuple[int, int] | None = None
    """Under LoRA, the dense and the expert parameters that are trained in their place."""

    @property
    def trained(self) -> tuple[int, int]:
        return self.adapter or (self.dense, self.expert)


@dataclass(frozen=True)
class Footprint:
    trainer: Parts
    """On the fullest of the trainer's devices."""
    engine: Parts
    """On each of an engine's devices."""
    host: Parts
    """On one of the trainer's nodes, during a save."""
    disk: Parts
    update: Parts = field(default_factory=dict)
    """On one of the trainer's devices while the weights go to the engines, with the engine that shares it."""


def stages(recipe: Training, model: Architecture) -> list[Stage]:
    p, sizes = recipe.parallel, _survey(model).by_layer
    table = ceil(model.vocab / p.tp) * model.hidden
    found = []
    for index, layers in enumerate(layers_by_stage(p, model.layers)):
        whole, split, expert = (sum(sizes[n, way] for n in layers) for way in ("whole", "split", "expert"))
        first, last = index == 0, index == p.pp - 1
        ends = first * table + last * (model.hidden + (0 if model.tied and first else table))
        adapter = None
        if recipe.lora:
            counts = adapter_sizes(recipe.lora, model)
            adapter = (
                sum(counts[n, False] for n in layers) // p.tp,
                sum(counts[n, True] for n in layers) // p.ep,
            )
        found.append(Stage(len(layers), whole + split // p.tp + ends, expert // (p.ep * p.etp), adapter))
    return found


def state_bytes(recipe: Training, stage: Stage) -> Parts:
    """Size one rank's weights, gradients and share of the optimiser. Megatron pads its buffers a little more."""
    grids, width = Grids.of(recipe), _width(recipe)
    dense, expert = stage.trained
    owned = ceil(dense / (grids.dp * recipe.parallel.cp)) + ceil(expert / grids.expert_dp)
    held = stage.dense + stage.expert + sum(stage.adapter or ())
    # Two fp32 moments, and an fp32 master copy unless the weights are fp32 themselves.
    return {
        "weights": held * width,
        "gradients": (dense + expert) * 4,
        "optimizer": owned * (8 if width == 4 else 12),
    }


def training_bytes(recipe: AnyRecipe, model: Architecture) -> list[Parts]:
    """Return what a device of each pipeline stage holds at its peak, while it starts or takes an update."""
    found = []
    for index, stage in enumerate(stages(recipe, model)):
        state = state_bytes(recipe, stage)
        if recipe.train.offload_optimizer:
            del state["optimizer"]
        # Megatron builds the model, and then copies what it trains into a buffer. The optimiser comes later.
        starting = {"start": sum(stage.trained) * _width(recipe) - state.get("optimizer", 0)}
        found.append(state | max(_pass_bytes(recipe, model, index), starting, key=total))
    return found


def footprint(recipe: AnyRecipe, model: Architecture) -> Footprint:
    ranks, engine, update = training_bytes(recipe, model), {}, {}
    if isinstance(recipe, Recipe):
        engine = engine_bytes(recipe, model, recipe.rollout.max_tokens, fp8=recipe.rollout.fp8)
        update = _update_bytes(recipe, model, ranks, engine)
    elif isinstance(recipe, Sft) and recipe.eval:
        engine = engine_bytes(recipe, model, recipe.rollout.max_tokens, fp8=False)
    return Footprint(
        max(ranks, key=total), engine, _host_bytes(recipe, model, engine), _disk_bytes(recipe, model), update
    )


def engine_bytes(recipe: Posttraining, model: Architecture, tokens: int, *, fp8: bool) -> Parts:
    """Return the least that an engine's device holds, for responses of `tokens`."""
    rollout, width = recipe.rollout, _width(recipe)
    attention_tp = rollout.engine_devices // rollout.attention_dp
    quantized = 1 if fp8 and rollout.engine != "local" else width
    dense, shared = dense_ranks(recipe)
    shares = {Role.MLP: dense, _SHARED: shared, Role.EXPERT: rollout.engine_devices}
    shares |= dict.fromkeys((Role.ROUTER, Role.NORM, _LATENT), 1)
    weights = sum(
        size * (quantized if in_fp8 else width) // shares.get(role, attention_tp)
        for (role, in_fp8), size in _survey(model).by_role.items()
    )
    state = 4 * model.recurrent_state // attention_tp  # In fp32.
    return {"weights": weights, "cache of one response": _token_bytes(recipe, model) * tokens + state}


def cache_bytes(recipe: Posttraining, engine: Parts) -> int:
    """Return what the weights leave of an engine's share of a device."""
    return max(0, int(recipe.cluster.memory_gb * GB * recipe.rollout.memory_fraction) - engine["weights"])


def parks(recipe: Recipe) -> bool:
    """Say whether the trainer's state waits on the host while the engines sample."""
    return not recipe.rollout.nodes if recipe.train.offload is None else recipe.train.offload


def total(parts: Parts, names: tuple[str, ...] | None = None) -> int:
    return sum(size for name, size in parts.items() if names is None or name in names)


def resident(parts: Parts) -> int:
    """Add up the parts that are counted exactly, and stay between updates."""
    return total(parts, _STATE)


def _pass_bytes(recipe: AnyRecipe, model: Architecture, index: int) -> Parts:
    """Estimate what the micro-batches that a stage has in flight keep, and what one backward pass adds."""
    p, train, width = recipe.parallel, recipe.train, _width(recipe)
    if isinstance(recipe, Recipe):
        tokens = max(train.tokens_per_device, recipe.rollout.max_tokens // p.cp)
    else:
        length = recipe.chats.length if isinstance(recipe, Sft) else recipe.corpus.length
        tokens = max(
            (train.micro_batch or 1) * length // p.cp, 0 if train.micro_batch else train.tokens_per_device
        )
    layers = layers_by_stage(p, model.layers)[index]
    kept = [model.activations(layer) for layer in layers]
    values = (len(layers) * model.hidden if train.recompute else sum(kept)) * (p.pp - index)
    values += max(kept) * train.recompute + max(map(model.backward_scratch, layers))
    parts = {"activations": tokens * values * width // p.tp}
    if index == p.pp - 1:
        # A chunk's logits and their exponentials, in fp32, and the product that they came from.
        parts["logits"] = (8 + width) * min(tokens, train.logprob_chunk) * (model.vocab // p.tp)
    return parts


def _update_bytes(recipe: Recipe, model: Architecture, ranks: list[Parts], engine: Parts) -> Parts:
    staying = ("weights",) if parks(recipe) else _STATE
    # The tensors that wait for a bucket, the bucket, and the one before it. The embedding is never cut.
    bucket = max(int(recipe.rollout.bucket_mib * 2**20), _survey(model).largest * _width(recipe))
    parts = {"trainer": max(total(rank, staying) for rank in ranks)}
    parts["buckets"] = min(3 * bucket, 2 * model.parameters * _width(recipe))
    if recipe.lora:  # One weight at a time is summed in fp32, and rounded.
        parts["merging"] = (4 + _width(recipe)) * largest_adapted(recipe.lora, model) // recipe.parallel.tp
    return parts if recipe.rollout.nodes else parts | {"engine": engine["weights"]}


def _host_bytes(recipe: AnyRecipe, model: Architecture, engine: Parts) -> Parts:
    train, states = recipe.train, [state_bytes(recipe, stage) for stage in stages(recipe, model)]
    weights, optimizer = (max(state[name] for state in states) for name in ("weights", "optimizer"))
    # Unless training goes on meanwhile, a save copies one tensor at a time, which is at most in fp32.
    one_tensor = 4 * _survey(model).largest // recipe.parallel.tp
    saved = max(sum(stage.trained) for stage in stages(recipe, model)) * _width(recipe) + optimizer
    if recipe.lora:
        one_tensor = min(one_tensor, saved)
    rank = {"save": saved if train.async_save and not isinstance(recipe, Recipe) else one_tensor}
    if train.offload_optimizer:  # With an fp32 copy of the gradients, which is pinned.
        rank["optimizer"] = int(optimizer * (1 + _survey(model).rounded_up / model.parameters / 3))
    colocated = isinstance(recipe, Recipe) and not recipe.rollout.nodes
    if isinstance(recipe, Recipe):
        if recipe.algorithm.kl is not None and not recipe.lora:
            rank["reference"] = 2 * weights
        if parks(recipe):
            rank["parked"] = weights + (0 if train.offload_optimizer else optimizer)
        if (
            colocated and recipe.rollout.engine == "vllm"
        ):  # The first engine's, while the first update is proved.
            rank["engine"] = int(
                engine["weights"] * min(1, recipe.rollout.engine_devices / recipe.cluster.devices)
            )
        if colocated and recipe.rollout.routing_replay and recipe.rollout.engine == "sglang":
            cached = cache_bytes(recipe, engine) // max(1, _token_bytes(recipe, model))
            rank["routes"] = cached * model.layers * model.top_k * 4  # SGLang keeps them for its whole cache.
    if recipe.cluster.device != "cpu":
        rank["processes"] = PROCESS_BYTES * (1 + colocated)
    return {name: size * recipe.cluster.devices for name, size in rank.items()}


def _disk_bytes(recipe: AnyRecipe, model: Architecture) -> Parts:
    train, size = recipe.train, model.parameters * _width(recipe)
    trained = adapter_sizes(recipe.lora, model).total() if recipe.lora else model.parameters
    snapshot = trained * _width(recipe)
    state = snapshot + trained * (8 if train.precision == "fp32" else 12)
    # A new checkpoint is written before the oldest is removed.
    saves = min(train.keep + 1, ceil(train.steps / train.save_every))
    fp8 = isinstance(recipe, Recipe) and recipe.rollout.fp8
    one_folder = fp8 and recipe.model.fp8_source == recipe.model.source  # The model is published in FP8.
    disk = {
        "download": (1 if one_folder else 2) * model.parameters,
        "checkpoints": saves * state,
        "export": size,
    }
    disk["fp8"] = model.parameters if fp8 and not one_folder else 0
    disk["torch_dist"] = 2 * model.parameters if recipe.model.load == "torch_dist" else 0
    disk["snapshots"] = train.steps // train.snapshot_every * snapshot if train.snapshot_every else 0
    if isinstance(recipe, Posttraining) and recipe.select_on and train.snapshot_every:
        disk["their exports"] = (train.steps - 1) // train.snapshot_every * size
    disk["adapter"] = snapshot if recipe.lora else 0
    return {name: size for name, size in disk.items() if size}


def _token_bytes(recipe: Posttraining, model: Architecture) -> int:
    return model.cached_values(recipe.rollout.engine_devices // recipe.rollout.attention_dp) * _width(recipe)


def _width(recipe: Training) -> int:
    return 4 if recipe.train.precision == "fp32" else 2


@dataclass
class _Survey:
    """A model's parameters, counted once for all the layouts that are tried."""

    by_layer: Counter[tuple[int | None, str]] = field(default_factory=Counter)
    by_role: Counter[tuple[str, bool]] = field(default_factory=Counter)
    largest: int = 0
    rounded_up: int = 0
    """Their number if each tensor had a power of two, as torch rounds pinned memory."""


@lru_cache(maxsize=4)
def _survey(model: Architecture) -> _Survey:
    found = _Survey()
    for parameter in model.megatron_parameters():
        size = prod(parameter.shape)
        found.by_layer[parameter.layer, _placement(parameter)] += size
        found.by_role[_kind(parameter), next(iter(parameter.parts.values())).quantized] += size
        found.largest = max(found.largest, size)
        found.rounded_up += 1 << (size - 1).bit_length()
    return found


def _kind(parameter: Parameter) -> str:
    """Return its role, unless it is spread otherwise than the rest of that role."""
    if "_down_proj." in parameter.key:
        return _LATENT
    return _SHARED if ".shared_experts.linear" in parameter.key else parameter.role


def _placement(parameter: Parameter) -> str:
    """Return how tensor and expert parallelism spread a parameter of a layer."""
    match parameter.role:
        case Role.EXPERT:
            return "expert"
        case Role.ROUTER_BIAS:
            return "not trained"
        case Role.NORM | Role.ROUTER if not parameter.key.endswith(".mixer.norm.weight"):
            return "whole"
    # The bias of a row-parallel layer is added once, after the sum, so every rank has all of it.
    return "whole" if parameter.key.endswith(("proj.bias", "fc2.bias", "down_proj.weight")) else "split"
