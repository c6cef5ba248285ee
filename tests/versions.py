"""`make test` installs SGLang 0.5.23 beside 1.0.1; a subprocess selects it through its path."""

import sys
from pathlib import Path

NEWEST_VERSION, OLDEST_VERSION = "1.0.1", "0.5.23"
OLDEST_PATH = Path(sys.prefix) / f"sglang-{OLDEST_VERSION}"
OLDEST_ENV = {"PYTHONPATH": str(OLDEST_PATH)}
