"""Addresses and ports on our own nodes. Nothing here sends a packet."""

import errno
import ipaddress
import random
import socket
from contextlib import ExitStack

import psutil

from milepost.errors import MilepostError, UserError

LOOPBACK = "127.0.0.1"
BLOCKS = range(20000, 28992, 16)
"""The first ports of the blocks that we hand out. An engine binds its ports minutes after they were chosen.
So they lie below those that Linux gives to any socket (from 32768), and above Ray's default for workers."""

_claims = ExitStack()


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    if ipaddress.ip_address(address).is_loopback:
        return interface_of(LOOPBACK)
    raise UserError(f"No network interface of {socket.gethostname()} has the address {address}.")


def own_address(interface: str | None) -> str:
    """Return the address of an interface or, without one, of the host's name."""
    if interface is None:
        return socket.gethostbyname(socket.gethostname())
    known = psutil.net_if_addrs()
    for entry in known.get(interface, ()):
        if entry.family == socket.AF_INET:
            return entry.address
    raise UserError(
        f"The interface {interface} has no IPv4 address here. The interfaces are: {', '.join(known)}."
    )


def listen(address: str) -> socket.socket:
    """Return a socket that listens on a free port of this one address."""
    return socket.create_server((address, 0), backlog=4096)


def free_ports(address: str, count: int) -> int:
    """Return the first of `count` consecutive ports that are free now.

    While this process lives, no other call on this node gets them, in this job or another.
    """
    for first in random.SystemRandom().sample(BLOCKS, len(BLOCKS)):
        try:
            _claim(address, range(first, first + count))
            return first
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise MilepostError(
        f"{address} has no {count} free ports in a row from {BLOCKS.start} to {BLOCKS.stop - 1}."
    )


def _claim(address: str, ports: range) -> None:
    with ExitStack() as claims:
        for block in ports[:: BLOCKS.step]:
            # An abstract socket's name has one owner, and no file that a killed process could leave.
            claims.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0milepost-ports-{block}")
        for port in ports:
            socket.create_server((address, port)).close()
        _claims.push(claims.pop_all())
