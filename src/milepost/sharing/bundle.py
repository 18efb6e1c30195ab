"""One archive with everything behind a run's numbers except the weights, and nothing that names its author."""

import getpass
import io
import json
import re
import socket
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from milepost.console import warn
from milepost.errors import UserError
from milepost.evaluation.results import Evaluation
from milepost.evaluation.sampling import kept_reward
from milepost.recipe import AnyRecipe, dump_recipe, run_record
from milepost.recipe.copies import read_copy
from milepost.recipe.functions import function_file, function_files, hash_function
from milepost.recipe.identity import fingerprint
from milepost.recipe.imports import import_root, is_installed
from milepost.recipe.problems import REWARDS
from milepost.recipe.references import references, with_settings
from milepost.report import wording
from milepost.report.runs import BUNDLE, RunResults
from milepost.report.stages import earlier_stages
from milepost.store import MANIFEST, Manifest, hash_file, manifest_path, shipped, write_atomically
from milepost.store.damage import describe, find_damage
from milepost.store.trained import metrics_fault
from milepost.weights.output import hashes_of

LOCK = shipped.ROOT / "envs" / "milepost.lock"
NOT_PACKED = ("model.fp8_source", "teacher.source", "corpus.source", "corpus.tokenizer", "branch")
"""Local inputs besides the model, which whoever reproduces the run must bring."""
_README = """\
# {name}

This folder holds one training run of Milepost {version}, without its weights.

{results}

Install that version, with the packages in `milepost.lock`. Then, from the folder above this one:

```sh
milepost report {folder}                   # makes the tables again from the responses, with no model
milepost verify {folder}                   # checks every file against its hash
milepost reproduce {folder}.zip again{needs}   # trains and scores again, and compares
```

| Path | Holds |
|---|---|
| `recipe.yaml`, `run.json` | Every setting, and the hash of each input |
| `code/` | The author's own functions, which `reproduce` runs after asking |
| `data/`, `eval/` | The prepared problems, and every response that was scored |
| `metrics.jsonl`, `attempts.jsonl` | One line a step, and the packages and hardware of each start |
| `stages/` | The same for any earlier run that this one starts from |
"""


def write_bundle(path: Path, archive: Path) -> None:
    """Write an archive of one folder, named as the archive is, which `milepost report` reads as a run."""
    if archive.suffix.lower() != ".zip":
        raise UserError(f"A bundle is a zip archive, so name it {archive.with_suffix('.zip')}.")
    run = RunResults.read(path)
    if (run.folder.path / BUNDLE).exists():
        raise UserError(f"{path} is an unpacked bundle already.")
    if run.unscored:
        raise UserError(f"{path} has no score for {', '.join(run.unscored)} yet. Finish the run first.")
    files = _pack(
        run,
        {"README.md": _readme(run, archive.stem)} | ({LOCK.name: LOCK.read_bytes()} if LOCK.exists() else {}),
    )
    _warn_of_names(files)
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as writer:
        for name, content in files.items():
            # An entry made this way has no date, so equal runs give equal archives.
            entry = zipfile.ZipInfo(f"{archive.stem}/{name}")
            entry.external_attr = 0o644 << 16
            writer.writestr(entry, content, zipfile.ZIP_DEFLATED)
    write_atomically(archive, packed.getvalue())


def _pack(run: RunResults, files: dict[str, bytes]) -> dict[str, bytes]:
    folder, stages = run.folder, {}
    if fault := next(_faults(run), None):
        raise UserError(f"{fault}. The command that began the run makes it again if it can.")
    names = _add_code(run, files)
    if run.recipe.pins.get("prompt.template_file"):
        files[folder.template.name] = folder.template.read_bytes()
    for file in filter(Path.exists, _run_files(run)):
        is_manifest = file.name.endswith(MANIFEST)
        files[str(file.relative_to(folder.path))] = (
            _without_paths(file, names) if is_manifest else file.read_bytes()
        )
    files[folder.recipe.name] = dump_recipe(anonymous_recipe(run, names)).encode()
    files[folder.attempts.name] = "".join(
        json.dumps(_anonymous(each)) + "\n" for each in run.attempts
    ).encode()
    for stage in earlier_stages(run.recipe, folder):
        stages[stage.setting] = {"step": stage.step, "exported": stage.exported}
        inner = _pack(RunResults.read(stage.run.path), {})
        files |= {f"stages/{stage.setting}/{name}": content for name, content in inner.items()}
    trained = folder.trained(run.recipe.train.last_step)
    details = {
        "name": run.name,
        "keys": run.keys,
        "stages": stages,
        "model": Manifest.read(trained).details.get("model") if trained.exists() else None,
        "weights": {step: weights_of(folder.export(step)) for step in folder.exported_steps()},
    }
    manifest = Manifest(step="bundle", outputs=hashes_of(files), details=details)
    return files | {BUNDLE: manifest.model_dump_json(indent=2).encode()}


def _faults(run: RunResults) -> Iterator[str]:
    """Yield what is damaged. A bundle hashes its files anew, so it would vouch for any damage."""
    folder, last, now = run.folder, run.recipe.train.last_step, run_record(run.recipe)
    if run.record and (run.record.settings, run.record.inputs) != (now.settings, now.inputs):
        yield f"{folder.recipe} no longer has the settings in {folder.record}"
    if (pin := run.recipe.pins.get("prompt.template_file")) and not (
        folder.template.exists() and hash_file(folder.template) == pin.sha256
    ):
        yield f"{folder.template} is missing or has changed"
    if folder.trained(last).exists() and (fault := metrics_fault(folder, last)):
        yield fault
    for problems in (folder.problems, *map(folder.eval_problems, run.keys.values())):
        if (problems.exists() or manifest_path(problems).exists()) and (
            damage := find_damage(manifest_path(problems))
        ):
            yield describe(damage)


