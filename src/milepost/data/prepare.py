"""The step that turns a source into a prepared file, and says what it found."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.console import say, warn
from milepost.data.chat import Chat, hash_tokenizer
from milepost.data.chats import prepare_chats
from milepost.data.cleaning import clean
from milepost.data.findings import Findings, describe
from milepost.data.overlap import find_overlap
from milepost.data.problems import Problem, ProblemFile, dump_problems, is_finished, read_problems
from milepost.data.sources import open_source, read_source
from milepost.data.template import Template
from milepost.errors import UserError
from milepost.grading import sandbox
from milepost.recipe import Data, Posttraining, Prompt, Recipe, Sft, eval_key
from milepost.recipe.problems import MIX, REWARDS, Task
from milepost.recipe.references import training_data
from milepost.recipe.rewards import Grading, Rewards, task_of
from milepost.store import Manifest, RunFolder, hash_file, hash_json, manifest_path, write_atomically
from milepost.tools.schemas import schemas_of


def prepare_training(recipe: Posttraining, run: RunFolder, model_dir: Path) -> None:
    if prepare_for(recipe, None, training_data(recipe), run.problems, model_dir, "train"):
        for name in recipe.eval:
            warn_of_overlap(name, run.problems, run.eval_problems(eval_key(recipe, name)))


def prepare_evaluation(recipe: Posttraining, name: str, run: RunFolder, model_dir: Path) -> None:
    protocol, path = recipe.eval[name], run.eval_problems(eval_key(recipe, name))
    if prepare_for(recipe, protocol, protocol, path, model_dir, "test"):
        warn_of_overlap(name, run.problems, path)


def prepare_for(
    recipe: Posttraining,
    protocol: Task | None,
    data: Data,
    path: Path,
    model_dir: Path | None,
    usual_split: str,
) -> bool:
    """Prepare problems for a recipe's training or, with `protocol`, for one source or evaluation set."""
    if isinstance(recipe, Sft) and protocol is None:
        return prepare_chats(recipe, path, model_dir, pinned_source(recipe, data))
    if data.source == MIX:
        return _prepare_mix(recipe, path, model_dir)
    tools, longest = (
        recipe.tools_of(protocol),
        (protocol and protocol.max_tokens) or recipe.rollout.max_tokens,
    )
    if "python" in tools.values() and recipe.grading.sandbox:
        sandbox.require()
    return prepare(
        data, path, recipe.prompt_of(protocol), recipe.reward_of(protocol), model_dir, usual_split,
        pinned_source(recipe, data), longest, tools, bool(recipe.environment_of(protocol)), recipe.grading,
    )  # fmt: skip


def _prepare_mix(recipe: Posttraining, path: Path, model_dir: Path | None) -> bool:
    """Prepare each source beside `path`, and join them there."""
    if not (isinstance(recipe, Recipe) and recipe.mix):
        raise UserError(f"There is no file {MIX}. To prepare a recipe's mix, give it with --recipe.")
    files = {name: path.with_name(f"{path.stem}.{name}.jsonl") for name in sorted(recipe.mix)}
    for name, file in files.items():
        prepare_for(recipe, recipe.mix[name], recipe.mix[name], file, model_dir, "train")
    made = {name: Manifest.read(manifest_path(file)) for name, file in files.items()}
    inputs = {f"mix.{name}.source": each.inputs["source"] for name, each in made.items()}
    inputs |= {file.name: made[name].outputs[file.name] for name, file in files.items()}
    manifest = Manifest(step="prepare", settings={"source": ", ".join(files)}, inputs=inputs)
    if is_finished(path, manifest):
        return False
    problems = [
        replace(problem, source=name) for name, file in files.items() for problem in read_problems(file)
    ]
    findings: dict[str, dict[str, Any]] = {}
    for kind, found in (item for each in made.values() for item in each.details["findings"].items()):
        findings[kind] = (
            {key: findings[kind][key] + found[key] for key in found} if kind in findings else found
        )
    _write(path, manifest, problems, findings)
    return True


def _write(
    path: Path, manifest: Manifest, problems: list[Problem], findings: dict[str, dict[str, Any]]
) -> None:
    manifest_path(path).unlink(missing_ok=True)
    write_atomically(path, dump_problems(problems))
    manifest.outputs = {path.name: hash_file(path)}
    manifest.details = {"problems": len(problems), "findings": findings}
    manifest.write(manifest_path(path))


def pinned_source(recipe: Posttraining, data: Data) -> str | None:
    """Return the hash that a frozen recipe has for this source."""
    return next((pin.sha256 for pin in recipe.pins.values() if pin.path == data.source), None)


def prepare(
    data: Data,
    path: Path,
    prompt: Prompt,
    reward: Rewards,
    model_dir: Path | None,
    usual_split: str = "train",
    expect: str | None = None,
    max_tokens: int = 0,
    tools: Mapping[str, str] | None = None,
    playing: bool = False,
    grading: Grading | None = None,
) -> bool:
    """Write the problems of `data` to `path`. False if they were there already, from the same inputs.

    `expect` is the hash that a local source must have, and `max_tokens` the longest response. `tools` count in a
    prompt's length, and `playing` says that there is an environment.
    """
    if data.max_prompt_tokens and not model_dir:
        raise UserError("A limit in tokens needs a tokenizer. Give the model's folder with --model.")
    data, contents, reading = open_source(data, path, expect)
    schemas = schemas_of(tools) if tools and model_dir else []
    manifest = Manifest(
        step="prepare",
        settings=data.model_dump(include=set(Data.model_fields))
        | prompt.as_settings()
        | {"usual_split": usual_split, "reward": task_of(reward) if task_of(reward) in REWARDS else None}
        | ({"tools": hash_json(schemas)} if schemas else {})
        | ({"environment": True} if playing else {}),
        inputs={"source": contents} | ({"tokenizer": hash_tokenizer(model_dir)} if model_dir else {}),
    )
    if is_finished(path, manifest):
        return False
    chat, findings = Chat(model_dir, prompt) if model_dir else None, Findings()
    if chat and schemas:
        Template(chat := chat.with_tools(schemas)).check()
    problems = clean(
        read_source(data, usual_split), data, prompt, reward, chat, findings, max_tokens, playing, grading
    )
    reading.check()
    if not problems:
        raise UserError(" ".join([f"{data.source} has no usable problem.", *describe(findings.kinds)]))
    if not (tools or playing) and any(map(_expects_tools, problems)):
        warn(
            f"{data.source} has verl's settings for tools, and the recipe has none. Name them under `tools`."
        )
    _write(path, manifest, problems, findings.kinds)
    say(f"Prepared {len(problems):,} problems from {data.source} in {path}.")
    for sentence in describe(findings.kinds):
        warn(sentence)
    if findings.kinds:
        say(f"The rows are listed in {manifest_path(path)}.")
    return True


def warn_of_overlap(name: str, training: Path, evaluation: Path) -> None:
    """Warn of problems in both files. Call this after preparing either, so that the last sees both."""
    if manifest_path(training).exists() and manifest_path(evaluation).exists():
        problems = read_problems(evaluation)
        if twins := find_overlap(ProblemFile(training), problems):
            warn(
                f"{len(twins):,} of the {len(problems):,} problems of {name} are also in the training data. "
                "They are kept, and the report lists them."
            )


def _expects_tools(problem: Problem) -> bool:
    extra = problem.row.get("extra_info")
    return isinstance(extra, dict) and bool(extra.get("need_tools_kwargs") or extra.get("tools_kwargs"))
