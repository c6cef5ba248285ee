"""How a command reports a fault, and how it is interrupted."""

import signal
import sys
from collections.abc import Callable
from subprocess import CalledProcessError


class BenchError(Exception):
    """Ends the command with a message and no traceback."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def exit_code(command: Callable[[], int], how_to_resume: str = "") -> int:
    """The command's own, or 2 for an error, or 130 when it is interrupted."""
    try:
        return command()
    except (BenchError, OSError, CalledProcessError) as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        note(f"Interrupted. {how_to_resume}".strip())
        return 130


def tail(log: str, lines: int = 15) -> str:
    return "\n".join(line[:300] for line in log.strip().splitlines()[-lines:])


def unwind_on_signals() -> None:
    """Servers run in their own sessions and would outlive us, so every stop must run `finally`."""
    stops = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    stops = [stop for stop in stops if signal.getsignal(stop) != signal.SIG_IGN]  # nohup

    def interrupt(*_: object) -> None:
        for stop in stops:  # a second signal would cut the clean-up short
            signal.signal(stop, lambda *_: None)
        raise KeyboardInterrupt

    for stop in stops:
        signal.signal(stop, interrupt)
