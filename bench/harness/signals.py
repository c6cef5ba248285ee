"""Turns every request to stop into a KeyboardInterrupt."""

import signal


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
