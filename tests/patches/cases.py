"""Runs each fault's case on stock SGLang, and prints which come out right."""

import asyncio
import contextlib
import copy
import io
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from PIL import ExifTags
from PIL import Image as pil
from sglang.srt.beam_search.batch_tail import append_beam_tail
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.mm_utils import extend_mrope_positions_for_retracted_request
from sglang.srt.mem_cache.multimodal_cache import EmbeddingResult

from bench.harness.judge import Judge
from bench.harness.prompts import Prompt, Video
from sglang_mm_resident._srt import compat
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


def video_patch_size(rig, judge):
    """With Qwen3-VL's patches, a clip that fits them reaches Transformers untouched."""
    processor, clip = rig.scheduler._mm_processor, Video(192, 96)
    request = GenerateReqInput(text=Prompt(clip).text(), video_data=[clip.url()])
    with (
        mock.patch.object(processor._processor.video_processor, "patch_size", 16),
        mock.patch.object(processor, "video_config", {"min_pixels": 1}),
        mock.patch.object(processor, "process_and_combine_mm_data_async") as combine,
        contextlib.suppress(ValueError),  # it stops at the mock's empty reply
    ):
        asyncio.run(processor.process_mm_data_async(None, request.text, request))
    return combine.call_args.args[0].videos[0].shape[-2:] == (96, 192)


def embedding_flush(rig, judge):
    mm_schedule.embedding_cache.set(1, EmbeddingResult(embedding=torch.ones(4)))
    assert rig.scheduler.flush_cache()
    return not mm_schedule.embedding_cache.has(1)


def image_identity(rig, judge):
    items = [
        compat.MultimodalDataItem(
            modality=compat.Modality.IMAGE,
            feature=torch.zeros(72, 1176),
            model_specific_data={"image_grid_thw": torch.tensor([grid])},
        )
        for grid in ([1, 6, 12], [1, 12, 6])
    ]
    for item in items:
        item.set_pad_value()
    return items[0].pad_value != items[1].pad_value


def exif_orientation(rig, judge):
    from sglang.srt.utils import load_image

    exif = pil.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pil.new("RGB", (60, 30)).save(file := io.BytesIO(), "JPEG", exif=exif)
    return load_image(file.getvalue())[0].size == (30, 60)


def empty_text(rig, judge):
    try:
        GenerateReqInput(text="").normalize_batch_and_arguments()
    except ValueError as error:
        return "empty" in str(error)
    return False


if __name__ == "__main__":
    model, *names = sys.argv[1:]
    rig, judge, results = Rig(model, ["--device", "cpu"]), Judge(model), {}
    assert "sglang_mm_resident" not in type(rig.runner).__module__
    with torch.no_grad():
        for name in names:
            rig.clear()
            results[name] = globals()[name.replace("-", "_")](rig, judge)
    print(json.dumps(results))
