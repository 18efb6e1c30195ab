"""`milepost init`: a project of the user's own, which takes the workflow from the installed package."""

import json
import shlex
import shutil
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from milepost.errors import UserError
from milepost.store import shipped

_COPIED = (
    "config/config.yaml",
    "config/recipe.schema.json",
    "envs/*.lock",
    "envs/envs.mk",
    "envs/gpu.sh",
    "profiles/*/*.yaml",
)
_MAKEFILE = """\
# `make run` builds .venv, then trains RECIPE. `make env` and `make env-gpu` only build environments.
# To move to another version of Milepost, run its `milepost init` in a new folder, and take this line and envs/.
MILEPOST := {requirement}

include envs/envs.mk
"""
_SNAKEFILE = """\
# Milepost's workflow, from the installed package. Rules of your own can follow it.
from milepost.store.shipped import SNAKEFILE


configfile: "config/config.yaml"


include: SNAKEFILE
"""
_RECIPE = """\
# yaml-language-server: $schema=../recipe.schema.json
# Check it with `milepost plan mine`, and train it with `make run RECIPE=mine`.
extends: quickstart
# data: {source: problems.csv}   # with columns such as question and answer
# reward: reward:score           # score(response, label) in reward.py
train: {lr: 2.0e-5}
"""
_IGNORED = "/.venv*/\n/results/\n.snakemake/\n__pycache__/\n"


def init(folder: Path) -> None:
    requirement, wheel = _origin()
    files = {
        path.relative_to(shipped.ROOT): path.read_text()
        for pattern in _COPIED
        for path in shipped.ROOT.glob(pattern)
    }
    files |= {
        # A hash would begin a comment, and a dollar a variable.
        Path("Makefile"): _MAKEFILE.format(requirement=requirement.replace("#", "\\#").replace("$", "$$")),
        Path("Snakefile"): _SNAKEFILE,
        Path("config/recipes/mine.yaml"): _RECIPE,
        Path(".python-version"): "3.12\n",
    }
    wanted = [*files, Path("slurm")]
    if taken := sorted(str(name) for name in wanted if (folder / name).exists(follow_symlinks=False)):
        raise UserError(
            f"{folder} has {', '.join(taken[:3])} already, and nothing was written. Give a new folder."
        )
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with (folder / ".gitignore").open("a") as file:
        file.write("\n" * (file.tell() > 0) + _IGNORED)
    (folder / "slurm").symlink_to("profiles/slurm")  # Snakemake does not look for --profile in profiles/.
    if wheel:
        shutil.copy(wheel, folder / "envs")


def _origin() -> tuple[str, Path | None]:
    """Return pip's arguments that install this very Milepost again, and any wheel for the project to keep."""
    installed = distribution("milepost")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin:
        return f"milepost=={installed.version}", None
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        return shlex.quote(f"milepost @ {origin['vcs_info']['vcs']}+{origin['url']}@{commit}"), None
    if (url := urlparse(origin["url"])).scheme != "file":
        return shlex.quote(f"milepost @ {origin['url']}"), None
    if not (path := Path(url2pathname(url.path))).exists():
        raise UserError(
            f"Milepost was installed from {path}, which is gone. The project needs it: put it back."
        )
    if path.is_file():
        return shlex.quote(f"envs/{path.name}"), path
    return "-e " * origin.get("dir_info", {}).get("editable", False) + shlex.quote(str(path)), None
