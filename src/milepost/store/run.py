"""Where each file of a run lives."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from milepost.errors import UserError
from milepost.store.manifest import MANIFEST

# The files of an evaluation's folder.
PROBLEMS = "problems.jsonl"
RESPONSES = "responses.jsonl"
STARTED = "started.json"
"""What the responses in the folder are sampled from, written before the first of them."""


SAMPLES_FORMAT = 1
"""Of each line in a run's `samples/`."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def record(self) -> Path:
        """A manifest of what determines the run's result: its settings and the hashes of its inputs."""
        return self.path / "run.json"

    @property
    def code(self) -> Path:
        """The copies of the user's functions, one folder each."""
        return self.path / "code"

    @property
    def template(self) -> Path:
        """The copy of `prompt.template_file`."""
        return self.path / "chat_template.jinja"

    def origin(self, setting: str) -> Path:
        """Return the copy of the manifest of a checkpoint that the run starts from, which names that one's run."""
        return self.path / "origins" / f"{setting}.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def progress(self) -> Path:
        """The step and phase that training is in, or was in when it ended."""
        return self.path / "progress.json"

    @property
    def attempts(self) -> Path:
        """A line for each start of training: its code, packages, hardware and job."""
        return self.path / "attempts.jsonl"

    @property
    def scores(self) -> Path:
        return self.path / "scores.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def reported(self) -> Path:
        """The manifest of the report and the scores."""
        return self.path / f"report.{MANIFEST}"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def problems(self) -> Path:
        """The prepared training problems."""
        return self.path / "data" / "train.jsonl"

    @property
    def corpus(self) -> Path:
        """The manifest that says the corpus fits the model, and what each split holds."""
        return self.path / "data" / "corpus.manifest.json"

    @property
    def index_maps(self) -> Path:
        return self.path / "data" / "index_maps"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    @property
    def model(self) -> Path:
        """A link to the newest export."""
        return self.path / "model"

    @property
    def best(self) -> Path:
        """With `select_on`, a link to the export that was chosen."""
        return self.path / "best"

    @property
    def adapter(self) -> Path:
        """Of a LoRA run, a link to the adapter that `model` has merged in."""
        return self.path / "adapter"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step{step}"

    def snapshot(self, step: int) -> Path:
        """Return a checkpoint of the weights alone, which is never deleted."""
        return self.path / "snapshots" / f"step{step}"

    def trained(self, step: int) -> Path:
        """Return the manifest that says training reached `step`."""
        return self.path / "trained" / f"step{step}.json"

    def export(self, step: int) -> Path:
        return self.path / "models" / f"step{step}"

    def exported_adapter(self, step: int) -> Path:
        """Return an adapter's folder. Inside the merged model's, transformers would apply it twice."""
        return self.path / "adapters" / f"step{step}"

    def rollout(self, step: int) -> Path:
        return self.path / "rollouts" / f"step{step}.jsonl"

    def samples(self, step: int) -> Path:
        """Return the few episodes of a step that are always kept."""
        return self.path / "samples" / f"step{step}.jsonl"

    def eval_problems(self, key: str) -> Path:
        """Return the prepared problems of one evaluation set. `key` is from `recipe.eval_key`."""
        return self.path / "eval" / key / "problems.jsonl"

    def evaluation(self, key: str, step: int) -> Path:
        """Return the responses of the model exported at `step`. Step 0 is the model before training."""
        return self.path / "eval" / key / f"step{step}"

    def saved_steps(self) -> list[int]:
        """Return the steps whose checkpoints are finished, oldest first."""
        return _finished(self.checkpoints)

    def snapshot_steps(self) -> list[int]:
        return _finished(self.path / "snapshots")

    def exported_steps(self) -> list[int]:
        return _finished(self.path / "models")

    def forget_trained(self, after: int) -> None:
        """Remove the records of steps that are about to be trained again."""
        for record in self.trained(0).parent.glob("step*.json"):
            if (step_of(record.with_suffix("")) or 0) > after:
                record.unlink()

    def read_progress(self) -> dict[str, Any]:
        """Return the step and phase. Nothing depends on this file, so a damaged one counts as none."""
        try:
            return dict(json.loads(self.progress.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return one row a step. A last line that a kill cut short is left out."""
        content = self.metrics.read_bytes() if self.metrics.exists() else b""
        rows = []
        for number, line in enumerate(content.split(b"\n")[:-1], 1):
            try:
                rows.append({"step": (row := json.loads(line))["step"]} | row)
            except (ValueError, TypeError, KeyError):
                raise UserError(
                    f"{self.metrics}, line {number} is damaged. The command that began the run restores it."
                ) from None
        return rows


def step_of(path: Path) -> int | None:
    """Return N for a name that is exactly `stepN`. Others, such as `step4-keep`, are the user's."""
    return int(found[1]) if (found := re.fullmatch(r"step(0|[1-9][0-9]*)", path.name)) else None


def _finished(folder: Path) -> list[int]:
    steps = (step_of(path.parent) for path in folder.glob(f"step*/{MANIFEST}"))
    return sorted(step for step in steps if step is not None)
