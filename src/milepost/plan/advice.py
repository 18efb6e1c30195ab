"""Checks of the settings against each other and against the tokenizer."""

import inspect
from collections.abc import Iterator
from pathlib import Path

from milepost.errors import UserError
from milepost.recipe import AnyRecipe, Posttraining, Recipe, load_function, run_record
from milepost.recipe.algorithm import Algorithm
from milepost.recipe.functions import require_defined
from milepost.recipe.references import Reference, model_reference, references
from milepost.recipe.rewards import parts_of, uses
from milepost.store import MANIFEST, Manifest, RunFolder
from milepost.tools.schemas import load_tools

_LONG_RESPONSE = 1024


def setting_problems(recipe: AnyRecipe) -> Iterator[str]:
    train = recipe.train
    if train.offload_optimizer and train.precision != "bf16":
        yield "train.offload_optimizer needs train.precision: bf16; set that, or remove it."
    if train.min_lr > train.lr:
        yield f"train.min_lr={train.min_lr:g} is above train.lr={train.lr:g}; lower it (0 works)."
    if recipe.branch:
        yield from _branch_problems(recipe, Path(recipe.branch))
    if recipe.keep_optimizer and not _has_optimizer(model_reference(recipe)):
        yield "keep_optimizer needs a checkpoint; set model.source to RUN/checkpoints/stepN or to recipe:NAME."
    if train.fp8 and (train.precision == "fp32" or recipe.cluster.device in ("cpu", "npu")):
        yield "train.fp8 needs Transformer Engine on GPUs, and bf16 or fp16; set it to false."
    if profile := recipe.profile:
        ranks = recipe.cluster.nodes * recipe.cluster.devices
        if profile.first_step > train.steps and not train.epochs:
            yield f"profile.first_step={profile.first_step} is after the last step; lower it ({train.steps} works)."
        if max(profile.ranks or [0]) >= ranks:
            yield f"profile.ranks names a rank past the trainer's last, {ranks - 1}; remove it."
        if profile.tool == "nsys" and recipe.cluster.device in ("cpu", "npu"):
            yield "profile.tool is nsys, which needs GPUs; set it to torch."
    if isinstance(recipe, Recipe):
        yield from _rl_problems(recipe)


def _has_optimizer(source: Reference) -> bool:
    return bool(
        source.result_of
        or (source.is_checkpoint and Manifest.read(Path(source.value) / MANIFEST).details.get("updates"))
    )


def _rl_problems(recipe: Recipe) -> Iterator[str]:
    train = recipe.train
    if train.precision == "fp16":
        yield "train.precision: fp16 skips the updates that overflow, which RL cannot afford; set it to bf16."
    if train.offload and recipe.rollout.nodes:
        yield "train.offload makes room for engines on the trainer's devices, and they have their own; remove it."
    if train.epochs and recipe.algorithm.resample:
        yield "algorithm.resample draws further problems, so train.epochs cannot count the steps; set train.steps."
    if train.eval_every and not recipe.eval:
        yield "train.eval_every is set, and there is no evaluation set; add one under eval, or remove it."
    if recipe.rollout.routing_replay and recipe.megatron.get("moe_router_fusion"):
        yield "megatron.moe_router_fusion picks its own experts, whatever rollout.routing_replay holds; remove it."
    if recipe.model.fp8_source and not recipe.rollout.fp8:
        yield "model.fp8_source is set, and rollout.fp8 is off; turn that on, or remove model.fp8_source."
    yield from _loss_problems(recipe.algorithm)


def _loss_problems(algorithm: Algorithm) -> Iterator[str]:
    """Yield the settings that the chosen loss would ignore."""
    name, changed = algorithm.name, algorithm.model_dump(exclude_defaults=True)
    ignored = {
        "cispo": ("dual_clip", "sapo_positive", "sapo_negative"),
        "sapo": ("clip", "clip_high", "dual_clip"),
    }
    for key in ignored.get(name, ("sapo_positive", "sapo_negative")):
        if key in changed:
            yield f"algorithm.{key} has no part in the loss of {name}; remove it, or change algorithm.name."
    if algorithm.policy_loss and name in ("cispo", "sapo"):
        yield f"algorithm.policy_loss takes the place of {name}; remove it, or algorithm.name."
    if algorithm.tis and algorithm.mis:
        yield "algorithm.tis and algorithm.mis would each weigh by the same ratio; remove one of them."
    if algorithm.old_logprobs == "engine":
        for key in (key for key in ("tis", "mis") if key in changed):
            yield f"With algorithm.old_logprobs: engine, every weight of algorithm.{key} is 1; remove one of them."


