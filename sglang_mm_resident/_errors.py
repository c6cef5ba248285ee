"""The errors that stop a launch, and that refuse a request."""

from importlib.metadata import version

SUPPORTED_SGLANG = ("0.5.23", "1.0.1")


class LaunchError(RuntimeError):
    """A hook did not take hold, or a kernel disagreed with its twin on the real device."""


class Refusal(ValueError):
    """SGLang answers a ValueError with a 400 and its message."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def not_installed(*causes: str) -> LaunchError:
    return LaunchError(
        f"sglang-mm-resident cannot hook into SGLang {version('sglang')}: {'; '.join(causes)}. "
        f"Supported SGLang versions: {', '.join(SUPPORTED_SGLANG)}."
    )
