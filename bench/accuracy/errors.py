"""What the command tells the user when something is wrong."""

import sys


class AccuracyError(Exception):
    """Ends the command with a message and no traceback."""


def note(message: str) -> None:
    print(message, file=sys.stderr)
