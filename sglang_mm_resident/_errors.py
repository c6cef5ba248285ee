"""The error that stops a launch."""


class LaunchError(RuntimeError):
    """A hook did not take hold, or a kernel disagreed with its twin on the real device."""
