"""Runs each fault's case on stock SGLang, and prints which come out right."""

import asyncio
import copy
import json
import sys
from types import SimpleNamespace

import torch
from sglang.srt.beam_search.batch_tail import append_beam_tail
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.mm_utils import extend_mrope_positions_for_retracted_request

from bench.harness.judge import Judge
from bench.harness.prompts import Prompt, Video
from tests.scheduler import drafts, formula
from tests.scheduler.formula import Grid
from tests.scheduler.rig import Rig, media

PROMPTS = (3, Grid(1, 3, 3), 2), (3, Grid(1, 2, 2), 2)
VIDEO = Prompt("Clip:", Video(112, 84), "?")


def beam_deltas(rig, judge):
    batch = copy.copy(rig.decoding(*PROMPTS))
    batch.reqs = [copy.copy(req) for req in batch.reqs]
    for req, rows in zip(batch.reqs, torch.tensor([[1, 2], [3, 4]]), strict=True):
        req.beam_group = SimpleNamespace(
            member_rows=rows, member_rows_cpu=rows, num_member_rows=2, retired=False
        )
    append_beam_tail(batch)
    forward = copy.copy(rig.forwards[-1])
    forward.seq_lens, forward.seq_lens_cpu = batch.seq_lens, batch.seq_lens_cpu
    try:
        forward._compute_mrope_positions(rig.runner, batch)
    except RuntimeError as error:  # 1.0.1 takes the server down with this
        assert "must match the size" in str(error)
        return False
    first, second, *members = forward.mrope_positions[0].tolist()
    return members == [first, first, second, second]


def retraction_growth(rig, judge):
    req = rig.admit(*PROMPTS[0], new_tokens=20)
    for _ in range(2):
        rig.step(), rig.step(), rig.step()
        rig.retract_all()
    rig.step()
    return req.multimodal_inputs.mrope_positions.shape[1] <= req.seqlen


def retraction_after_image(rig, judge):
    parts = 4, Grid(1, 3, 3)
    table = extend_mrope_positions_for_retracted_request(media(parts).mrope_positions, 1)
    return tuple(table[:, 13].tolist()) == formula.position(parts, 13)


def ragged_verify(rig, judge):
    batch = rig.decoding(*PROMPTS)
    try:
        drafts.ragged_verify(rig, batch, [1, 5], padding=0)
    except AssertionError as error:
        assert "TARGET_VERIFY" in str(error)
        return False
    return True


def video_frame_attention(rig, judge):
    inputs = judge.encode(VIDEO)
    pixels, grid = inputs["pixel_values_videos"], inputs["video_grid_thw"]
    want = judge.model.model.visual(pixels, grid).pooler_output
    return torch.allclose(rig.runner.model.visual(pixels, grid), want, atol=1e-3)


def video_frame_rate(rig, judge):
    """A pair of frames lasts a second, so the next pair is `tokens_per_second` later."""
    request = GenerateReqInput(text=VIDEO.text(), video_data=[VIDEO.videos[0].url()])
    processing = rig.scheduler._mm_processor.process_mm_data_async(
        image_data=None, input_text=request.text, request_obj=request
    )
    times = asyncio.run(processing).mrope_positions[0]
    return (times[-3] - times[6]).item() == judge.model.config.vision_config.tokens_per_second


if __name__ == "__main__":
    model, *names = sys.argv[1:]
    rig, judge, results = Rig(model, ["--device", "cpu"]), Judge(model), {}
    assert "sglang_mm_resident" not in type(rig.runner).__module__
    with torch.no_grad():
        for name in names:
            rig.clear()
            results[name] = globals()[name.replace("-", "_")](rig, judge)
    print(json.dumps(results))