def weights_of(export: Path) -> dict[str, str]:
    outputs = Manifest.read(export / MANIFEST).outputs
    return {name: digest for name, digest in outputs.items() if name.endswith(".safetensors")}


def _run_files(run: RunResults) -> list[Path]:
    folder = run.folder
    files = [folder.record, folder.metrics, folder.corpus]
    for problems in (folder.problems, *map(folder.eval_problems, run.keys.values())):
        files += [problems, manifest_path(problems)]
    for name in run.keys:
        earlier = (folder for _, folder in run.earlier(name))
        for evaluation in (*earlier, *run.evaluated(name).values(), *run.evaluated(name, "live").values()):
            files += [evaluation / file for file in (MANIFEST, *Evaluation.read(evaluation).manifest.outputs)]
    return files


def _add_code(run: RunResults, files: dict[str, bytes]) -> dict[str, str]:
    """Add each function that ran, with the files that it needs. Return its name in the bundle, by its hash."""
    functions = {
        each.setting: (each.value, fingerprint(run.recipe, each))
        for each in references(run.recipe)
        if each.kind == "function"
    }
    for name, result in run.results.items():
        # The reward that gave the score, which after `regrade` is not the recipe's.
        spec, digest = result.after.manifest.settings["reward"], result.after.manifest.inputs["reward"]
        is_function = spec not in REWARDS and "parts" not in result.after.manifest.settings
        if is_function and digest not in (known for _, known in functions.values()):
            after = run.folder.evaluation(run.keys[name], run.step)
            if replaced := functions.get(key := f"eval.{name}.reward"):
                functions[f"{key}-of-recipe"] = replaced
            functions[key] = kept_reward(after, digest) or spec, digest
    names: dict[str, str] = {}
    for setting, (spec, digest) in functions.items():
        file, function = function_file(spec), spec.rpartition(":")[2]
        root, module = import_root(file)
        if digest != hash_function(spec):
            raise UserError(
                f"{file} or a file that it imports has changed since the run used it. Restore it."
            )
        files |= {f"code/{setting}/{name}": path.read_bytes() for name, path in function_files(spec).items()}
        if read_copy(root):
            files[f"code/{setting}/{MANIFEST}"] = (root / MANIFEST).read_bytes()
        place = module if is_installed(file) else f"code/{setting}/{file.relative_to(root)}"
        names.setdefault(digest, f"{place}:{function}")
    return names


def anonymous_recipe(run: RunResults, names: dict[str, str]) -> AnyRecipe:
    """Return the recipe without paths, addresses and W&B's settings."""
    private = [("logging", "wandb"), ("rollout", "python"), ("corpus", "index_maps")]
    cleared: dict[tuple[str, ...], Any] = {keys: None for keys in private if hasattr(run.recipe, keys[0])}
    return with_settings(run.named(names), cleared)


def _without_paths(file: Path, names: dict[str, str]) -> bytes:
    manifest = Manifest.read(file)
    for key in ("source", "reward"):
        if Path(value := manifest.settings.get(key) or "").is_absolute():
            manifest.settings[key] = names.get(manifest.inputs.get(key, "")) or Path(value).name
    return manifest.model_dump_json(indent=2).encode()


def _anonymous(attempt: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in attempt.items() if key != "job"}
    if hardware := kept.get("hardware"):
        nodes = [{key: value for key, value in node.items() if key != "name"} for node in hardware["nodes"]]
        kept["hardware"] = hardware | {"nodes": nodes}
    return kept


def _needs(run: RunResults) -> dict[str, str]:
    """Return the option of `reproduce` for each input that no stage holds, by its hash."""
    stages = {stage.setting: stage.run for stage in earlier_stages(run.recipe, run.folder)}
    needs = {
        key: value for each in stages.values() for key, value in _needs(RunResults.read(each.path)).items()
    }
    return needs | {
        pin.sha256: " --model FOLDER" if key == "model.source" else f" --set {key}=PATH"
        for key, pin in run.recipe.pins.items()
        if key in ("model.source", *NOT_PACKED) and key not in stages
    }


def _readme(run: RunResults, folder: str) -> bytes:
    results = [wording.headline(result) for result in run.results.values()] or ["It has no evaluation set."]
    needs = _needs(run).values()
    version = run.record.milepost if run.record else ""
    text = _README.format(
        name=run.name, version=version, results="\n".join(results), folder=folder, needs="".join(needs)
    )
    return text.encode()


def _warn_of_names(files: dict[str, bytes]) -> None:
    """Warn of text that names the author. It is packed as it is, since its hash is part of the run."""
    paths = [re.escape(f"{folder}/") for folder in (Path.home(), Path.cwd()) if folder.name]
    names = [rf"\b{re.escape(name)}\b" for name in (getpass.getuser(), socket.gethostname())]
    for name, content in files.items():
        is_authors = "code/" in name or name.endswith((".yaml", ".jinja"))
        if found := re.search("|".join(paths + names * is_authors or ["(?!)"]).encode(), content):
            warn(f"{name} has the text {found[0].decode()!r}, which may tell a reviewer who you are.")
