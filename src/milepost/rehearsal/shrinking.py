"""A shrunken copy of a recipe, with the same architecture, algorithm, engine and kinds of parallelism."""

from dataclasses import dataclass, field
from math import lcm
from pathlib import Path
from typing import Any

from milepost.chain import noise
from milepost.errors import MilepostError, UserError
from milepost.models import Architecture
from milepost.models.architecture import families
from milepost.models.keys import function_keys
from milepost.models.shrinking import shrink_sizes
from milepost.plan.sizes import find_config
from milepost.recipe import AnyRecipe, Posttraining, Recipe, Sft
from milepost.recipe.pretraining import BYTES, MOCK
from milepost.recipe.references import GENERATED_MODEL, TEMPLATES, model_reference
from milepost.rollout.fidelity import ignored_window
from milepost.store import RunFolder

_TOKENS = 16
_SIZES = ("tp", "pp", "vp", "cp", "ep", "etp")


@dataclass
class Rehearsal:
    recipe: AnyRecipe
    replaced: list[str] = field(default_factory=list)
    """What the rehearsal does not try."""


def layers_for(recipe: AnyRecipe) -> int:
    """Return the fewest layers that its shrunken layout holds."""
    return _shrink_layout(recipe.model_dump())


def shrink(recipe: AnyRecipe, *, on_gpu: bool, depth: int = 1) -> Rehearsal:
    """Return a small copy of the recipe, whose model has a multiple of `depth` layers."""
    local = Path(recipe.model.source).is_absolute()
    if (config := find_config(recipe, model_reference(recipe).description if local else None)) is None:
        raise UserError(
            "A rehearsal needs no network, so it needs the model's sizes. Add what `milepost sizes HF_DIR` "
            "prints to the recipe's model section."
        )
    settings: dict[str, Any] = recipe.model_dump() | {"sweep": {}, "branch": None, "keep_optimizer": False}
    layers = _shrink_layout(settings)
    own = function_keys(config)
    sizes = shrink_sizes(own, depth := lcm(layers, depth), narrow=not on_gpu)
    if isinstance(recipe, Posttraining) and ignored_window(config, recipe.rollout.engine):
        sizes["sliding_window"] = sizes["max_position_embeddings"]
    for stage in ("first_stage", "last_stage"):
        if settings["parallel"][stage]:
            settings["parallel"][stage] *= Architecture.from_config(sizes).layers // layers
    settings["model"] = {"source": GENERATED_MODEL, "load": recipe.model.load, "sizes": sizes}
    _shrink_training(settings)
    if isinstance(recipe, Recipe):
        replaced = ["The weights, the tokenizer, the problems and the reward are generated.", "W&B is off."]
        _shrink_rollouts(settings)
        if any(recipe.tools_of(each) or recipe.environment_of(each) for each in recipe.sources.values()):
            replaced.append(
                "Episodes have two turns around the calculator, in place of your tools and environment."
            )
            _shrink_episodes(settings)
        replaced += [] if on_gpu else _engines_for_a_cpu(settings["rollout"], sizes["model_type"])
        replaced += _shrink_teacher(settings, shrink_sizes(own, 2 * depth, narrow=not on_gpu))
    elif isinstance(recipe, Sft):
        replaced = ["The weights, the tokenizer, the chats and the problems are generated.", "W&B is off."]
        _shrink_chats(settings)
        replaced += (
            _engines_for_a_cpu(settings["rollout"], sizes["model_type"]) if recipe.eval and not on_gpu else []
        )
    else:
        replaced = ["The weights are generated, and the corpus is mock data.", "W&B is off."]
        _shrink_corpus(settings)
    replaced += [] if on_gpu else _trainer_for_a_cpu(settings)
    asked, tried = recipe.parallel.model_dump(), settings["parallel"]
    if smaller := [f"{key} {tried[key]} for {asked[key]}" for key in _SIZES if tried[key] != asked[key]]:
        replaced.append(f"The layout has {', '.join(smaller)}.")
    return Rehearsal(type(recipe).model_validate(settings), replaced)


