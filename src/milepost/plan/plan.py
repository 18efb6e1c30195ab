"""The plan of one recipe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from milepost.cluster.placement import Placement, count_nodes
from milepost.errors import UserError
from milepost.launch.site import Site
from milepost.models import Architecture
from milepost.models.config import tokenizer_problems
from milepost.models.keys import unknown_keys
from milepost.plan import advice, engines, fit, grids, hardware, lora, pretraining, sft
from milepost.plan import teacher as teaching
from milepost.plan.layouts import Sweep, as_flags, as_overrides, find_layout
from milepost.plan.memory import GB as GB
from milepost.plan.memory import Footprint, Parts, footprint, total
from milepost.plan.sizes import find_architecture, find_config, key_problems, misspelt_sizes
from milepost.plan.teacher import TeacherModel
from milepost.recipe import AnyRecipe, Posttraining, Pretraining, Recipe, Sft
from milepost.recipe.references import model_reference, with_settings

MAX_DEVICES = 1 << 17
_NEED_SIZES = "layers a stage, heads, experts, FP8 blocks, context length and memory"


@dataclass
class Plan:
    recipe: AnyRecipe
    model: Architecture | None
    footprint: Footprint | None = None
    problems: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    remedy: str | None = None
    """Overrides with which the recipe has no problem at the site."""
    teacher: Architecture | None = None
    teacher_bytes: Parts = field(default_factory=dict)
    """On the fullest of the teacher's devices."""

    @property
    def placement(self) -> Placement:
        return Placement.of_training(self.recipe)

    def require(self, spell: Callable[[str], str] = as_flags, cell: str | None = None) -> None:
        """Raise the problems. `spell` writes the remedy as the user must type it, and `cell` is a sweep's."""
        if not self.problems:
            return
        lines = self.problems + ([f"At this site it works with {spell(self.remedy)}"] if self.remedy else [])
        if len(lines) == 1 and not cell:
            raise UserError(lines[0])
        count = f"{len(self.problems)} problems" if len(self.problems) > 1 else "a problem"
        raise UserError("\n- ".join([f"{cell or 'The recipe'} has {count}:", *lines]))


def make_plan(
    recipe: AnyRecipe,
    folder: Path | None = None,
    site: Site | None = None,
    sweep: Sweep | None = None,
    teacher: Path | None = None,
) -> Plan:
    """Check and size a recipe for the cluster `site`. `folder` and `teacher` are the downloaded models."""
    cluster = recipe.cluster
    if (devices := count_nodes(recipe) * cluster.devices) > MAX_DEVICES:
        raise UserError(f"The recipe asks for {devices:,} devices, and the limit is {MAX_DEVICES:,}.")
    if folder is None and Path(recipe.model.source).is_absolute():
        folder = model_reference(recipe).description
    config = find_config(recipe, folder)
    model = find_architecture(recipe, config)
    taught = (
        TeacherModel.find(recipe, teacher)
        if isinstance(recipe, Recipe) and recipe.teacher
        else TeacherModel()
    )
    plan = (
        _sized(recipe, model, taught.model, Site())
        if site is None or cluster.device == "cpu"
        else _at(site, recipe, model, taught.model, sweep or Sweep())
    )
    plan.suggestions = [
        *advice.suggestions(recipe),
        *lora.suggestions(recipe),
        *misspelt_sizes(recipe, model),
        *plan.suggestions,
    ]
    if model is None:
        plan.skipped.append(f"The model is not here yet: {_NEED_SIZES}.")
    if isinstance(recipe, Recipe) and recipe.teacher:
        _check_teacher(plan, recipe, folder, config, taught)
    if config and (faults := list(key_problems(recipe, config))):
        plan.problems += faults
        return plan
    if config and folder and (unknown := unknown_keys(config)):
        plan.suggestions.append(
            f"config.json has {', '.join(unknown):.200}, which neither Milepost nor transformers reads for this family."
        )
    if not isinstance(recipe, Posttraining):
        return plan
    plan.problems += (faults := list(advice.reward_problems(recipe)))
    plan.problems += engines.config_problems(recipe, config) if config and recipe.tasks else ()
    if folder and any(folder.glob("tokenizer*")):
        plan.problems += [*tokenizer_problems(folder), *advice.template_problems(recipe, folder)]
    else:
        plan.skipped.append("The tokenizer is not here yet: whether the reward and the chat template agree.")
    plan.problems += advice.function_problems(recipe) if folder and not faults else ()
    return plan


