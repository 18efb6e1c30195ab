"""The store at which the members of a process group meet."""

from datetime import timedelta

from torch.distributed import TCPStore

from milepost.network.addresses import listen


def serve_store(address: str, timeout: timedelta) -> TCPStore:
    """Serve a store on a free port of this one address. torch by itself would listen on every interface."""
    with listen(address) as socket:
        port = socket.getsockname()[1]
        return TCPStore(
            address,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=socket.detach(),
        )
