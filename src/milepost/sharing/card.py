"""The model card of a run: its scores in the hub's metadata, and the same for people to read."""

import re
from collections.abc import Iterator
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from milepost.errors import UserError
from milepost.importing.words import KEYED_ADDRESS, SECRET
from milepost.recipe import AnyRecipe, Recipe, Sft
from milepost.recipe.dotted import dotted
from milepost.recipe.problems import GENERATED
from milepost.recipe.references import Reference, model_reference, references
from milepost.report import wording
from milepost.report.results import Result
from milepost.report.runs import RunResults
from milepost.report.stages import earlier_stages
from milepost.sharing.bundle import anonymous_recipe

BUNDLE_FILE = "bundle.zip"
_PROTOCOL = ("samples", "temperature", "top_p", "top_k", "max_tokens", "engine", "precision", "seed")


def model_card(
    run: RunResults, repo: str, *, adapter: bool, bundled: bool, license: str | None = None
) -> str:
    stages = _lineage(run)
    base = model_reference(stages[0].recipe)
    sources = [each for stage in stages for each in _training_sources(stage.recipe)]
    results = [entry for result in run.results.values() for entry in _eval_results(run, result)]
    metadata = ModelCardData(
        base_model=base.value if base.on_hub else None,
        base_model_relation=("adapter" if adapter else "finetune") if base.on_hub else None,
        datasets=list(dict.fromkeys(each.value for each in sources if _on_hub(each))) or None,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation",
        license=license,
        tags=["milepost", *dict.fromkeys(_method(stage.recipe).lower() for stage in stages)],
        model_name=repo.rpartition("/")[2] if results else None,
        eval_results=results or None,
    )
    parts = [f"---\n{metadata.to_yaml()}\n---", f"# {_text(repo.rpartition('/')[2])}"]
    parts += [_origin(stage, stage is run) for stage in stages]
    parts += ["## Use", _fenced("python", _usage(repo, adapter))]
    parts += ["## Scores", *_scores(run, adapter)] if run.results else []
    for stage in stages:
        parts += [f"## The recipe {_text(stage.name)}", _fenced("yaml", _recipe(stage))]
    if bundled:
        parts.append(
            f"[`{BUNDLE_FILE}`]({BUNDLE_FILE}) holds the whole recipe, the problems, the metrics and every response "
            f"that was scored. `milepost reproduce {BUNDLE_FILE} again` trains the run again and compares."
        )
    return "\n\n".join(parts) + "\n"


def _lineage(run: RunResults) -> list[RunResults]:
    """Return the runs whose weights this one's come from, and then itself."""
    earlier = [each for each in earlier_stages(run.recipe, run.folder) if each.setting == "model.source"]
    return [*(stage for each in earlier for stage in _lineage(RunResults.read(each.run.path))), run]


def _training_sources(recipe: AnyRecipe) -> list[Reference]:
    return [
        each for each in references(recipe) if each.kind in ("dataset", "corpus") and each.keys[0] != "eval"
    ]


def _on_hub(reference: Reference) -> bool:
    return reference.on_hub and reference.value not in GENERATED


def _name(reference: Reference) -> str:
    return reference.value if not reference.is_local else reference.value.rpartition("/")[2]


def _method(recipe: AnyRecipe) -> str:
    if isinstance(recipe, Recipe):
        return recipe.algorithm.name.upper() if recipe.learns_from_rewards else "distillation"
    return "SFT" if isinstance(recipe, Sft) else "pretraining"


def _origin(run: RunResults, is_last: bool) -> str:
    recipe, model = run.recipe, model_reference(run.recipe)
    start = f"the result of {model.result_of}" if model.result_of else _name(model)
    start += f" at revision {recipe.model.revision}" * model.on_hub
    data = ", ".join(map(_name, _training_sources(recipe))) or "generated data"
    details = [f"a LoRA adapter of rank {recipe.lora.rank}"] if recipe.lora else []
    details += [f"the teacher {_name(each)}" for each in references(recipe) if each.keys[0] == "teacher"]
    steps = run.step if is_last else recipe.train.last_step
    return _text(
        f"The recipe {run.name} trained {start} for {steps:,} steps of {_method(recipe)} on {data}, "
        f"with {' and '.join([*details, f'seed {recipe.seed}'])}."
    )


