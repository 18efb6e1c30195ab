"""`ray start --block` on a stated address: `python -m` this module, with the address and Ray's flags."""

import sys

from milepost.cluster.host import die_with_parent


def main() -> None:
    die_with_parent()
    address, *flags = sys.argv[1:]
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    # The environment keeps every process of Ray's from looking its address up by way of a public DNS
    # server's. The same switch makes `ray start` refuse to join a cluster, so it is lifted here alone.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.node_ip_address_from_perspective = lambda *_, **__: address
    # No flag keeps the head from serving Ray's client, on port 10001. Nothing uses it.
    scripts.get_ray_client_dependency_error = lambda: ImportError("Milepost needs no client server.")
    scripts.start(["--block", f"--node-ip-address={address}", *flags])


if __name__ == "__main__":
    main()
