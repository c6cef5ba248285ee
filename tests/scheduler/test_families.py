"""Each family's own position code, run on the whole history, judges what the pool gives."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding as Rope
from sglang.srt.multimodal.processors.glm_image import GlmImageProcessor

from sglang_mm_resident._srt import status
from tests.scheduler.formula import Grid

IMAGE, VIDEO, START, END = 250, 251, 252, 253
PROMPT = [1, 2, START, *[IMAGE] * 12, END, 3]
GRID = torch.tensor([[1, 6, 8]])
CONFIG = SimpleNamespace(
    image_token_id=IMAGE,
    im_patch_id=IMAGE,
    video_start_token_id=254,
    video_end_token_id=255,
    spatial_conv_size=2,
    temporal_conv_size=2,
    vision_config=SimpleNamespace(spatial_merge_size=2),
)


def qwen(model_type):
    audio = {"audio_token_id": 254, "audio_start_token_id": 255, "position_id_per_seconds": 13}
    return lambda ids: Rope.get_rope_index(
        2, IMAGE, VIDEO, START, model_type, 2, ids, GRID, **audio
    )


FAMILIES = {
    **{
        name: qwen(name)
        for name in (
            *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_omni_moe"),
            *("paddleocr_vl", "cosmos3_edge"),
        )
    },
    "glm4v": lambda ids: Rope.get_rope_index_glm4v(ids, CONFIG, GRID, None, torch.ones_like(ids)),
    "ernie45_vl": lambda ids: Rope.get_rope_index_ernie45(ids, CONFIG, GRID, None),
}


def serve(rig, prompt_len, table, delta, whole, new_tokens):
    req = rig.request(Grid(1, 1, prompt_len), new_tokens=new_tokens)
    req.multimodal_inputs.mrope_positions = table
    req.multimodal_inputs.mrope_position_delta = delta
    rig.expected[req.rid] = lambda index: tuple(whole[:, index].tolist())
    rig.submit(req)
    rig.step(), rig.step()
    rig.retract_all()
    rig.drain()
    return status.snapshot(0)


@pytest.mark.parametrize("family", FAMILIES)
def test_served_from_the_pool(rig, family):
    table, delta = FAMILIES[family](torch.tensor([PROMPT]))
    whole, _ = FAMILIES[family](torch.tensor([[*PROMPT, *[7] * 6]]))
    assert delta.item() == -8
    report = serve(rig, len(PROMPT), table.squeeze(1), delta, whole.squeeze(1), 6)
    assert (report["decode_steps"], report["stock_steps"]) == (4, 0)


def test_glm_image_decodes_on_stock_code(rig):
    processor = SimpleNamespace(IMAGE_START_TOKEN_ID=START, IMAGE_END_TOKEN_ID=END)
    table, delta = GlmImageProcessor._compute_glm_image_mrope_positions(
        processor, torch.tensor([1, 2, START]), torch.tensor([[1, 2, 3]])
    )
    assert table.shape[1] >= 3 + 6
    report = serve(rig, 3, table, delta, table, 6)
    assert (report["decode_steps"], report["stock_steps"]) == (0, 4)
