"""Running Python where it sees no network and none of the user's files, and can start no process."""

import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from milepost.errors import UserError

MEMORY_BYTES = 1 << 30
OUTPUT_BYTES = 16 << 20
WALL_FACTOR = 4
"""A limit is of processor time, so a busy machine changes no verdict. By the clock it is this many times as long."""

_LIMITS = """
import resource as r
for kind, most in ((r.RLIMIT_AS, {memory}), (r.RLIMIT_FSIZE, {output}), (r.RLIMIT_NOFILE, 64), (r.RLIMIT_CORE, 0)):
    r.setrlimit(kind, (most, most))
r.setrlimit(r.RLIMIT_CPU, ({seconds}, {seconds}))
exec(compile(open({file}, encoding="utf-8").read(), "<program>", "exec"), {{"__name__": "__main__"}})
"""
# By machine: its audit code, clone, and the calls that make a process or memory that no limit would count.
_CALLS = {"x86_64": (0xC000003E, 56, (57, 58, 29, 68)), "aarch64": (0xC00000B7, 220, (194, 186))}
_CLONE3, _THREAD = 435, 0x10000


@contextmanager
def python(
    program: str, seconds: int, walls: bool = True, **streams: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a program, with the standard library alone. It is killed when the block ends."""
    with file_of(program.encode(errors="replace")) as source, file_of(_filter() if walls else b"") as rules:
        limits = _LIMITS.format(
            memory=MEMORY_BYTES, output=OUTPUT_BYTES, seconds=seconds, file=source.fileno()
        )
        command = [
            *(_walls(rules.fileno()) if walls else ()),
            str(Path(sys.executable).resolve()),
            "-sSPc",
            limits,
        ]
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen(
            command,
            env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
            pass_fds=(source.fileno(), rules.fileno(), *streams.pop("pass_fds", ())),
            start_new_session=True,
            **quiet | streams,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(
    program: str, given: str, seconds: int, walls: bool = True, errors: bool = False
) -> tuple[int | None, str]:
    """Return a program's status, or None if it ran out of time, and its output. That has its errors if asked for."""
    with file_of(given.encode(errors="replace")) as stdin, file_of(b"") as output:
        streams = {"stdin": stdin, "stdout": output} | ({"stderr": output} if errors else {})
        with python(program, seconds, walls, **streams) as process:
            status = wait(process, seconds)
        output.seek(0)
        return status, output.read().decode(errors="replace")


def wait(process: subprocess.Popen[bytes], seconds: int) -> int | None:
    """Return the status, or None if the time ran out."""
    timer = threading.Timer(
        seconds * WALL_FACTOR, process.kill
    )  # A wait with a timeout would poll, and so be late.
    timer.daemon = True
    timer.start()
    status = process.wait()
    timer.cancel()
    return None if status in (-signal.SIGKILL, 128 + signal.SIGKILL) else status


@cache
def require() -> None:
    """Raise unless a program can run in the sandbox on this machine."""
    if sys.platform != "linux" or platform.machine() not in _CALLS:
        fault = "it needs Linux on x86-64 or ARM64"
    elif not shutil.which("bwrap"):
        fault = "bubblewrap is not on PATH. It needs no root: `micromamba install -c conda-forge bubblewrap`"
    elif (outcome := run("print(6 * 7)", "", 10, errors=True)) != (0, "42\n"):
        fault = f"bubblewrap fails, as it does where user namespaces are forbidden: {outcome[1].strip():.300}"
    else:
        return
    raise UserError(
        f"A model's code runs only in a sandbox, and {fault}. "
        "To run it with all your rights instead, set grading.sandbox to false."
    )


def file_of(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _walls(rules: int) -> list[str]:
    visible = [
        "/usr",
        "/lib",
        "/lib64",
        Path(sys.base_prefix).resolve() / "lib",
        Path(sys.executable).resolve(),
    ]
    return [
        shutil.which("bwrap") or "bwrap",
        *("--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--seccomp", str(rules)),
        *("--dev", "/dev", "--size", str(4 * OUTPUT_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in map(str, visible) for word in ("--ro-bind-try", path, path)),
        *("--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def _filter() -> bytes:
    """Return a seccomp program that lets threads start, but no process. A limit on processes would not bind root."""
    machine, clone, refused = _CALLS[platform.machine()]
    load, equal, at_least, has_bit, answer = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, deny, unknown = ((answer, 0, 0, value) for value in (0x7FFF0000, 0x50001, 0x50026))
    program = [
        (load, 0, 0, 4),
        (equal, 1, 0, machine),
        deny,
        (load, 0, 0, 0),
        (at_least, 0, 1, 1 << 30),
        deny,
    ]
    program += [step for call in refused for step in ((equal, 0, 1, call), deny)]
    # clone3 hides its flags from a filter. Told that there is no such call, libc uses clone.
    program += [(equal, 0, 1, _CLONE3), unknown, (equal, 1, 0, clone), allow]
    program += [(load, 0, 0, 16), (has_bit, 0, 1, _THREAD), allow, deny]
    return b"".join(struct.pack("HBBI", *step) for step in program)
