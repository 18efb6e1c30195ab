"""The commands prepare, grade, evaluate, regrade, report and bundle."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.options import Overrides, Results, RunArgument
from milepost.console import say
from milepost.errors import UserError

if TYPE_CHECKING:
    from milepost.evaluation.results import Evaluation

commands = typer.Typer()

_SOURCES = "A file, a folder, a hub data set, or a short name such as aime-2024."
_REWARDS = "math, deepscaler, gsm8k, last_number, choice, code, or file.py:function."

RecipeOption = Annotated[
    str | None, typer.Option("--recipe", metavar="RECIPE", help="Take the settings from this recipe.")
]
EvalName = Annotated[
    str | None, typer.Option("--eval", metavar="NAME", help="One of the recipe's evaluation sets.")
]
Reward = Annotated[str | None, typer.Option(metavar="NAME", help=_REWARDS)]
Config = Annotated[str | None, typer.Option(help="The configuration of a data set that has several.")]
Split = Annotated[str | None, typer.Option(help="The data set's split.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a hub data set.")]
PromptColumn = Annotated[str | None, typer.Option(help="The problem's column, if it has no usual name.")]
LabelColumn = Annotated[str | None, typer.Option(help="The answer's column, if it has no usual name.")]
Instruction = Annotated[str | None, typer.Option(help="The sentence that ends every problem.")]
System = Annotated[str | None, typer.Option(help="The system message, for problems that bring none.")]
Folder = Annotated[Path, typer.Argument(metavar="OUT_DIR", help="The folder of the responses and scores.")]


@commands.command()
def prepare(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCES)],
    file: Annotated[Path, typer.Argument(metavar="FILE.jsonl", help="The file to write.")],
    recipe: RecipeOption = None,
    name: EvalName = None,
    model: Annotated[
        Path | None, typer.Option(metavar="HF_DIR", help="The tokenizer by which lengths are measured.")
    ] = None,
    config: Config = None,
    split: Split = None,
    revision: Revision = None,
    prompt_column: PromptColumn = None,
    label_column: LabelColumn = None,
    max_prompt_tokens: Annotated[int | None, typer.Option(min=1, help="The longest prompt.")] = None,
    instruction: Instruction = None,
    system: System = None,
    reward: Reward = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="TRAIN.jsonl", help="Prepared training problems, to find overlap with."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write problems or an SFT recipe's chats, one a line, and say what was wrong with the source."""
    from milepost.data import prepare as step
    from milepost.evaluation.options import apply_options
    from milepost.recipe import Sft, eval_key
    from milepost.store import Manifest, RunFolder, manifest_path
    from milepost.weights.provenance import require_as_made

    if against:
        Manifest.read(manifest_path(against))
    loaded, data = apply_options(context.params, source, evaluation=name is not None)
    split = "test" if name or against else "train"
    run = RunFolder(Path(recipe or "").parent)
    if model and recipe and run.record.exists() and file.resolve().is_relative_to(run.path.resolve()):
        require_as_made(model, own_template=bool(loaded.prompt.template_file))
    is_new = step.prepare_for(
        loaded, None if isinstance(loaded, Sft) and not name else data, data, file, model, split
    )
    if against:
        step.warn_of_overlap(str(file), against, file)
    elif is_new and name:
        step.warn_of_overlap(name, run.problems, file)
    elif is_new and recipe:
        for other in loaded.eval:
            step.warn_of_overlap(other, file, run.eval_problems(eval_key(loaded, other)))
    if not is_new:
        say(f"{file} is up to date.")


@commands.command()
def grade(
    file: Annotated[Path, typer.Argument(metavar="FILE.jsonl", help="Rows with a response and an answer.")],
    reward: Annotated[str, typer.Option(metavar="NAME", help=_REWARDS)] = "math",
) -> None:
    """Print one JSON line a response, saying whether it is correct."""
    from milepost.evaluation.files import grade_file
    from milepost.grading.grader import resolve_reward

    counts: Counter[str] = Counter()
    for row, result in grade_file(file, resolve_reward(reward)):
        counts[result.verdict] += 1
        identity = {"id": row.cells["id"]} if "id" in row.cells else {}
        verdict = {"correct": result.verdict == "correct", "verdict": result.verdict, "reward": result.reward}
        print(
            json.dumps(
                identity
                | verdict
                | {"final_answer": result.answer}
                | ({"parts": result.parts} if result.parts else {}),
                default=str,
            )
        )
    if not counts:
        raise UserError(f"{file} has no responses.")
    say(", ".join(f"{count:,} {verdict}" for verdict, count in counts.most_common()))


