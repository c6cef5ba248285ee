"""Benchmarks and checks. They use the package, never the reverse."""


def command(tool: str) -> str:
    """How the user ran it: from a checkout, or installed."""
    return f"python -m bench.{tool}" if __name__ == "bench" else f"sglang-mm-resident {tool}"
