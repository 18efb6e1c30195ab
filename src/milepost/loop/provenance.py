"""What each start of training ran on. It names its facts one by one, so no token can slip in."""

import json
import os
import platform
from datetime import UTC, datetime
from importlib.metadata import distributions, version

from milepost.cluster.workers import Nodes, results
from milepost.store import RunFolder, hash_source

FORMAT = 1


def record_attempt(run: RunFolder, step: int, nodes: Nodes, devices: int = 1) -> None:
    """Add this start to `attempts.jsonl`. `devices` are those of each node."""
    attempt = {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "from_step": step,
        "devices": len(nodes.nodes) * devices,
        "milepost": version("milepost"),
        "code": hash_source()[:16],
        "job": os.environ.get("SLURM_JOB_ID"),
        "hardware": {
            "device": nodes.device,
            "nodes": results(n.host.submit("hardware") for n in nodes.nodes),
        },
        "packages": {"python": platform.python_version()}
        | dict(sorted((d.name, d.version) for d in distributions())),
    }
    with run.attempts.open("a") as file:
        file.write(json.dumps(attempt) + "\n")
