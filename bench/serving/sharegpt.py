"""Fetches and checks the ShareGPT file before any server starts."""

import hashlib
import json
from pathlib import Path
from typing import Any

from .. import lines
from ..errors import BenchError

# The file that SGLang's load generator would download.
REPO = "anon8231489123/ShareGPT_Vicuna_unfiltered"
FILE = "ShareGPT_V3_unfiltered_cleaned_split.json"
_FORM = '{"conversations": [{"value": "a prompt"}, {"value": "its reply"}]}'


def prepare(source: Path | None, copy: Path, prompts: int) -> str:
    """Write the opening exchanges, all that the generator uses, to `copy`. Return their hash."""
    source = source or _download()
    exchanges = []
    for number, entry in enumerate(_entries(source), start=1):
        texts = _opening(entry)
        if texts is None:
            raise BenchError(f"{source}: entry {number} is not of the form {_FORM}")
        if len(texts) == 2:
            exchanges.append({"conversations": [{"value": text} for text in texts]})
    if len(exchanges) < prompts:
        raise BenchError(
            f"{source} has {len(exchanges)} conversations with a reply, too few for {prompts} "
            "prompts. Lower --num-prompts."
        )
    content = json.dumps(exchanges).encode("ascii")
    copy.write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def _download() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPO, FILE, repo_type="dataset"))
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise BenchError(
            f"cannot download {FILE} of {REPO}: {error}\nGive a local copy with --dataset-path."
        ) from error


def _entries(path: Path) -> list[Any]:
    entries = lines.document(path, "is not one JSON list of conversations")
    if not isinstance(entries, list):
        raise BenchError(f"{path} should be a JSON list of entries like {_FORM}")
    return entries


def _opening(entry: Any) -> list[str] | None:
    if not isinstance(entry, dict):
        return None
    turns = entry.get("conversations", entry.get("conversation"))
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns[:2]):
        return None
    texts = [turn.get("value") for turn in turns[:2]]
    return texts if all(isinstance(text, str) for text in texts) else None
