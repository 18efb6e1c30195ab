"""`milepost samples`: the conversations that a run has trained on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.console import printable
from milepost.errors import UserError
from milepost.grading import Verdict
from milepost.recipe import Recipe
from milepost.recipe.frozen import read_frozen
from milepost.report.wording import shorten
from milepost.store import RunFolder
from milepost.store.run import SAMPLES_FORMAT, step_of

type Sample = dict[str, Any]


def read_samples(
    run: RunFolder, step: int | None = None, source: str | None = None, verdict: str | None = None
) -> Iterator[Sample]:
    """Yield the kept samples that match, from the newest step back."""
    if not isinstance(recipe := read_frozen(run), Recipe):
        raise UserError(f"{run.path} is not an RL run, so it has sampled nothing to train on.")
    if source is not None and source not in recipe.mix:
        raise UserError(f"The run has no source {source}. It has: {', '.join(recipe.mix) or 'no mix'}.")
    if verdict is not None and verdict not in list(Verdict):
        raise UserError(f"There is no verdict {verdict}. There are: {', '.join(Verdict)}.")
    if not (files := _files(run)):
        raise UserError(f"{run.path} has kept no sample yet.")
    if step is not None and step not in files:
        raise UserError(f"Step {step} has no samples. They are kept from step {min(files)} to {max(files)}.")
    for number in [step] if step is not None else sorted(files, reverse=True):
        for sample in _read(files[number]):
            if source in (None, sample.get("source")) and verdict in (None, sample.get("verdict")):
                yield {"step": number} | {key: value for key, value in sample.items() if key != "tokens"}


def describe(sample: Sample, characters: int | None) -> str:
    """Return a sample as text. Every line of a message is indented, so none can pass for a heading."""
    reward = None if sample.get("left_out") else sample["reward"]
    facts = [f"step {sample['step']}", sample.get("source"), sample.get("verdict")]
    facts += ["no reward" if reward is None else f"reward {reward:.3g}"]
    facts += [f"{name} {value:.3g}" for name, value in sample.get("parts", {}).items()]
    facts += [f"label {shorten(sample['label'], 200)!r}"] if sample.get("label") else []
    lines = ["== " + ", ".join(filter(None, facts))]
    for message in sample.get("messages") or [{"role": "assistant", "content": sample.get("response")}]:
        text = str(message.get("content") or "")
        text += "".join(
            f"\n{json.dumps(call, ensure_ascii=False)}" for call in message.get("tool_calls") or ()
        )
        lines.append(" ".join(f"{message.get('role')} {message.get('name', '')}".split()) + ":")
        lines += [f"    {line}" for line in shorten(text, characters or len(text)).split("\n")]
    return printable("\n".join(lines))


def _files(run: RunFolder) -> dict[int, Path]:
    """Return the files by step, but for those of steps that a resumed run has yet to take again."""
    rows, progress = run.read_metrics(), run.read_progress()
    sampled = progress.get("step", 0) - (progress.get("phase") == "sample")
    reached = max(rows[-1]["step"] if rows else 0, sampled)
    files = (file for place in (run.samples(0), run.rollout(0)) for file in place.parent.glob("step*.jsonl"))
    return {step: file for file in files if (step := step_of(file.with_suffix(""))) and step <= reached}


def _read(file: Path) -> Iterator[Sample]:
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        try:
            sample = {"reward": (row := json.loads(line))["reward"]} | row
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{file}, line {number} is damaged. Choose another step with --step.") from None
        if sample.pop("format", SAMPLES_FORMAT) > SAMPLES_FORMAT:
            raise UserError(f"{file} is of a later Milepost. Use that one.")
        yield sample
