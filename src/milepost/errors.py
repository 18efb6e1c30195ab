"""Faults that are reported as a message and an exit status, with no traceback."""

import errno
from enum import StrEnum

_FULL = (errno.ENOSPC, errno.EDQUOT)
_WRONG_PATH = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.EROFS)


class MilepostError(Exception):
    """A step found that its own work is wrong, or cannot go on."""

    exit_status = 1


class UserError(MilepostError):
    """A mistake in a recipe, a file or a command. The message says what to change."""

    exit_status = 2


class GuardError(MilepostError):
    """Training was stopped because its result could not be trusted. Starting again would not help."""

    exit_status = 3


class Interrupted(MilepostError):
    """Training saved and stopped because it was asked to. Starting again continues it."""

    exit_status = 75


class Symptom(StrEnum):
    """A section of docs/troubleshooting.md, by its anchor."""

    flat_reward = "the-reward-stays-flat"
    gap = "the-gap-grows"
    cut_off = "responses-are-cut-off"
    memory = "out-of-memory"
    hang = "the-run-hangs"
    slow = "a-step-is-slow"

    @property
    def advice(self) -> str:
        return f"See docs/troubleshooting.md#{self} in Milepost's manual."


def changed_since_named(what: object, fault: str = "has changed") -> str:
    return (
        f"{what} {fault} since the run was named. Put it back to go on with this run. "
        "Otherwise the same command begins a new run, from what is there now."
    )


def explained(error: BaseException) -> MilepostError | None:
    """Return the error as a message for the user, or None for a fault of the program.

    One that may pass, such as a stale NFS handle, is not the user's mistake.
    """
    if isinstance(error, MilepostError):
        return error
    if not isinstance(error, OSError) or error.strerror is None:
        return None
    message = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if error.errno in _FULL:
        return UserError(f"The disk is full ({message}). Free some space and run again.")
    return UserError(message) if error.errno in _WRONG_PATH else MilepostError(message)
