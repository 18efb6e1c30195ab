"""The files and commands of a page of the manual, read from the page itself."""

import re
import shlex
import subprocess

from tests.workflow.project import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [command for line in lines if (command := line.partition("#")[0].strip())]


def write_files(page, project):
    """Save each block under the path that its first line names."""
    for block in blocks(page, "(?:python|yaml)"):
        (project.path / re.match(r"# (\S+)\n", block)[1]).write_text(block)


def type_in(command, project, **options):
    """Run one command and return its output. The tests' environment exists, so those that make it are dry runs."""
    if command.startswith(("make", "source")):
        line = command + " --dry-run" * command.startswith("make")
        return subprocess.check_output(["bash", "-c", line], cwd=ROOT, text=True)
    return project.call(*shlex.split(command), **options)


def follow(page, project):
    """Run all of a page's commands in order, and return the output of each."""
    return {command: type_in(command, project) for command in commands(page)}
