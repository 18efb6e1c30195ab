"""What the engines and the sampling settings must satisfy."""

from collections.abc import Iterator
from typing import Any

from milepost.errors import UserError
from milepost.models import Architecture
from milepost.models.positions import usable_context
from milepost.plan.grids import nearest_divisor
from milepost.recipe import Posttraining, Recipe
from milepost.recipe.problems import Data, Task
from milepost.recipe.rollout import VLLM_MIN_TEMPERATURE
from milepost.rollout.fidelity import ignored_settings, ignored_window
from milepost.rollout.flags import further_options
from milepost.rollout.sglang import requirements as sglang
from milepost.rollout.vllm import requirements as vllm
from milepost.weights.source import is_mxfp4

FP8_BLOCK = 128


def rollout_problems(recipe: Posttraining) -> Iterator[str]:
    rollout, devices = recipe.rollout, recipe.cluster.devices
    size, serving = rollout.engine_devices, (rollout.nodes or recipe.cluster.nodes) * devices
    try:
        if reserved := {"sglang": sglang.RESERVED, "vllm": vllm.RESERVED}.get(rollout.engine):
            further_options(rollout.options, reserved)
    except UserError as error:
        yield str(error)
    if rollout.engine == "local":
        for key in ("engine_devices", "attention_dp", "ep", "deepep", "graph_sizes"):
            if getattr(rollout, key) != type(rollout).model_fields[key].default:
                yield f"rollout.{key} is for SGLang and vLLM; remove it, or set rollout.engine to one of them."
        for key, value in rollout.options.items():
            if key != "batch_size" or type(value) is not int or value < 1:
                yield f"rollout.options.{key} is {value!r}; the local engine takes only batch_size, from 1."
    elif serving % size or (size % devices and devices % size):
        fits = [n for n in range(1, serving + 1) if serving % n == 0 and not (n % devices and devices % n)]
        works = min(fits, key=lambda n: (n % rollout.ep != 0, abs(n - size)))
        yield (
            f"Engines of {size} devices do not tile {serving} devices in nodes of {devices}; "
            f"set rollout.engine_devices ({works} works)."
        )
    else:
        for key in ("attention_dp",) if rollout.engine == "vllm" else ("attention_dp", "ep"):
            if size % (parts := getattr(rollout, key)):
                works = nearest_divisor([size], parts)
                yield f"An engine's {size} devices do not split over {key}={parts}; set rollout.{key} ({works} works)."
        if rollout.deepep and rollout.ep != size:
            yield f"DeepEP spreads the experts over all {size} devices of an engine; set rollout.ep ({size} works)."
    if rollout.engine == "vllm":
        yield from _vllm_problems(recipe, serving)
    if isinstance(recipe, Recipe):
        yield from _batch_problems(recipe)


def _batch_problems(recipe: Recipe) -> Iterator[str]:
    rollout, train = recipe.rollout, recipe.train
    if (samples := rollout.prompts * rollout.samples) % train.updates:
        yield (
            f"{rollout.prompts} prompts × {rollout.samples} samples do not split over {train.updates} updates; "
            f"set train.updates ({nearest_divisor([samples], train.updates)} works)."
        )
    if rollout.ahead and not rollout.nodes:
        yield "rollout.ahead samples while the trainer works, so the engines need nodes; set rollout.nodes (1 works)."
    if (overlong := recipe.algorithm.overlong) and overlong.tokens > rollout.max_tokens:
        yield (
            f"algorithm.overlong.tokens={overlong.tokens} is more than rollout.max_tokens={rollout.max_tokens}; "
            f"lower it ({max(1, rollout.max_tokens // 5)} works)."
        )


def _vllm_problems(recipe: Posttraining, serving: int) -> Iterator[str]:
    rollout = recipe.rollout
    size, dp, ep = rollout.engine_devices, rollout.attention_dp, rollout.ep
    if ep not in (1, size) and size % dp == 0:
        tp, fix = size // dp, f"set rollout.ep ({size} works)"
        if ep % tp == 0 and serving % ep == 0:
            fix = f"set rollout.attention_dp ({ep // tp} works) and rollout.engine_devices ({ep} works)"
        yield f"vLLM's expert parallelism must equal TP × DP, which is {tp} × {dp}, and rollout.ep is {ep}; {fix}."
    if rollout.deepep == "auto":
        yield "vLLM does not switch between DeepEP's modes; set rollout.deepep (low_latency works)."
    if problem := rollout.vllm_logprob_problem():
        yield problem
    temperatures = {f"eval.{name}": each.temperature for name, each in recipe.eval.items()}
    for name, value in {"rollout": rollout.temperature, **temperatures}.items():
        if 0 < value < VLLM_MIN_TEMPERATURE:
            yield f"vLLM would raise {name}.temperature={value:g}; set it ({VLLM_MIN_TEMPERATURE} works)."


