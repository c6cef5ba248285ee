"""Our MRoPE kernel in the language model, alone or with the q/k norm and the KV write."""

from typing import Any

from sglang_mm_resident._srt.rotary import fusion, hooks
from sglang_mm_resident._srt.rotary.hooks import seams

__all__ = ["prepare", "seams"]


def prepare(runner: Any) -> None:
    hooks.prepare(runner)
    fusion.prepare(runner)
