"""`milepost reproduce`: training a bundle's run again, and saying where the two first part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.chain.exporting import export_step
from milepost.chain.folders import Models
from milepost.chain.freeze import freeze
from milepost.chain.inputs import make_model
from milepost.chain.pins import pin
from milepost.chain.steps import RunSteps
from milepost.chain.training import train
from milepost.console import say
from milepost.evaluation.models import evaluate_model
from milepost.evaluation.results import Evaluation
from milepost.evaluation.sampling import kept_reward, regrade
from milepost.recipe import AnyRecipe, Posttraining, Recipe, Sft, eval_key, run_id
from milepost.recipe.frozen import read_frozen
from milepost.recipe.problems import REWARDS
from milepost.report import runs
from milepost.report.scores import write_report
from milepost.report.wording import DEPENDS_ON_TIMING
from milepost.sharing.bundle import weights_of
from milepost.sharing.unpacking import Bundle
from milepost.store import MANIFEST, RunFolder, link, manifest_path, write_atomically
from milepost.store.contents import hash_contents

type Finding = tuple[bool | None, str]
"""Whether the two runs agree, or None if the bundle cannot tell, and a sentence."""


@dataclass(frozen=True)
class Reproduction:
    results: Path
    model: Path | None = None
    overrides: Sequence[str] = ()
    ray: bool = True

    def run(self, bundle: Bundle, stop_at: int | None = None) -> tuple[RunFolder, list[Finding]]:
        """Train the bundle's earlier stages and then its own run. Return its folder, and how all of them compare."""
        findings, starts = [], {}
        for setting, (earlier, step, exported) in bundle.stages.items():
            folder, found = self.run(earlier, step)
            findings += found
            starts[setting] = (folder, step, exported)
        recipe = pin(bundle.recipe(self.model, self.overrides, starts, stop_at), self.results)
        folder = RunFolder(self.results / "runs" / bundle.run.name / run_id(recipe))
        say(f"Training {bundle.run.name} again, in {folder.path}.")
        _give_problems(bundle.run, recipe, folder)
        train(recipe, folder.path, self.results, ray=self.ray)
        link(folder.path.parent / "latest", folder.path)
        recipe = read_frozen(folder)
        step = recipe.train.last_step
        own = [_compare_metrics(bundle.run, step, folder)]
        own.append(_compare_weights(bundle, folder, step))
        if isinstance(recipe, Posttraining) and step == bundle.run.recipe.train.last_step:
            own += self._score(bundle.run, recipe, folder)
        if bundle.depends_on_timing:
            own = [(same or None, text) for same, text in own]
            own += [(None, DEPENDS_ON_TIMING)] * bundle.run.depends_on_timing
        if stop_at is None:
            write_report(folder.path)
        return folder, findings + [(same, f"{bundle.run.name}: {text}") for same, text in own]

    def _score(self, theirs: runs.RunResults, recipe: Recipe | Sft, folder: RunFolder) -> Iterator[Finding]:
        run = RunSteps.of(recipe, folder, self.results)
        make_model(Models.of(recipe, self.results).base)
        for name, result in theirs.results.items():
            key = eval_key(recipe, name)
            for (stage, old_place), point in zip(theirs.earlier(name), run.stages, strict=False):
                place, problems = folder.eval_problems(key).with_name(point), folder.eval_problems(key)
                new = evaluate_model(
                    run.evaluated(point), place, recipe, recipe.eval[name], problems, run.model(0)
                )
                yield _compare_scores(f"The score on {name} before {stage}", Evaluation.read(old_place), new)
            points = {0: "before training", recipe.train.last_step: "after training"}
            snapshots = theirs.evaluated(name).keys() & folder.snapshot_steps() if result.selection else ()
            for step, when in sorted(({step: f"at step {step}" for step in snapshots} | points).items()):
                old = Evaluation.read(theirs.evaluated(name)[step])
                if not ((place := folder.evaluation(key, step)) / MANIFEST).exists():
                    if step not in points:
                        export_step(folder, step)
                    evaluate_model(
                        run.model(step), place, recipe, recipe.eval[name], folder.eval_problems(key)
                    )
                if (graded := old.manifest.inputs["reward"]) != Evaluation.read(place).manifest.inputs[
                    "reward"
                ]:
                    spec = kept_reward(theirs.folder.evaluation(theirs.keys[name], step), graded)
                    name_in_bundle = old.manifest.settings["reward"]  # The author used `regrade`.
                    if name_in_bundle in REWARDS or (spec and name_in_bundle.startswith("code/")):
                        regrade(place, name_in_bundle if name_in_bundle in REWARDS else spec)
                yield _compare_scores(f"The score on {name} {when}", old, Evaluation.read(place))


def _give_problems(theirs: runs.RunResults, recipe: AnyRecipe, folder: RunFolder) -> None:
    """Copy the prepared problems into the new run, as a bundle does not have their sources."""
    if not isinstance(recipe, Posttraining):
        return
    pairs = [(theirs.folder.problems, folder.problems)]
    pairs += [
        (theirs.folder.eval_problems(theirs.keys[n]), folder.eval_problems(eval_key(recipe, n)))
        for n in recipe.eval
    ]
    freeze(recipe, folder)
    for source, target in pairs:
        if source.exists():
            write_atomically(target, source.read_bytes())
            write_atomically(manifest_path(target), manifest_path(source).read_bytes())


def _compare_metrics(theirs: runs.RunResults, last: int, folder: RunFolder) -> Finding:
    """Compare the metrics, leaving out any that was measured otherwise than the recipe now says."""
    old, new = theirs.metrics[:last], folder.read_metrics()[:last]
    live = {f"eval/{name}": theirs.evaluated(name, "live") for name in theirs.keys}
    for then, now in zip(old, new, strict=False):
        step, skipped = then["step"], ["seconds", "tflops"]
        if then.get("validation_batches") != now.get("validation_batches"):
            skipped += ["validation", "starting_validation"]
        for name in (name for name in then if name in now and not name.startswith(tuple(skipped))):
            if then[name] != now[name] and (not name.startswith("eval/") or step in live.get(name, ())):
                return (
                    False,
                    f"The metrics first part at step {step}: {name} was {then[name]}, and is {now[name]}.",
                )
    if len(old) != len(new):
        return False, f"The metrics had {len(old)} steps, and have {len(new)}."
    return True, f"The metrics of all {len(new)} steps are the same."


def _compare_weights(bundle: Bundle, folder: RunFolder, step: int) -> Finding:
    if old := bundle.details.get("weights", {}).get(str(step)):
        same = old == weights_of(folder.export(step))
    else:
        scored = [each.after.manifest.inputs.get("model") for each in bundle.run.results.values()]
        if step != bundle.run.recipe.train.last_step or not any(scored):
            return None, f"The bundle has no hash of the weights of step {step}."
        same = hash_contents(folder.export(step)) in scored
    return same, f"The weights of step {step} {'are the same, bit for bit' if same else 'differ'}."


def _compare_scores(what: str, old: Evaluation, new: Evaluation) -> Finding:
    ours = {response.key: response for response in new.responses}
    if not (other := [each for each in old.responses if ours.get(each.key) != each]):
        return True, f"{what} is the same, {new.score.value:.1%}, and so is every response."
    return False, (
        f"{what} was {old.score.value:.1%}, and is {new.score.value:.1%}. {len(other):,} of {len(ours):,} responses "
        f"or their grades differ, first that to problem {other[0].problem}."
    )
