import json

from milepost.recipe import load_recipe
from milepost.report.runs import RunResults
from milepost.store import RunFolder


def test_losses_over_another_number_of_batches_are_not_compared(tmp_path):
    def losses(*batches):
        rows = [
            {"step": n, "validation_loss": 5.0 - n, "validation_batches": b} for n, b in enumerate(batches, 1)
        ]
        rows[0]["starting_validation_loss"] = 5.0
        folder = RunFolder(tmp_path)
        folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return RunResults(folder, "small", load_recipe("llama3_small"), {}).losses("validation")

    assert losses(10, 10, 10) == {0: 5, 1: 4, 2: 3, 3: 2}
    assert losses(10, 20, 20) == {2: 3, 3: 2}
