"""The checks and sizes of a teacher."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from milepost.errors import UserError
from milepost.launch.site import Site
from milepost.models import Architecture
from milepost.models.positions import usable_context
from milepost.plan import grids
from milepost.plan.fit import ACCURACY, device_size
from milepost.plan.memory import GB, PROCESS_BYTES, Footprint, Parts, parks, resident, stages, total
from milepost.plan.sizes import find_architecture, find_config, key_problems
from milepost.plan.vocabulary import read_vocabulary, vocabulary_problem
from milepost.recipe import Recipe
from milepost.recipe.references import Reference
from milepost.recipe.rollout import Rollout

_SETTING = re.compile(r"\b(?:model(?=\.(?:sizes|source))|(?=parallel[.:]))")


@dataclass(frozen=True)
class TeacherModel:
    """What is known of the teacher so far."""

    folder: Path | None = None
    config: dict[str, Any] | None = None
    model: Architecture | None = None

    @classmethod
    def find(cls, recipe: Recipe, folder: Path | None) -> Self:
        settings = recipe.teacher_settings()
        if folder is None and Path(source := settings.model.source).is_absolute():
            folder = Reference(("teacher", "source"), "model", source).description
        unserved = recipe.model_copy(update={"model": settings.model, "rollout": Rollout()})
        try:
            config = find_config(settings, folder)
            return cls(folder, config, find_architecture(unserved, config))
        except UserError as error:
            raise UserError(_reworded(recipe, str(error))) from None


def model_problems(recipe: Recipe, teacher: TeacherModel) -> Iterator[str]:
    if teacher.config is None:
        return
    yield from (_reworded(recipe, text) for text in key_problems(recipe.teacher_settings(), teacher.config))
    if (context := usable_context(teacher.config)) and recipe.rollout.max_tokens >= context:
        yield (
            f"rollout.max_tokens={recipe.rollout.max_tokens:,} leaves no room for a prompt in the teacher's context "
            f"of {context:,}; lower it ({context - min(2048, context // 2):,} works)."
        )


def compare_vocabularies(student: Path | None, teacher: Path | None) -> tuple[list[str], list[str]]:
    """Return the problem, if they differ, and the reason, if they cannot be compared yet."""
    ours, theirs = (folder and read_vocabulary(folder) for folder in (student, teacher))
    if ours and theirs:
        return list(filter(None, [vocabulary_problem(ours, theirs)])), []
    why = "Only training can read these tokenizers" if student and teacher else "A tokenizer is not here yet"
    return [], [f"{why}: whether the teacher has the student's vocabulary."]


def layout_problems(recipe: Recipe, model: Architecture | None) -> Iterator[str]:
    settings = recipe.teacher_settings()
    found = [*grids.grid_problems(settings), *(grids.model_problems(settings, model) if model else ())]
    return (_reworded(recipe, text) for text in found)


def setting_problems(recipe: Recipe) -> Iterator[str]:
    """Yield the settings that need rewards which the recipe does not have."""
    algorithm, rewarded = recipe.algorithm, len(recipe.unrewarded) < len(recipe.sources)
    for key in () if rewarded else ("advantage", "retire_after"):
        if getattr(algorithm, key):
            yield f"algorithm.{key} reads rewards, and reward is null; remove it, or name a reward."
    if algorithm.resample and not (algorithm.group_filter or (rewarded and recipe.rollout.samples > 1)):
        why = "a group has one sample" if rewarded else "reward is null"
        yield f"algorithm.resample looks for groups whose rewards differ, and {why}; remove it, or set group_filter."
    if algorithm.overlong and recipe.rollout.samples == 1 and not algorithm.advantage:
        yield "algorithm.overlong acts by comparing a prompt's responses; remove it, or raise rollout.samples."


def suggestions(recipe: Recipe, student: dict[str, Any] | None, teacher: TeacherModel) -> Iterator[str]:
    if len(recipe.unrewarded) < len(recipe.sources) and not recipe.learns_from_rewards:
        yield "With one sample a prompt the reward is only logged, and the teacher alone trains."
    ours, theirs = (config and usable_context(config) for config in (student, teacher.config))
    prompts = [(task or recipe.data).max_prompt_tokens for task in recipe.sources.values()]
    if ours and theirs and theirs < min(ours, max(n or ours for n in prompts) + recipe.rollout.max_tokens):
        yield (
            f"The teacher's context of {theirs:,} is shorter than the student's, and a longer episode stops the run. "
            "Keep max_prompt_tokens plus rollout.max_tokens within it."
        )


def device_bytes(recipe: Recipe, model: Architecture, need: Footprint) -> Parts:
    """Return what the teacher's fullest device holds while it scores, with what the trainer leaves there."""
    settings, width = recipe.teacher_settings(), _width(recipe)
    p, train, found = settings.parallel, settings.train, []
    tokens = max(train.tokens_per_device, recipe.rollout.max_tokens // p.cp)
    for index, stage in enumerate(stages(settings, model)):
        parts = {"weights": (stage.dense + stage.expert) * width}
        # Nothing is kept for a backward pass, so one layer's values exist at a time.
        parts["activations"] = tokens * max(map(model.activations, range(model.layers))) * width // p.tp
        if index == p.pp - 1:
            parts["logits"] = (8 + width) * min(tokens, train.logprob_chunk) * (model.vocab // p.tp)
        found.append(parts)
    beside = {} if _own_nodes(recipe) or parks(recipe) else {"trainer": resident(need.trainer)}
    return max(found, key=total) | beside


def with_teacher(recipe: Recipe, model: Architecture, need: Footprint) -> Footprint:
    """Add the teacher's files to the disk and, if it waits there, its weights to the trainer's hosts."""
    copies = 2 if recipe.model.load == "torch_dist" else 1
    need = replace(need, disk=need.disk | {"teacher": copies * 2 * model.parameters})
    if _own_nodes(recipe):
        return need
    weights = max(stage.dense + stage.expert for stage in stages(recipe.teacher_settings(), model))
    rank = weights * _width(recipe) + PROCESS_BYTES * (recipe.cluster.device != "cpu")
    return replace(need, host=need.host | {"teacher": rank * recipe.cluster.devices})


def fit(recipe: Recipe, parts: Parts, site: Site) -> tuple[list[str], list[str]]:
    """Return what cannot fit, and what may not. An estimate stops a run only as the trainer's does."""
    size, have = recipe.cluster.memory_gb, device_size(recipe, site)
    exact, peak = total(parts, ("weights", "trainer")) / GB, total(parts) / GB
    beside = " with the trainer's state" * ("trainer" in parts)
    remedy = "split it further with teacher.parallel.tp, pp or ep, or raise teacher.nodes"
    if exact > size or (site.gpu_memory_gb and peak > size * (1 + ACCURACY)):
        return [f"The teacher needs about {peak:.0f} GB a device{beside}, and {have}; {remedy}."], []
    risk = f"The teacher may need {peak:.1f} GB{beside}, and {have}. If it fails, {remedy}."
    return [], [risk] if peak > size else []


def _own_nodes(recipe: Recipe) -> bool:
    return bool(recipe.teacher and recipe.teacher.nodes)


def _width(recipe: Recipe) -> int:
    return 4 if recipe.train.precision == "fp32" else 2


def _reworded(recipe: Recipe, text: str) -> str:
    """Name the teacher's keys in a message that was written of the trainer's."""
    text = _SETTING.sub(lambda found: "teacher" if found[0] else "teacher.", text)
    return "For the teacher: " + (
        text.replace("cluster.nodes", "teacher.nodes") if _own_nodes(recipe) else text
    )