def _check_teacher(
    plan: Plan, recipe: Recipe, folder: Path | None, config: dict[str, Any] | None, teacher: TeacherModel
) -> None:
    """Add the checks of a teacher that do not depend on the layout."""
    different, skipped = teaching.compare_vocabularies(folder, teacher.folder)
    plan.problems += [
        *different,
        *teaching.model_problems(recipe, teacher),
        *teaching.setting_problems(recipe),
    ]
    plan.suggestions += teaching.suggestions(recipe, config, teacher)
    plan.skipped += skipped
    if teacher.model is None:
        plan.skipped.append("The teacher is not here yet: its layout and memory.")


def _at(
    site: Site, recipe: AnyRecipe, model: Architecture | None, teacher: Architecture | None, sweep: Sweep
) -> Plan:
    """Plan for a site. What does not work there comes with settings that do."""
    if site.gpu_memory_gb:
        recipe = with_settings(recipe, {("cluster", "memory_gb"): site.gpu_memory_gb})

    def works(changed: AnyRecipe) -> bool:
        tried = _sized(changed, model, teacher, site)
        risky = tried.footprint and any(fit.risks(changed, tried.footprint, site))
        crowded = total(tried.teacher_bytes) > changed.cluster.memory_gb * GB
        return not (tried.problems or risky or crowded)

    plan = _sized(recipe, model, teacher, site)
    needed = {key: value for _, way in hardware.obstacles(recipe, site) for key, value in way.items()}
    stated = site.gpu_memory_gb or site.host_memory_gb
    if plan.problems and (needed or (stated and plan.footprint)):
        if found := find_layout(recipe, model, needed, works, sweep):
            plan.remedy = as_overrides(found)
        else:
            plan.problems[-1] += " No layout near this one works at the site."
    if site.gpu_type and hardware.capability(site.gpu_type) is None:
        plan.skipped.append(
            f"The gpu_type {site.gpu_type} is not one that Milepost knows: bf16, FP8 and DeepEP."
        )
    return plan


def _sized(recipe: AnyRecipe, model: Architecture | None, teacher: Architecture | None, site: Site) -> Plan:
    """Run the checks that depend on the layout."""
    plan = Plan(recipe, model, teacher=teacher)
    layout = list(grids.grid_problems(recipe))
    if isinstance(recipe, Posttraining) and recipe.tasks:
        layout += engines.rollout_problems(recipe)
        layout += engines.serving_problems(recipe, model) if model else ()
    if isinstance(recipe, Sft):
        layout += sft.problems(recipe, model)
        plan.suggestions += sft.suggestions(recipe)
    if isinstance(recipe, Pretraining):
        layout += pretraining.problems(recipe, model, divides=not layout)
        plan.suggestions += pretraining.suggestions(recipe, model)
    layout += grids.model_problems(recipe, model) if model else ()
    if isinstance(recipe, Recipe) and recipe.teacher:
        layout += teaching.layout_problems(recipe, teacher)
    plan.problems += [*layout, *advice.setting_problems(recipe)]
    plan.problems += (problem for problem, _ in hardware.obstacles(recipe, site))
    if model is None or layout:
        return plan
    plan.footprint = need = footprint(recipe, model)
    if isinstance(recipe, Recipe) and teacher:
        plan.footprint = need = teaching.with_teacher(recipe, teacher, need)
        plan.teacher_bytes = teaching.device_bytes(recipe, teacher, need)
        if recipe.cluster.device != "cpu":
            problems, risks = teaching.fit(recipe, plan.teacher_bytes, site)
            plan.problems += problems
            plan.suggestions += risks
    if recipe.cluster.device != "cpu":
        plan.problems += fit.problems(recipe, model, need, site)
        plan.suggestions += fit.risks(recipe, need, site)
        plan.suggestions += fit.waste(recipe, model, need) if isinstance(recipe, Recipe) else ()
    return plan
