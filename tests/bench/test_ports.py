"""A server's ports, and those that SGLang derives from them, are no one else's."""

import contextlib
import itertools
import socket
from pathlib import Path

import pytest
from sglang.srt.server_args import DP_ATTENTION_HANDSHAKE_PORT_DELTA, ZMQ_TCP_PORT_DELTA

from bench.errors import BenchError
from bench.harness import ports

FURTHEST = ZMQ_TCP_PORT_DELTA + DP_ATTENTION_HANDSHAKE_PORT_DELTA


@pytest.fixture
def only_block(monkeypatch):
    """Below the real blocks, which the other worker's servers use meanwhile."""
    monkeypatch.setattr(ports, "_next_start", itertools.repeat(9500))
    return 9500


def test_no_outgoing_connection_can_take_a_derived_port():
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    with ports.reserved() as first, ports.reserved() as second:
        assert abs(first - second) > FURTHEST + 1
        assert max(first, second) + FURTHEST < lowest


def test_a_block_is_held_before_its_server_listens(only_block):
    with ports.reserved() as port:
        socket.create_server((ports.HOST, port + FURTHEST)).close()
        with pytest.raises(BenchError, match="no 256 ports in a row"), ports.reserved():
            pass
    with ports.reserved() as again:
        assert again == port == only_block


def test_a_block_with_one_port_in_use_is_passed_over(only_block, monkeypatch):
    monkeypatch.setattr(ports, "_next_start", iter([only_block, only_block - ports.BLOCK]))
    with contextlib.ExitStack() as held:
        held.enter_context(socket.create_server((ports.HOST, only_block + ZMQ_TCP_PORT_DELTA)))
        assert held.enter_context(ports.reserved()) == only_block - ports.BLOCK