def reward_problems(recipe: Posttraining) -> Iterator[str]:
    for reference in (each for each in references(recipe) if each.kind == "function"):
        try:
            require_defined(reference.value)
        except UserError as error:
            yield f"{reference.setting}: {error}"
    parts = [part for task in recipe.tasks for part in parts_of(recipe.reward_of(task)).values()]
    if judged := [part for part in parts if part.use == "judge"]:
        needed: dict[str, object] = {"url": recipe.judge.url, "model": recipe.judge.model}
        needed |= {"rubric": recipe.judge.rubric or all(part.rubric for part in judged)}
        yield from (
            f"The reward judge needs judge.{key}; set it." for key, value in needed.items() if not value
        )
    runs_code = "code" in (part.use for part in parts) or any(
        "python" in recipe.tools_of(t).values() for t in recipe.tasks
    )
    if runs_code and recipe.grading.sandbox:
        try:
            from milepost.grading import sandbox

            sandbox.require()
        except UserError as error:
            yield str(error)
    for name, source in recipe.sources.items():
        if source and (source.max_tokens or 0) > recipe.rollout.max_tokens:
            yield f"mix.{name}.max_tokens is above rollout.max_tokens, by which memory is planned; raise that."


def _branch_problems(recipe: AnyRecipe, checkpoint: Path) -> Iterator[str]:
    details, steps = Manifest.read(checkpoint / MANIFEST).details, recipe.train.steps
    if not (details.get("state") or details.get("updates")):
        yield f"branch: {checkpoint} has no optimiser. Name one in a run's checkpoints/, or use it as model.source."
    elif (step := details["step"]) >= steps:
        yield f"The run branches at step {step}, and train.steps counts from 0; raise it ({step + steps} works)."
    if (record := RunFolder(checkpoint.parents[1]).record).exists():
        theirs, ours = (
            (each.inputs.get("model.source"), each.settings.get("model", {}).get("source"))
            for each in (Manifest.read(record), run_record(recipe))
        )
        if theirs != ours:
            yield f"branch: {checkpoint} was trained from another model than model.source; name that one."


def function_problems(recipe: Posttraining) -> Iterator[str]:
    """Yield what is wrong with the user's functions. It imports them, so it waits until the model is here."""
    calls = {"advantage": "rewards", "policy_loss": "logprobs, old, advantage", "group_filter": "samples"}
    wanted = [
        (f"algorithm.{key}", getattr(recipe.algorithm, key), arguments)
        for key, arguments in calls.items()
        if isinstance(recipe, Recipe)
    ]
    protocols = recipe.tasks
    wanted += [
        ("environment", spec, "problem, chat")
        for spec in dict.fromkeys(map(recipe.environment_of, protocols))
    ]
    for key, spec, arguments in (each for each in wanted if each[1]):
        signature = inspect.signature(function := load_function(spec))
        try:
            signature.bind(*arguments.split())
        except TypeError:
            yield f"{key} must take {arguments}, and {spec} takes {signature}."
        if key == "environment" and not inspect.iscoroutinefunction(function):
            yield f"The environment {spec} must be an `async def`."
    for protocol in protocols:
        load_tools(recipe.tools_of(protocol))


