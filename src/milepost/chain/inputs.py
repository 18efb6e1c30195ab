"""Making what training needs without Snakemake, by the work of each rule that `RunSteps` names."""

from pathlib import Path

from milepost.chain.corpora import index_corpus
from milepost.chain.exporting import export_checked
from milepost.chain.folders import ModelFolder, generate
from milepost.chain.steps import RunSteps
from milepost.data.prepare import prepare_evaluation, prepare_training
from milepost.errors import UserError
from milepost.plan import make_plan
from milepost.recipe import Posttraining, Pretraining
from milepost.store import MANIFEST
from milepost.weights.convert import convert
from milepost.weights.download import download
from milepost.weights.quantize import quantize


def make_inputs(run: RunSteps) -> None:
    """Make each input that is missing. The plan is checked at every start."""
    for file, rule in run.training_inputs().items():
        if rule == "plan" or not file.exists():
            _make(run, rule, file.parent)


def _make(run: RunSteps, rule: str, folder: Path) -> None:
    models, hf, corpus = run.models, run.models.base.hf, run.corpus
    match rule, run.recipe:
        case "download", _:
            make_model(next(each for each in models.all if each.hf == folder))
        case "plan", recipe:
            make_plan(recipe, hf, teacher=models.teacher.hf if models.teacher else None).require()
        case "tokenize", _ if corpus:
            from milepost.corpus.tokenize import tokenize

            corpus.freeze()
            tokenize(corpus.corpus, corpus.path, corpus.expect)
        case "index_corpus", Pretraining() as recipe:
            index_corpus(recipe, run.folder, hf, corpus.path if corpus else None)
        case "prepare", Posttraining() as recipe:
            prepare_training(recipe, run.folder, hf)
        case "prepare_evaluation_set", Posttraining() as recipe:
            if recipe.train.eval_every:  # Otherwise only the workflow evaluates.
                prepare_evaluation(recipe, run.eval_names[folder.name], run.folder, hf)
        case "quantize", _:
            quantize(hf, folder)
        case "convert", _:
            convert(folder.with_name(hf.name), folder)
        case _:
            raise AssertionError(f"Only Snakemake knows the rule {rule}.")


def make_model(model: ModelFolder) -> None:
    if (model.hf / MANIFEST).exists():
        return
    if not all(path.exists() for path in model.needs()):
        raise UserError(
            f"The model is another recipe's result, and {model.source} is not there. Use the Snakemake target, "
            "which trains both, or give the folder of that recipe's runs with --results."
        )
    if model.sizes:
        generate(model.sizes, model.hf, model.scratch)
    elif model.checkpoint and not model.chained:
        export_checked(model.checkpoint, model.hf, model.sha256, model.rope)
    else:
        download(model.source, model.hf, model.revision, model.sha256, model.rope)
