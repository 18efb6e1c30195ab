"""What the checks of the trainer's Triton kernels share."""

import json
import subprocess
import sys

from milepost.devices.kinds import CUDA


def in_a_process(function, **variables):
    """Call it in a new process, as Triton chooses between interpreting and compiling when it is imported."""
    program = f"import json, {function.__module__} as test; print(json.dumps(test.{function.__name__}()))"
    # With this each of Mamba's kernels has one set of block sizes, so that none is timed.
    variables |= CUDA.variables("127.0.0.1") | {"MAMBA_DETERMINISTIC": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def relative_errors(found, expected):
    """Return each tensor's largest error over its largest expected value. Zeros give NaN, which meets no bound."""
    return [float((a - b).abs().max() / b.abs().max()) for a, b in zip(found, expected, strict=True)]
