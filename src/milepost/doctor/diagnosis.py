"""`milepost doctor`: reaching the site's own Python, saying what is needed of it, and the file for a bug report."""

import os
import platform
import subprocess
import sys
import traceback
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

from milepost.cluster.here import local_gpus
from milepost.cluster.session import NODES
from milepost.doctor.checks import Finding, Needs, examine
from milepost.errors import MilepostError
from milepost.launch.site import Site
from milepost.plan import make_plan
from milepost.plan.memory import total
from milepost.recipe import AnyRecipe, Posttraining
from milepost.rollout.vllm.requirements import find_python
from milepost.store import hash_source, write_atomically

INSIDE = "MILEPOST_DOCTOR_INSIDE"
"""Set once the site's setup has run, and its Python and container have been entered."""
_MAY_HOLD_KEYS = {"environment", "setup", "container", "sbatch", "srun"}
_SHOWN = ("CUDA_", "NCCL_", "NVSHMEM_", "NVTE_", "GLOO_", "LD_LIBRARY_PATH", "PATH", "TMPDIR")


def needs_of(recipe: AnyRecipe | None, site: Site, nodes: int) -> Needs:
    """Return what the recipe needs of a node. Without a recipe, that is everything."""
    at_site = site.gpus_per_node or int(bool(site.gpu_type or site.gpu_partition))
    if recipe is None:
        return Needs(site, at_site, ibgda=nodes > 1)
    on_gpus = recipe.cluster.device == "cuda" or (recipe.cluster.device == "auto" and at_site)
    rollout = recipe.rollout if isinstance(recipe, Posttraining) and recipe.tasks else None
    engine, deepep = rollout and rollout.engine, bool(rollout and rollout.deepep)
    wanted = {
        # A broken one stops every rank. Without any, only FP8 is lost.
        "transformer_engine": recipe.train.fp8 or "transformer-engine" in _packages(),
        "triton_kernel": True,
        "nvcc_kernel": engine == "sglang",
        "sglang": engine == "sglang",
        "deepep": engine == "sglang" and deepep,
    }
    need = make_plan(recipe, site=site).footprint
    return Needs(
        site,
        gpus=recipe.cluster.devices if on_gpus else 0,
        trials=tuple(name for name in wanted if wanted[name]),
        ibgda=bool(rollout and deepep and rollout.engine_devices > recipe.cluster.devices),
        host_bytes=total(need.host) if need else 0,
        vllm=str(find_python(recipe, "cuda"))
        if isinstance(recipe, Posttraining) and engine == "vllm"
        else None,
    )


def enter_site(site: Site, arguments: list[str]) -> int:
    """Run `milepost` on this machine as a job's node would, and return its status."""
    environment = os.environ | site.environment | {INSIDE: "1"}
    return subprocess.call(site.on_a_node(*arguments), env=environment)


def diagnose(folder: Path, site: Site, recipe: AnyRecipe | None, report: Path) -> None:
    """Print each finding as it is made, and write all of them to `report`."""
    findings = []
    for verdict, text in _findings(folder, site, recipe):
        print(f"{verdict:<4}  {text.splitlines()[0]}", flush=True)
        findings.append((verdict, text))
    write_report(report, findings, site)
    if failures := sum(verdict == "FAIL" for verdict, _ in findings):
        raise MilepostError(f"{failures} of the checks failed. The details are in {report}.")
    print(f"All checks passed. {report} has the details.")


def write_report(path: Path, findings: list[Finding], site: Site) -> None:
    """Write the file for a bug report. Whatever of the site may hold a key is left out."""
    stated = site.model_dump(exclude_defaults=True, include=set(Site.model_fields) - _MAY_HOLD_KEYS)
    sections = {
        "Findings": [f"{verdict:<4}  {text}".replace("\n", "\n      ") for verdict, text in findings],
        "Python": [
            sys.executable,
            platform.python_version(),
            platform.platform(),
            f"code {hash_source()[:16]}",
        ],
        "Site": [f"{key}: {value}" for key, value in stated.items()],
        "Variables": [
            f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SHOWN)
        ],
        "Packages": [f"{name}=={version}" for name, version in sorted(_packages().items())],
    }
    write_atomically(
        path,
        "\n".join(
            f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items()
        ),
    )


def _findings(folder: Path, site: Site, recipe: AnyRecipe | None) -> Iterator[Finding]:
    nodes = int(os.environ.get(NODES, "1").partition(",")[0])
    try:
        yield from examine(nodes, local_gpus() or 1, folder, needs_of(recipe, site, nodes))
    except Exception as error:  # Such as NCCL's, which is the very thing to report.
        last = str(error).strip().splitlines()[-1:] or [type(error).__name__]
        yield "FAIL", f"The checks could not go on: {last[0]}\n{traceback.format_exc()}"


def _packages() -> dict[str, str]:
    return {each.name.lower().replace("_", "-"): each.version for each in distributions()}
