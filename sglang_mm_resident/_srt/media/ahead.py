"""Starts the tower on a step's media before the host has prepared that step.

By then the scheduler has matched each prefix and cut each chunk. So this encodes just what the
step itself would, and the device works while the host builds the batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel, get_schedule

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.media import scheduler
from sglang_mm_resident._srt.media.encoder import pieces_of
from sglang_mm_resident._srt.media.item import is_ours
from sglang_mm_resident._srt.seams import Seam

_AHEAD = status.Counter("media.ahead.tokens", "Tokens encoded before their step was prepared")
# These give a layer its adapter or its stream only within a step. 1.0.1 has no pdmux.
_CONFLICTING_FLAGS = ("enable_lora", "lora_paths", "enable_pdmux")

_runner: Any = None


def seams() -> list[Seam]:
    return [Seam("sglang.srt.managers.schedule_batch.ScheduleBatch.prepare_for_extend", _start)]


def prepare(runner: Any) -> None:
    global _runner
    if runner.is_draft_worker or scheduler.encoder is None:
        return
    if status.decide("media.ahead", why_not(runner.server_args), log=False):
        _runner = runner
        _AHEAD.add(0)


def why_not(server_args: Any) -> str | None:
    if get_parallel().tp_size > 1 or get_parallel().pp_size > 1:
        return "ranks share the model"
    for name in _CONFLICTING_FLAGS:
        if getattr(server_args, name, None):
            return f"--{name.replace('_', '-')} is set"
    return None


def _start(original: Callable[..., None], batch: Any) -> None:
    if _runner is not None:
        _encode(_runner, batch.reqs)
    original(batch)


def _encode(runner: Any, reqs: list[Any]) -> None:
    assert scheduler.encoder is not None
    pieces = [
        piece
        for req in reqs
        if req.multimodal_inputs is not None
        for item in filter(is_ours, req.multimodal_inputs.mm_items)
        for piece in pieces_of(item, req.prefix_len, req.extend_end)
    ]
    if not pieces:
        return
    device = torch.device(runner.device)
    # The tower's graphs share their buffers, so it must run on the stream that the step will.
    streams = torch.get_device_module(device)
    stream = current = streams.current_stream()
    if not get_schedule().disable_overlap_schedule:
        stream = runner.forward_stream
        stream.wait_stream(current)  # for a weight update
    with streams.stream(stream):
        for video in (False, True):
            if some := [piece for piece in pieces if piece.item.is_video() == video]:
                tower = runner.model.get_video_feature if video else runner.model.get_image_feature
                _AHEAD.add(scheduler.encoder.hold(tower, some, device))
