"""Reads a user's JSON file, with errors that name it."""

import json
from pathlib import Path
from typing import Any

from ..errors import BenchError


def read_json(path: Path, if_malformed: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} {if_malformed}: {error}") from error