def template_problems(recipe: Posttraining, folder: Path) -> Iterator[str]:
    own = recipe.prompt.template_file
    templates = (
        [Path(own)]
        if own
        else [
            *folder.glob("tokenizer_config.json"),
            *folder.rglob("*.jinja"),
            *folder.glob("chat_template.json"),
        ]
    )
    if any(map(recipe.tools_of, recipe.tasks)):
        written = b"".join(each.read_bytes() for each in templates)
        if b"tools" not in written:
            yield "The chat template would not show the tools to the model; set prompt.template_file (chatml works)."
        elif b"<|tool_call_argument_begin|>" in written:
            yield "Milepost cannot read Kimi-K2's tool calls; remove tools, or set prompt.template_file."
    rewards = (
        {"reward": recipe.reward} if any(task is None or not task.reward for task in recipe.tasks) else {}
    )
    rewards |= {
        f"{key}.{name}.reward": task.reward
        for key in ("mix", "eval")
        for name, task in getattr(recipe, key, {}).items()
    }
    for key in (key for key, reward in rewards.items() if reward and "deepscaler" in uses(reward)):
        files = [file for pattern in ("tokenizer*.json", "chat_template*") for file in folder.glob(pattern)]
        files += [Path(recipe.prompt.template_file)] if recipe.prompt.template_file else []
        reason = None
        if not any(mark in file.read_bytes() for file in files for mark in (b"</think>", b"<|channel|>")):
            reason = "neither the model's vocabulary nor its chat template has </think>"
        elif recipe.prompt.template.get("enable_thinking") is False:
            reason = "prompt.template.enable_thinking is off"
        if reason:
            yield f"deepscaler reads only what follows </think>, and {reason}; set {key} (math works)."


def suggestions(recipe: AnyRecipe) -> Iterator[str]:
    train = recipe.train
    if isinstance(recipe, Recipe):
        yield from _rl_suggestions(recipe)
    if recipe.megatron.get("attention_backend") == "flash" and recipe.parallel.cp > 1:
        yield "Under CP, megatron.attention_backend: flash needs flash-attn 2 or 3, and envs/gpu.lock has only 4."
    if isinstance(recipe, Posttraining) and recipe.select_on and not train.snapshot_every:
        yield "select_on chooses among snapshots, and none will be made. Set train.snapshot_every."
    if train.warmup >= train.steps and not train.epochs:
        yield f"train.warmup={train.warmup} is not below train.steps={train.steps}, so the rate never reaches train.lr."


def _rl_suggestions(recipe: Recipe) -> Iterator[str]:
    rollout, algorithm, train = recipe.rollout, recipe.algorithm, recipe.train
    from_engine = algorithm.old_logprobs == "engine"
    if rollout.streams:
        tis = (
            ""
            if algorithm.corrects_for_engine
            else " The loss corrects for older weights as with algorithm.tis."
        )
        yield f"With rollout.ahead={rollout.ahead} the run depends on timing, and cannot be repeated exactly.{tis}"
    elif (rollout.fp8 or rollout.ahead) and not algorithm.corrects_for_engine:
        weights = "FP8 weights" if rollout.fp8 else "weights that are one step old"
        yield f"The engines sample with {weights}, and nothing corrects for that. Consider algorithm.tis: true."
    if train.updates == 1 and not from_engine and (algorithm.name != "grpo" or algorithm.dual_clip):
        name = algorithm.name.upper().replace("GRPO", "GSPO")
        yield f"With one update a rollout the ratio is 1: no clip acts, and {name}'s gradient is GRPO's."
    if algorithm.average == "constant" and algorithm.divide_by_std and not algorithm.advantage:
        yield "algorithm.average: constant is half of Dr. GRPO. The other half is algorithm.divide_by_std: false."
    if algorithm.mis and algorithm.mis.level == "response" and rollout.max_tokens > _LONG_RESPONSE:
        yield (
            "The product of a long response's ratios often leaves the band of algorithm.mis, which favours short "
            "responses. Watch masked_share, or set algorithm.mis.level to geometric."
        )
    if rollout.deepep and train.precision != "bf16":
        yield "DeepEP and its kernels take only bf16. Set train.precision to that, or remove rollout.deepep."
    if recipe.tools and rollout.max_turns == 1:
        yield "With rollout.max_turns at 1 the model never sees what a tool returns."
    if rollout.top_p < 1 or rollout.top_k:
        yield "Sampling is truncated by top_p or top_k, and the gradient is that of the whole distribution."
