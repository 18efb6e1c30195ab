"""The report of one run: scores.json, report.html, and the same in a few lines."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from milepost.console import printable, warn
from milepost.errors import Symptom
from milepost.recipe import Posttraining, Recipe
from milepost.report import wording
from milepost.report.page import run_page
from milepost.report.results import Result
from milepost.report.runs import RunResults
from milepost.store import Manifest, hash_file, link, write_atomically, write_json


def write_report(path: Path) -> list[str]:
    """Return the lines to print. scores.json is written only when every set has its score, and is never removed."""
    run, lines = RunResults.read(path), list[str]()
    page, steps = run_page(run), run.recipe.train.last_step
    run.folder.reported.unlink(missing_ok=True)
    write_atomically(run.folder.report, page)
    written = [run.folder.report]
    if run.unscored:
        warn(
            f"No score for {', '.join(run.unscored)}, and so no {'new ' * run.folder.scores.exists()}scores.json: "
            f"a score needs evaluations of step 0 and of step {steps}"
            + (f", of each snapshot on {run.select_on}, and of the best one." if run.select_on else ".")
        )
    else:
        scores = {name: _scores(result) for name, result in run.results.items()}
        written += [run.folder.path / "scores" / f"step{steps}.json", run.folder.scores]
        for file in written[1:]:
            write_json(file, scores)
    if run.selection and not run.unscored and run.folder.export(run.step).is_dir():
        link(run.folder.best, run.folder.export(run.step))
    elif run.folder.best.is_symlink():
        run.folder.best.unlink()
    lines += filter(None, [wording.progress(run)])
    lines += [line for name in run.unscored for line in wording.start_lines(run, name)]
    for result in run.results.values():
        lines.append(wording.headline(result))
        for when, evaluation in (("before", result.before), ("after ", result.after)):
            cut = wording.percent(evaluation.summary["cut_share"])
            lines.append(f"  {wording.score_line(when, evaluation.score, result.is_accuracy)}, {cut} cut off")
        lines += [f"  {line}" for line in (*wording.remarks(result), *wording.stage_lines(result))]
        lines += [f"  {line}" for line in (wording.protocol(result.after), *wording.cautions(result))]
        lines += [f"  {Symptom.cut_off.advice}"] * (result.after.summary["cut_share"] >= wording.MOSTLY_CUT)
    if not isinstance(run.recipe, Recipe):
        lines.append(wording.loss_headline(run.losses("validation"), run.losses("test")))
    elif not run.keys:
        lines.append("The recipe has no evaluation set, so there are curves but no score.")
    lines += [wording.DEPENDS_ON_TIMING] * run.depends_on_timing
    lines = list(map(printable, lines))
    outputs = {str(file.relative_to(run.folder.path)): hash_file(file) for file in written}
    Manifest(step="report", outputs=outputs, details={"summary": lines}).write(run.folder.reported)
    if isinstance(run.recipe, Posttraining) and not run.unscored:
        lines.append(f"Scores: {path / run.folder.scores.name}")
    return [*lines, f"Report: {path / run.folder.report.name}"]


def _scores(result: Result) -> dict[str, Any]:
    scores: dict[str, Any] = {
        "before": asdict(result.before.score),
        "after": asdict(result.after.score),
        "gain": asdict(result.gain),
    }
    if result.parts:
        scores["parts"] = {name: asdict(part.gain) for name, part in result.parts.items()}
    if result.published:
        scores["published"] = result.published.model_dump(exclude_none=True)
    if result.selection and result.last:
        scores["selected"] = {"step": result.selection.step, "on": result.selection.set}
        scores["selected"] |= {"shared_problems": result.selected_with, "last": asdict(result.last.score)}
    if result.stages:
        scores["stages"] = [{"name": stage.name} | _scores(stage) for stage in result.stages]
        scores["total_gain"] = asdict(result.whole.gain)
    return scores | ({} if result.is_accuracy else {"measure": "mean reward"})
