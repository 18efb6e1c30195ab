"""The RL loop."""

from collections.abc import Callable
from contextlib import ExitStack

from milepost.cluster.workers import Nodes
from milepost.console import warn
from milepost.recipe import Recipe
from milepost.rl import guards
from milepost.rl.run import Run, Start
from milepost.store import RunFolder
from milepost.trainer.journal import Journal


def train(
    recipe: Recipe, folder: RunFolder, start: Start, nodes: Nodes, must_stop: Callable[[], bool] = bool
) -> int:
    """Train until the last step, or until `must_stop`. Returns the step reached, which is saved."""
    with ExitStack() as stack:
        journal = stack.enter_context(Journal(folder, recipe))
        run = Run(recipe, folder, start, nodes, stack)
        journal.begin(run.step, run.history, nodes)
        step, steps = run.step, recipe.train.last_step
        if unscored := run.unscored(journal.history):
            with journal.reopen() as metrics, journal.phase("eval"):
                metrics |= run.evaluate_again(step, unscored)
        stopping = step >= steps
        while not stopping:
            step += 1
            with journal.step(step) as metrics:
                with journal.phase("sample"):
                    rollout = run.sample(step)
                with journal.phase("train"), run.watch.training(step, metrics):
                    metrics |= rollout.metrics() | run.learn(rollout)
                guards.check(recipe, journal.history)
                stopping = must_stop() or step == steps
                journal.write()
                with journal.phase("save"):
                    run.save(step, even_if_not_due=stopping)
                # A run that is asked to stop leaves its evaluation to the next start.
                evaluating = run.is_evaluated(step) and (step == steps or not stopping)
                if evaluating or not stopping:
                    with journal.phase("send"):
                        run.send_weights()
                if evaluating:
                    with journal.phase("eval"):
                        metrics |= run.evaluate(step)
        run.watch.check_end(step)
        if not any(row["signal"] for row in journal.history):
            warn(f"No step had a gradient from the reward. {guards.explain_silence(recipe, journal.history)}")
        return step
