import socket
import subprocess
import sys

import pytest

from milepost.errors import MilepostError
from milepost.network import addresses
from milepost.network.addresses import LOOPBACK, free_ports


@pytest.fixture
def block(monkeypatch):
    """The only block to choose from. Another process found it free, and gave it up by ending."""
    program = "from milepost.network.addresses import *; print(free_ports(LOOPBACK, 16))"
    first = int(subprocess.check_output([sys.executable, "-c", program]))
    monkeypatch.setattr(addresses, "BLOCKS", range(first, first + 16, 16))
    return first


def test_ports_lie_below_those_that_linux_hands_out():
    assert free_ports(LOOPBACK, 16) + 16 <= 32768


def test_ports_are_given_out_once_though_nothing_listens_yet(block):
    assert free_ports(LOOPBACK, 1) == block
    with pytest.raises(MilepostError, match="no 16 free ports in a row"):
        free_ports(LOOPBACK, 16)


def test_a_block_with_a_busy_port_is_passed_over_and_not_claimed(block):
    with socket.create_server((LOOPBACK, block + 15)), pytest.raises(MilepostError):
        free_ports(LOOPBACK, 16)
    assert free_ports(LOOPBACK, 16) == block