def config_problems(recipe: Posttraining, config: dict[str, Any]) -> Iterator[str]:
    """Yield what the engines cannot do with a model of any family."""
    rollout, context = recipe.rollout, usable_context(config)
    limits = {"rollout.max_tokens": rollout.max_tokens}
    limits |= {
        f"eval.{name}.max_tokens": each.max_tokens for name, each in recipe.eval.items() if each.max_tokens
    }
    for key, limit in limits.items():
        if context and limit >= context:
            yield (
                f"{key}={limit:,} leaves no room for a prompt in the model's context of {context:,}; "
                f"lower it ({context - min(2048, context // 2):,} works)."
            )
    yield from ignored_settings(config, rollout.engine)
    if (
        rollout.engine != "local"
        and "quantization_config" in config
        and not (rollout.fp8 or is_mxfp4(config))
    ):
        yield f"The model is stored in FP8, so {rollout.engine} takes only FP8 updates; set rollout.fp8 to true."
    if not ((window := ignored_window(config, rollout.engine)) and context and window < context):
        return
    sets: dict[str, Task | Data] = {f"eval.{name}": each for name, each in recipe.eval.items()}
    if isinstance(recipe, Recipe):
        sets = {
            f"mix.{name}" if own else "data": own or recipe.data for name, own in recipe.sources.items()
        } | sets
    for key, each in sets.items():
        if (each.max_prompt_tokens or context) + (
            getattr(each, "max_tokens", 0) or rollout.max_tokens
        ) > window:
            yield (
                f"{rollout.engine} ignores the model's sliding_window of {window:,}; keep {key}.max_prompt_tokens "
                "plus max_tokens within it, or set rollout.engine to local."
            )


def serving_problems(recipe: Posttraining, model: Architecture) -> Iterator[str]:
    rollout = recipe.rollout
    if rollout.routing_replay and not model.experts:
        yield "The model has no experts; remove rollout.routing_replay."
    if rollout.fp8 and model.served and not model.quantizable:
        yield f"No engine reads a {model.family} in block FP8; set rollout.fp8 to false."
        return
    if isinstance(recipe, Recipe) and rollout.engine not in model.engines:
        yield f"Milepost cannot send a {model.family}'s weights to {rollout.engine}; set rollout.engine (sglang works)."
    if rollout.engine == "sglang" and recipe.cluster.device == "cpu" and not model.sglang_on_cpu:
        yield f"SGLang has no CPU kernels for a {model.family}; set rollout.engine to local."
    size = rollout.engine_devices
    if rollout.engine == "local" or size % rollout.attention_dp or size % rollout.ep:
        return
    attention_tp = size // rollout.attention_dp
    if model.heads % attention_tp or (model.kv_heads % attention_tp and attention_tp % model.kv_heads):
        works = nearest_divisor([model.kv_heads], attention_tp) * rollout.attention_dp
        yield (
            f"{model.heads} heads with {model.kv_heads} KV heads do not split over an engine's {attention_tp} "
            f"attention ranks; set rollout.engine_devices ({works} works)."
        )
    for name, heads in model.context_splits(attention_tp).items():
        if heads % attention_tp:
            works = nearest_divisor([heads], attention_tp) * rollout.attention_dp
            yield (
                f"{heads} {name} do not split over an engine's {attention_tp} attention ranks; "
                f"set rollout.engine_devices ({works} works)."
            )
    if rollout.ep > 1 and (not model.experts or model.experts % rollout.ep):
        works = nearest_divisor([model.experts, size], rollout.ep) if model.experts else 1
        yield f"{model.experts} experts do not split over an engine's ep={rollout.ep}; set rollout.ep ({works} works)."
    if rollout.fp8:
        yield from _fp8_problems(recipe, model)
        yield from _fp8_dense_problems(recipe, model)


def dense_ranks(recipe: Posttraining) -> tuple[int, int]:
    """Return over how many of an engine's ranks a mixture's dense MLPs are split, and its shared experts."""
    rollout = recipe.rollout
    whole = {name.replace("-", "_"): value for name, value in rollout.options.items()}.get(
        "moe_dense_tp_size"
    ) == 1
    return 1 if whole else rollout.engine_devices, 1 if rollout.deepep else rollout.engine_devices


def _fp8_dense_problems(recipe: Posttraining, model: Architecture) -> Iterator[str]:
    """Yield the same for what a mixture has besides its routed experts."""
    dense, shared = dense_ranks(recipe)
    otherwise = "" if recipe.model.fp8_source else ", or rollout.fp8 to false"
    for name, width, parts, fix in (
        (
            "dense MLP",
            model.ffn if model.dense_layers else 0,
            dense,
            "rollout.options.moe_dense_tp_size to 1",
        ),
        ("shared expert", model.shared_ffn, shared, "rollout.deepep"),
    ):
        if recipe.rollout.engine == "sglang" and parts > 1 and width % (parts * FP8_BLOCK):
            yield (
                f"SGLang cannot split the FP8 weights of a {name} of width {width} over {parts} ranks; "
                f"set {fix}{otherwise}."
            )


def _fp8_problems(recipe: Posttraining, model: Architecture) -> Iterator[str]:
    """Yield a problem if a block of scales would straddle two of an engine's ranks."""
    size, ep = recipe.rollout.engine_devices, recipe.rollout.ep
    width, parts = (model.expert_ffn, size // ep) if model.experts else (model.ffn, size)
    if width % (parts * FP8_BLOCK) == 0 or (parts == 1 and not model.experts):
        return
    fits = [n for n in range(1, size + 1) if size % n == 0 and width % (n * FP8_BLOCK) == 0]
    fix = "set rollout.fp8 to false"
    if recipe.rollout.engine == "sglang" and model.shared_ffn % (size * FP8_BLOCK):
        fits = fits[:1]  # The shared expert needs DeepEP, which spreads the experts over all ranks.
    if fits:
        fix = (
            f"set rollout.ep ({size // fits[-1]} works)"
            if model.experts
            else f"set rollout.engine_devices ({fits[-1]} works)"
        )
    yield (
        f"{'vLLM' if recipe.rollout.engine == 'vllm' else 'SGLang'} cannot load FP8 weights whose MLP width {width} "
        f"is split over {parts} ranks, as "
        f"{width / parts:g} is no multiple of {FP8_BLOCK}; {fix}."
    )
