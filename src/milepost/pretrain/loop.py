"""The pretraining loop."""

from collections.abc import Callable
from contextlib import ExitStack

from milepost.cluster.workers import Nodes
from milepost.pretrain.run import Run, Start, check_finite
from milepost.recipe import Pretraining
from milepost.store import RunFolder
from milepost.trainer.journal import Journal


def train(
    recipe: Pretraining, folder: RunFolder, start: Start, nodes: Nodes, must_stop: Callable[[], bool] = bool
) -> int:
    """Train until the last step, or until `must_stop`. Returns the step reached, which is saved."""
    with ExitStack() as stack:
        journal = stack.enter_context(Journal(folder, recipe))
        run = Run(recipe, folder, start, nodes, stack)
        journal.begin(run.step, run.history, nodes)
        stack.push(run.keep_written)
        step, last = run.step, recipe.train.last_step
        stopping = step >= last
        while not stopping:
            step += 1
            with journal.step(step) as metrics:
                metrics["validation_batches"] = recipe.validation.batches
                if step == 1 and recipe.validation.batches:
                    with journal.phase("baseline"):
                        metrics["starting_validation_loss"] = run.measure("validation")
                with journal.phase("data"):
                    batch = run.batches.get("train", step - 1)
                with journal.phase("train"), run.watch.training(step, metrics):
                    metrics |= run.learn(batch)
                for split in run.splits_due(step):
                    run.saves.commit(wait=True)
                    with journal.phase(split):
                        metrics[f"{split}_loss"] = run.measure(split)
                check_finite(metrics)
                run.batches.reading.check()
                stopping = must_stop() or step == last
                if stopping or run.saves.is_due(step):
                    with journal.phase("save"):
                        run.saves.begin(step, {}, {})
                else:
                    run.saves.snapshot(step)
            # After the step's line is written, so that no checkpoint is ever ahead of the metrics.
            run.saves.commit(wait=stopping)
        run.watch.check_end(step)
        return step
