"""How the command reports a fault, and how it stops."""

import signal
import sys


class ServingError(Exception):
    """Ends the command with a message and no traceback."""


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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
