"""What keeps Ray on our own addresses and to ourselves."""

import secrets
from pathlib import Path

from milepost.devices.kinds import RAY_ENVIRONMENT

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its own address by way of a public DNS server's. With this it answers loopback
    # wherever it was not told an address. It is read when Ray is imported.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray's memory monitor reads the whole machine, a colleague's job included, and kills our ranks for it.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # By default Ray's workers yield to every other process.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_enable_worker_prestart": "0",
    **RAY_ENVIRONMENT,
}


def new_token() -> str:
    return secrets.token_hex(32)


def with_token(token: str) -> dict[str, str]:
    """Return the variables that make Ray ask for a token. Without one, any visitor could run code as us."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def private_home(folder: Path) -> dict[str, str]:
    """Give Ray's head a home with the file that keeps it from asking cloud metadata addresses."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder)}


def node_resource(rank: int) -> str:
    """Name the resource that only the node of this rank has. Ray itself keeps its nodes in no order."""
    return f"milepost-node-{rank}"