def check_gradients(run: RunFolder) -> str:
    norms = [row["grad_norm"] for row in run.read_metrics()]
    if not norms or not all(norms):
        raise MilepostError(
            f"The rehearsal's gradient norms were {norms}, so it has not tried the backward pass."
        )
    return f"The rehearsal passed, with gradient norms {', '.join(f'{norm:.3g}' for norm in norms)}."


def _shrink_layout(settings: dict[str, Any]) -> int:
    """Give size 2 to each kind of parallelism that is used. Return the layers that this needs."""
    parallel, cluster = settings["parallel"], settings["cluster"]
    has_dp = cluster["nodes"] * cluster["devices"] > parallel["tp"] * parallel["cp"] * parallel["pp"]
    for key in _SIZES:
        parallel[key] = min(parallel[key], 2)
    # Megatron shards the optimiser over CP just as over DP, so DP is added only while the job stays small.
    dense = parallel["tp"] * parallel["cp"] * parallel["pp"]
    ranks = max(dense * (2 if has_dp and dense < 8 else 1), parallel["etp"] * parallel["ep"] * parallel["pp"])
    engine = min(settings.get("rollout", {}).get("engine_devices", 1), 2)
    devices = max(min(cluster["devices"], 2, ranks) if cluster["nodes"] > 1 else ranks, engine)
    cluster |= {"devices": devices, "nodes": max(1, ranks // devices)}
    uneven = "last_stage" if parallel["last_stage"] else "first_stage" if parallel["first_stage"] else None
    parallel |= {"first_stage": None, "last_stage": None} | ({uneven: parallel["vp"]} if uneven else {})
    return (3 if uneven else 2) * parallel["vp"]


def _shrink_training(settings: dict[str, Any]) -> None:
    train = settings["train"]
    train |= {"steps": 2, "epochs": None, "stop_at": None, "warmup": 0, "save_every": 1}
    train |= {"updates": min(train["updates"], 2), "tokens_per_device": 128, "logprob_chunk": 32}
    train |= {key: 2 for key in ("eval_every", "snapshot_every") if train[key]}
    train |= {"snapshot_every": 1} if settings.get("select_on") else {}
    settings["logging"] |= {"wandb": None}
    if settings["profile"]:
        settings["profile"] |= {"first_step": 2, "ranks": None}


def _shrink_corpus(settings: dict[str, Any]) -> None:
    parallel, cluster, corpus = settings["parallel"], settings["cluster"], settings["corpus"]
    settings["train"]["micro_batch"] = settings["train"]["micro_batch"] and 1
    dp = cluster["nodes"] * cluster["devices"] // (parallel["tp"] * parallel["cp"] * parallel["pp"])
    corpus |= {"source": MOCK, "tokenizer": BYTES, "index_maps": None, "length": 128, "batch": 2 * dp}
    settings["validation"] = {key: min(value, 1) for key, value in settings["validation"].items()}


def _shrink_chats(settings: dict[str, Any]) -> None:
    _shrink_evaluation(settings)
    settings["chats"] = {"source": "arithmetic", "completion_column": "label", "batch": 8, "length": 128}
    settings["validation"] = {key: min(value, 1) for key, value in settings["validation"].items()}


def _shrink_rollouts(settings: dict[str, Any]) -> None:
    rollout, algorithm, rewarded = settings["rollout"], settings["algorithm"], settings["reward"] is not None
    _shrink_evaluation(settings)
    settings["mix"] = {
        name: {"source": "arithmetic", "weight": each["weight"]} for name, each in settings["mix"].items()
    }
    settings["data"] = None if settings["mix"] else {"source": "arithmetic"}
    settings["reward"] = settings["reward"] if rewarded else None
    rollout |= {
        "prompts": 4,
        "samples": min(rollout["samples"], 4) if settings["teacher"] else 4,
        "bucket_mib": 0.5,
    }
    if algorithm["overlong"]:
        algorithm["overlong"]["tokens"] = _TOKENS // 4


def _shrink_evaluation(settings: dict[str, Any]) -> None:
    rollout = settings["rollout"]
    rollout |= {key: min(rollout[key], 2) for key in ("engine_devices", "attention_dp", "ep")}
    rollout |= {
        "nodes": min(rollout["nodes"], 1),
        "graph_sizes": rollout["graph_sizes"][:4],
        "max_tokens": _TOKENS,
    }
    reward = f"{noise.__name__}:{noise.reward.__name__}"
    settings |= {"reward": reward, "prompt": {}, "tools": {}, "environment": None}
    chosen_on = settings["select_on"]
    names = [name for name in settings["eval"] if name != chosen_on][:1]
    settings["eval"] = {
        name: {"source": "arithmetic"}
        | {key: protocol[key] for key in ("temperature", "top_p", "top_k")}
        | {"max_tokens": 2}
        for name, protocol in settings["eval"].items()
        if name in (*names, chosen_on)
    }


def _shrink_teacher(settings: dict[str, Any], sizes: dict[str, Any]) -> list[str]:
    if not (teacher := settings["teacher"]):
        return []
    lengths = ("max_position_embeddings", "sliding_window")
    sizes |= {key: value for key, value in settings["model"]["sizes"].items() if key in lengths}
    teacher |= {
        "source": GENERATED_MODEL,
        "revision": "main",
        "sizes": sizes,
        "nodes": min(teacher["nodes"], 1),
    }
    teacher["parallel"] = {
        "tp": min(teacher["parallel"]["tp"], settings["parallel"]["tp"], settings["cluster"]["devices"])
    }
    return ["The teacher is generated, of the student's family and twice as deep."]


def _shrink_episodes(settings: dict[str, Any]) -> None:
    settings |= {"tools": ["calculator"], "environment": "milepost.rehearsal.two_turns:play"}
    settings["prompt"] = {"template_file": str(TEMPLATES / "chatml.jinja")}
    settings["rollout"] |= {"max_tokens": 4 * _TOKENS, "max_turn_tokens": _TOKENS // 2, "max_turns": 2}
    sizes = settings["model"]["sizes"]
    if sizes.get("sliding_window") == sizes["max_position_embeddings"]:
        sizes["sliding_window"] = max(sizes["sliding_window"], 1024)
    sizes["max_position_embeddings"] = max(sizes["max_position_embeddings"], 1024)


def _engines_for_a_cpu(rollout: dict[str, Any], family: str) -> list[str]:
    if (engine := rollout["engine"]) == "vllm" or (
        engine == "sglang" and not families()[family].sglang_on_cpu
    ):
        kept = (
            "prompts",
            "samples",
            "max_tokens",
            "temperature",
            "top_p",
            "top_k",
            "routing_replay",
            "ahead",
        )
        for key in rollout.keys() - {
            *kept,
            "fp8",
            "nodes",
            "bucket_mib",
            "max_turns",
            "max_turn_tokens",
            "stop",
        }:
            del rollout[key]
        return [f"{engine} cannot serve this model on a CPU, so the local engine stands in for it."]
    plain: dict[str, Any] = {
        "fp8": False,
        "attention_dp": 1,
        "ep": 1,
        "deepep": None,
        "graph_sizes": [],
        "options": {},
    }
    changed = {
        key: value for key, value in plain.items() if rollout["engine"] == "sglang" and rollout[key] != value
    }
    rollout |= changed
    return [f"SGLang cannot do rollout.{key} on a CPU, so it is off." for key in changed]


def _trainer_for_a_cpu(settings: dict[str, Any]) -> list[str]:
    replaced = []
    settings["cluster"]["device"] = "cpu"
    for section, key in (("train", "fp8"), ("megatron", "tp_comm_overlap")):
        if settings[section].get(key):
            settings[section][key] = False
            replaced.append(f"{section}.{key} needs Transformer Engine, so it is off.")
    if settings["profile"] and settings["profile"]["tool"] == "nsys":
        settings["profile"]["tool"] = "torch"
        replaced.append("nsys needs GPUs, so torch's profiler stands in for it.")
    if settings["megatron"]:
        replaced.append("The settings under megatron are checked, but those of GPU kernels have no effect.")
    return replaced