@commands.command()
def evaluate(
    context: typer.Context,
    model: Annotated[
        Path, typer.Argument(metavar="MODEL_DIR", help="A Hugging Face folder or a checkpoint.")
    ],
    folder: Folder,
    problems: Annotated[str | None, typer.Option(metavar="SOURCE", help=_SOURCES)] = None,
    recipe: RecipeOption = None,
    name: EvalName = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Responses a problem. By default 1.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest response. By default 1024.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="By default 1.")] = None,
    top_p: Annotated[float | None, typer.Option(help="By default 1.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="By default all tokens.")] = None,
    reward: Reward = None,
    engine: Annotated[str | None, typer.Option(help="local, sglang or vllm.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default 0.")] = None,
    instruction: Instruction = None,
    system: System = None,
    config: Config = None,
    split: Split = None,
    revision: Revision = None,
    prompt_column: PromptColumn = None,
    label_column: LabelColumn = None,
    overrides: Overrides = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(metavar="HF_DIR", help="Take the tokenizer and chat template of this model."),
    ] = None,
) -> None:
    """Score a model, keeping every response. Run again, it samples only what is missing."""
    from milepost.chain.freeze import check_unchanged
    from milepost.evaluation.models import evaluate_model, is_prepared
    from milepost.evaluation.options import apply_options
    from milepost.recipe import load_recipe
    from milepost.store import RunFolder
    from milepost.weights.output import JOURNAL
    from milepost.weights.provenance import require_as_made

    if not problems and not name:
        raise UserError("Say what to evaluate on: --problems SOURCE, or --recipe RECIPE --eval NAME.")
    prepared = Path(problems) if problems and is_prepared(Path(problems)) else None
    for option in ("instruction", "system", "config", "split", "revision", "prompt_column", "label_column"):
        if prepared and context.params[option]:
            raise UserError(f"{prepared} is prepared already. Give --{option.replace('_', '-')} to prepare.")
    loaded, protocol = apply_options(context.params, None if prepared and name else problems, evaluation=True)
    others: list[Path] = []
    if recipe and (run := RunFolder(Path(recipe).parent)).record.exists() and folder.is_relative_to(run.path):
        if (runs := run.path.parent.parent).name == "runs":
            others = sorted(runs.glob(f"*/*/eval/{folder.parent.name}/*/"))
        check_unchanged(load_recipe(recipe), run)
        if (model / "config.json").exists() and (model / JOURNAL).exists():
            require_as_made(model, own_template=bool(loaded.prompt.template_file))
    _print_evaluation(evaluate_model(model, folder, loaded, protocol, prepared, tokenizer, others), folder)


@commands.command()
def regrade(folder: Folder, reward: Reward = None) -> None:
    """Grade an evaluation's responses again. It needs no model."""
    from milepost.evaluation.sampling import regrade
    from milepost.grading.grader import resolve_reward

    _print_evaluation(regrade(folder, reward and resolve_reward(reward)), folder)


@commands.command()
def report(
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="A run's folder, or a recipe's or a sweep's name. Several are compared. ARM=RUN names an arm.",
        ),
    ],
    baseline: Annotated[
        str | None, typer.Option(metavar="ARM", help="An arm, or one of its runs. By default the first.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Where a comparison goes. By default the working folder or, for a name, the results.",
        ),
    ] = None,
    results: Results = Path("results"),
) -> None:
    """Write a run's scores.json and report.html, or compare several runs."""
    from milepost.report.names import find_runs

    found = find_runs(runs[0], results) if len(runs) == 1 and not baseline and not out else []
    if len(found) == 1:
        from milepost.report.scores import write_report

        lines = write_report(found[0])
    else:
        from milepost.report.arms import gather
        from milepost.report.comparison import compare_arms
        from milepost.report.tables import write_comparison

        arms, left_out = gather(runs, results)
        is_name = len(runs) == 1 and not ({"/", "="} & set(runs[0]) or Path(runs[0]).exists())
        out = out or (results / "comparisons" / runs[0] if is_name else Path())
        lines = write_comparison(compare_arms(arms, baseline), out, arms, left_out)
    print("\n".join(lines))


@commands.command()
def bundle(
    run_dir: RunArgument,
    archive: Annotated[Path, typer.Argument(metavar="FILE.zip", help="The archive to write.")],
) -> None:
    """Pack a run's recipe, code, pins and responses, from which `report` makes every table again."""
    from milepost.sharing.bundle import write_bundle

    write_bundle(run_dir, archive)
    say(f"Wrote {archive}. Unpack it anywhere, then run: milepost report {archive.stem}")


def _print_evaluation(evaluation: "Evaluation", folder: Path) -> None:
    from milepost.report.wording import describe_evaluation

    print("\n".join([*describe_evaluation(evaluation), f"Responses and scores: {folder}"]))
