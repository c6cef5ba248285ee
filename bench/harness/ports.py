"""Reserves ports for a server, which binds them only when it has loaded."""

import contextlib
import itertools
import socket
from collections.abc import Iterator

from ..errors import BenchError

HOST = "127.0.0.1"
# SGLang derives further ports by adding up to 246 to its own.
BLOCK = 256
# From 22,000 up, SGLang picks ports at random, and further up so does any outgoing connection.
_STARTS = range(10_000, 22_000 - BLOCK, BLOCK)
# In turn, so that a late call to the last server does not reach the next.
_next_start = itertools.cycle(_STARTS)


@contextlib.contextmanager
def reserved() -> Iterator[int]:
    """The first of a free block of ports. Holding its last keeps other processes' servers out."""
    for start in itertools.islice(_next_start, len(_STARTS)):
        *ports, last = range(start, start + BLOCK)
        with socket.socket() as claim:
            try:
                claim.bind((HOST, last))
                for port in ports:
                    socket.create_server((HOST, port)).close()
            except OSError:
                continue
            yield start
            return
    raise BenchError(f"no {BLOCK} ports in a row are free from {_STARTS.start} to {_STARTS.stop}")
