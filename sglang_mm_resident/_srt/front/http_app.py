"""The app that extra tokenizer workers serve: SGLang's, in a process that has our hooks.

They start afresh and import it by name. SGLang 0.5.23 loads no plugins in them.
"""

from sglang.srt.entrypoints.http_server import app
from sglang.srt.plugins import load_plugins

from sglang_mm_resident._srt.front import launch

__all__ = ["app"]

load_plugins()
launch.require_front_seams()
