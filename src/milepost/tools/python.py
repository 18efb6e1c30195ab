"""The built-in `python` tool."""

from milepost.grading import sandbox
from milepost.recipe.rewards import Grading


def python(code: str) -> str:
    """Run a Python program, and show what it prints. It has the standard library, and starts afresh each time.

    Args:
        code: The whole program.
    """
    return run_program(Grading(), code)


def run_program(settings: Grading, code: str) -> str:
    if settings.sandbox:
        sandbox.require()
    status, output = sandbox.run(code, "", settings.code_seconds, settings.sandbox, errors=True)
    if status is None:
        raise TimeoutError(f"the program took more than {settings.code_seconds} s")
    if status:
        raise RuntimeError(f"the program failed: {output[-1000:]}")
    return output or "The program printed nothing."
