"""How a command reports a fault."""

import sys


class BenchError(Exception):
    """Ends the command with a message and no traceback."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def tail(log: str, lines: int = 15) -> str:
    return "\n".join(line[:300] for line in log.strip().splitlines()[-lines:])
