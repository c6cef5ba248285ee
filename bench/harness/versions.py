"""`make test` installs SGLang 1.0.1 beside 0.5.23; a subprocess selects it through its path."""

import sys
from pathlib import Path

NEWEST_VERSION = "1.0.1"
NEWEST_PATH = Path(sys.prefix) / f"sglang-{NEWEST_VERSION}"
NEWEST_ENV = {"PYTHONPATH": str(NEWEST_PATH)}
