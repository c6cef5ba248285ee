"""How a command reports a fault."""

import sys
from collections.abc import Callable


class BenchError(Exception):
    """Ends the command with a message and no traceback."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def exit_code(command: Callable[[], int], how_to_resume: str = "") -> int:
    """The command's own, or 2 for an error, or 130 when it is interrupted."""
    try:
        return command()
    except (BenchError, OSError) as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        note(f"Interrupted. {how_to_resume}".strip())
        return 130


def tail(log: str, lines: int = 15) -> str:
    return "\n".join(line[:300] for line in log.strip().splitlines()[-lines:])
