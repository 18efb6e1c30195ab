"""Opening a bundle that may come from anyone, and turning it into a recipe that can be trained here."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from milepost.errors import UserError
from milepost.recipe import AnyRecipe, Posttraining, Pretraining, Recipe, Sft
from milepost.recipe.document import Keys
from milepost.recipe.functions import hash_function
from milepost.recipe.identity import fingerprint
from milepost.recipe.loading import with_overrides
from milepost.recipe.references import (
    RESULT_OF,
    Reference,
    model_reference,
    pinned_hash,
    references,
    with_pins,
    with_settings,
)
from milepost.report.runs import BUNDLE, RunResults
from milepost.report.stages import STAGE_SETTINGS
from milepost.sharing.bundle import NOT_PACKED
from milepost.store import Manifest, RunFolder
from milepost.store.contents import hash_contents
from milepost.store.damage import describe, find_damage
from milepost.weights.description import description_files, read_description, with_rope_scaling
from milepost.weights.output import hashes_of

MAX_BYTES = 50 * 10**9
"""Of a bundle's files together, unpacked."""
_NAME = re.compile(r"\w[^/]*")


@dataclass(frozen=True)
class Bundle:
    run: RunResults
    details: dict[str, Any]

    @classmethod
    def unpack(cls, archive: Path, folder: Path) -> Self:
        """Unpack it into `folder`, and check every file. An unpacked bundle is read where it is."""
        if archive.is_dir():
            return cls.read(archive)
        try:
            with zipfile.ZipFile(archive) as packed:
                if sum(entry.file_size for entry in packed.infolist()) > MAX_BYTES:
                    raise UserError(
                        f"{archive} unpacks to over {MAX_BYTES / 1e9:.0f} GB, which no bundle does."
                    )
                tops = [name for name in packed.namelist() if name.partition("/")[2] == BUNDLE]
                if len(tops) != 1:
                    raise UserError(f"{archive} is not a bundle: it should have one folder with a {BUNDLE}.")
                packed.extractall(folder)
                return cls.read(Path(packed.extract(tops[0], folder)).parent)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise UserError(f"{archive} is not a whole zip archive: {error}.") from None

    @classmethod
    def read(cls, folder: Path) -> Self:
        if damage := find_damage(folder / BUNDLE, thorough=True):
            raise UserError(f"The bundle is not as it was written: {describe(damage)}.")
        run = RunResults.read(folder)
        if not all(map(_NAME.fullmatch, (run.name, *run.keys.values()))):
            raise UserError(f"{folder / BUNDLE} has a path where a name should be.")
        return cls(run, Manifest.read(folder / BUNDLE).details)

    @property
    def stages(self) -> dict[str, tuple[Self, int, bool]]:
        """Each earlier run, its step, and whether its export is what is used, by the setting that names it."""
        return {
            setting: (self.read(self.run.folder.path / "stages" / setting), stage["step"], stage["exported"])
            for setting in STAGE_SETTINGS
            if (stage := self.details.get("stages", {}).get(setting))
        }

    @property
    def depends_on_timing(self) -> bool:
        return self.run.depends_on_timing or any(
            stage.depends_on_timing for stage, _, _ in self.stages.values()
        )

    def code(self) -> list[str]:
        """Return what reproducing would run that is not Milepost's. An engine's options can name code too."""
        recipe = self.run.recipe
        named = [self._function(each) for each in references(recipe) if each.kind == "function"]
        graded = (each.after.manifest.settings["reward"] for each in self.run.results.values())
        named += [str(self.run.folder.path / spec) for spec in graded if spec.startswith("code/")]
        options = recipe.rollout.options if isinstance(recipe, Posttraining) else {}
        named += [f"rollout.options.{key}={value}" for key, value in options.items()]
        return [*(line for stage, _, _ in self.stages.values() for line in stage.code()), *named]

    def recipe(
        self,
        model: Path | None,
        overrides: Sequence[str],
        starts: dict[str, tuple[RunFolder, int, bool]],
        stop_at: int | None,
    ) -> AnyRecipe:
        """Return the recipe with this machine's paths. `starts` are the earlier stages, trained again."""
        theirs = self.run.recipe
        functions = {
            each: pinned_hash(theirs, each) for each in references(theirs) if each.kind == "function"
        }
        hashes = {each: digest for each, digest in functions.items() if digest}
        recipe = with_pins(theirs, hashes, {each: self._function(each) for each in hashes})
        changes: dict[Keys, Any] = {("logging", "wandb"): None}
        if isinstance(
            recipe, Posttraining
        ):  # A bundle must not choose where a key is sent, or open the sandbox.
            changes |= {
                ("judge", "url"): None,
                ("judge", "key_variable"): "JUDGE_API_KEY",
                ("grading", "sandbox"): True,
            }
        if stop_at:  # The author may have set this stage's steps back since.
            changes |= {("train", "stop_at"): stop_at, ("train", "steps"): max(stop_at, recipe.train.steps)}
        changes[("rollout", "python") if isinstance(recipe, Posttraining) else ("corpus", "index_maps")] = (
            None
        )
        for setting, (run, step, exported) in starts.items():
            changes[*setting.split(".")] = str(run.export(step) if exported else run.checkpoint(step))
            if any(each.result_of for each in references(recipe) if each.setting == setting):
                section = setting.partition(".")[0]
                changes[section, "source"] = RESULT_OF + run.path.parent.name
                changes[section, "revision"] = f"{run.path.name}/step{step}"
        if "model.source" not in starts:
            changes |= self._model(model)
        # The same overrides reach every stage, and an RL run may start from a pretraining one.
        foreign = {*Recipe.model_fields, *Sft.model_fields, *Pretraining.model_fields} - type(
            recipe
        ).model_fields.keys()
        keyed = [(each.partition("=")[0], each) for each in overrides]
        own = [each for key, each in keyed if key not in NOT_PACKED and key.partition(".")[0] not in foreign]
        recipe = with_overrides(with_settings(recipe, changes), own)
        for reference in references(theirs):
            given = [each for key, each in keyed if key == reference.setting]
            if reference.setting in set(NOT_PACKED) - starts.keys() and (reference.is_local or given):
                recipe = self._with_given(recipe, reference, given)
        return recipe

    def _function(self, reference: Reference) -> str:
        """Return its name here. A bundle may name a function by where its author had it."""
        code = self.run.folder.path / "code"
        file, _, name = reference.value.rpartition(":")
        if not file.endswith(".py") or Path(file).is_relative_to(code):
            return reference.value
        for copy in sorted(code.glob(f"*/**/{Path(file).name}")):
            if hash_function(spec := f"{copy}:{name}") == pinned_hash(self.run.recipe, reference):
                return spec
        raise UserError(f"The bundle lacks the code of {reference.setting}, as it was when the run used it.")

    def _model(self, folder: Path | None) -> dict[Keys, Any]:
        reference = model_reference(self.run.recipe)
        if reference.is_generated or (reference.on_hub and folder is None):
            return {}
        if folder is None:
            raise UserError(
                f"The run starts from {Path(reference.value).name}, which is not on the hub. Give it with --model."
            )
        if not (folder := folder.resolve()).is_dir():
            raise UserError(f"There is no folder {folder}.")
        given: dict[Keys, Any] = {("model", "source"): str(folder), ("model", "revision"): "main"}
        local = with_settings(self.run.recipe, given | {("pins",): {}})
        if fingerprint(local, model_reference(local)) == pinned_hash(self.run.recipe, reference):
            return given
        if listed := self.details.get("model"):
            every = {*listed, *description_files(folder)}
            names = [name for name in every if not (name.startswith("LICENSE") or name.endswith(".py"))]
            found = {name: hash_contents(folder / name) for name in names if (folder / name).is_file()}
            if (
                rope := self.run.recipe.model.rope_scaling
            ) is not None:  # The run's copy has it in its config.
                found |= hashes_of(with_rope_scaling(read_description(folder), rope))
            other = [name for name in sorted(names) if name not in found or found[name] != listed.get(name)]
        else:
            scored = [each.before.manifest.inputs.get("model") for each in self.run.results.values()]
            other = [] if hash_contents(folder) in scored else ["its files"]
        if other:
            raise UserError(
                f"{folder} is not the model that the run starts from: it differs in {', '.join(other[:4])}."
            )
        return given

    def _with_given(self, recipe: AnyRecipe, reference: Reference, overrides: list[str]) -> AnyRecipe:
        """Apply the override whose file has this input's hash. Each stage may need another one."""
        old, name = self.run.recipe.pins.get(reference.setting), Path(reference.value).name
        for override in overrides:
            given = with_settings(
                recipe, {("pins",): {k: v for k, v in recipe.pins.items() if k != reference.setting}}
            )
            given = with_overrides(given, [override])
            new = (each for each in references(given) if each.keys == reference.keys)
            if not old or any(fingerprint(given, each) == old.sha256 for each in new):
                return given
        raise UserError(
            f"The bundle does not hold {name}{', and nothing that was given has its hash' * bool(overrides)}. "
            f"Give it with {'one more ' * bool(overrides)}--set {reference.setting}=PATH."
        )
