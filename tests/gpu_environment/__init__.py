"""`make check-gpu`: the environment for GPU nodes, checked on a machine that has no GPU."""
