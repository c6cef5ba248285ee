"""Fetches and checks the ShareGPT file before any server starts."""

import hashlib
import json
from pathlib import Path

from .. import inputs
from ..errors import BenchError

# The file that SGLang's load generator would download.
REPO = "anon8231489123/ShareGPT_Vicuna_unfiltered"
FILE = "ShareGPT_V3_unfiltered_cleaned_split.json"
_FORM = '{"conversations": [{"value": "a prompt"}, {"value": "its reply"}]}'


def prepare(source: Path | None, copy: Path, prompts: int) -> str:
    """Write the opening exchanges, all that the generator uses, to `copy`. Return their hash."""
    source = source or inputs.download(REPO, [FILE]) / FILE
    if not isinstance(entries := inputs.document(source, "is not one JSON list"), list):
        raise BenchError(f"{source} should be a JSON list of entries like {_FORM}")
    exchanges = []
    for number, entry in enumerate(entries, start=1):
        match isinstance(entry, dict) and entry.get("conversations", entry.get("conversation")):
            case [{"value": str(prompt)}, {"value": str(reply)}, *_]:
                exchanges.append({"conversations": [{"value": prompt}, {"value": reply}]})
            case [] | [{"value": str()}]:
                pass
            case _:
                raise BenchError(f"{source}: entry {number} is not of the form {_FORM}")
    if len(exchanges) < prompts:
        raise BenchError(
            f"{source} has {len(exchanges)} conversations with a reply, too few for {prompts} "
            "prompts. Lower --num-prompts."
        )
    copy.write_bytes(content := json.dumps(exchanges).encode("ascii"))
    return hashlib.sha256(content).hexdigest()