def _usage(repo: str, adapter: bool) -> str:
    library, loader = (
        ("peft", "AutoPeftModelForCausalLM") if adapter else ("transformers", "AutoModelForCausalLM")
    )
    return f'from {library} import {loader}\n\nmodel = {loader}.from_pretrained("{repo}")'


def _eval_results(run: RunResults, result: Result) -> Iterator[EvalResult]:
    source = next(
        (each for each in references(run.recipe) if each.keys == ("eval", result.name, "source")), None
    )
    settings = result.after.manifest.settings
    protocol: dict[str, Any] = {key: settings[key] for key in _PROTOCOL if settings.get(key) is not None}
    protocol |= {"problems": len(result.after.problems), "protocol": wording.protocol(result.after)}
    if result.selection:
        protocol |= {"selected_on": result.selection.set, "problems_selected_on": result.selected_with}
    protocol |= {"problems_trained_on": len(result.twins)} if result.twins else {}
    origin = settings if source and _on_hub(source) else {}
    for metric, score in result.after.scores.items():
        yield EvalResult(
            task_type="text-generation",
            dataset_type=origin.get("source") or result.name,
            dataset_name=result.name,
            dataset_config=origin.get("config"),
            dataset_split=origin.get("split"),
            dataset_revision=origin.get("revision"),
            metric_type=metric.replace(" ", "_"),
            metric_name=metric + " (the snapshot was chosen on these problems)" * bool(result.selected_with),
            metric_value=score.value,
            metric_args={"ci95_low": score.low, "ci95_high": score.high} | protocol,
        )


def _scores(run: RunResults, adapter: bool) -> Iterator[str]:
    rows = ["| Set | Before | After | Gain |", "|---|---|---|---|"]
    for result in run.results.values():
        share, gain = result.is_accuracy, result.gain
        scores = (result.before.score, result.after.score)
        cells = [f"{wording.percent(each.value, share)} ({wording.interval(each, share)})" for each in scores]
        cells.append(f"{wording.points(gain.value, share)} ({wording.signed_interval(gain, share)})")
        rows.append(f"| {_text(result.name)} | {' | '.join(cells)} |")
    yield "\n".join(rows)
    yield "Intervals are 95% and take the problem as the unit. They do not cover the luck of one training seed."
    if adapter and (precision := run.recipe.train.precision) != "fp32":
        yield (
            f"The scores are of the base with this adapter merged in and rounded to {precision}. That loses small "
            "changes, so the adapter on its own may score differently."
        )
    for result in run.results.values():
        notes = [f"{wording.protocol(result.after)}.", *wording.stage_lines(result), *wording.remarks(result)]
        yield f"### {_text(result.name)}"
        yield "\n".join(f"- {_text(note)}" for note in (*notes, *wording.cautions(result)))
    yield from [wording.DEPENDS_ON_TIMING] * run.depends_on_timing


def _recipe(run: RunResults) -> str:
    settings = anonymous_recipe(run, {}).model_dump(mode="json", exclude_defaults=True, exclude={"pins"})
    flat = dotted(settings).items()
    if keys := [key for key, value in flat if SECRET.search(key) or KEYED_ADDRESS.search(str(value))]:
        raise UserError(
            f"The recipe of {run.name} has {keys[0]}, which looks like a key and would be published."
        )
    return yaml.safe_dump(
        {key: value for key, value in settings.items() if value != {}}, sort_keys=False
    ).strip()


def _text(text: str) -> str:
    """Return text that Markdown reads as no link, tag, table or emphasis."""
    return re.sub(r"([\\`*_\[\]<>|&#$~!])", r"\\\1", " ".join(text.split()))


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
