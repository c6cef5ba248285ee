"""Pixels, tokens and positions of prompts, against the authors' rules and Transformers."""

import re

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as pil
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding

from bench.harness.prompts import Image, Prompt, Video
from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt.media import check
from tests.media.fronts import Front, patches
from tests.vision.recording import numbered, numbers, record

QWEN = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"]
OTHERS = ["glm4v", "glm4v-moe", "glm-ocr", "paddleocr-vl"]
BOTH = {"image": {}, "video": {}}
CLIP = Prompt(Video(1, 1)).text()

sides = st.integers(20, 130)
rates = st.sampled_from([0.25, 1, 2, 3, 7, 23.976, 30])
images = st.builds(Image, sides, sides, st.integers(0, 9))
clips = st.builds(Video, sides, sides, st.sampled_from([2, 6, 14]), rates)
parts = st.lists(st.one_of(st.text("ab <", max_size=5), images, clips), min_size=1, max_size=4)


def media_of(front, prompt):
    found = [front.image(image) for image in prompt.images]
    for clip in prompt.videos:
        shape = (clip.height, clip.width), clip.frames, clip.fps
        found.append(front.even_clip(*shape, np.stack(clip.pixels()), nframes=clip.frames))
    return found


@pytest.mark.parametrize("family", QWEN + OTHERS)
@settings(max_examples=6)
@given(parts=parts)
def test_any_prompt_is_laid_out_as_the_judge_has_it(family, parts):
    front = Front(family)
    if family == "paddleocr-vl":
        parts = [part for part in parts if not isinstance(part, Video)]
    prompt = Prompt(Image(60, 60), *parts)
    right, media = front.judge.encode(prompt), media_of(front, prompt)
    positions, expanded = front.judge.positions(right), right["input_ids"][0].tolist()
    for form in (front.judge.text(prompt), expanded):
        layout = front.lay_out(form, media)
        assert layout.ids == expanded
        assert layout.positions.tolist() == positions.tolist()
        assert len(layout.ids) + layout.delta == positions.max() + 1
    ours = torch.cat([rows for item in media for rows in patches(item)])
    names = [name for name in ("pixel_values", "pixel_values_videos") if name in right]
    assert torch.equal(ours, torch.cat([right[name].flatten(1) for name in names]))


@pytest.mark.parametrize("family", ["qwen3-vl", *OTHERS])
def test_the_judge_places_as_transformers_does_where_a_step_has_no_time(family):
    judge = Front(family).judge
    clip = "" if family == "paddleocr-vl" else Video(84, 56, 6)
    inputs = judge.encode(Prompt("a", Image(56, 112), "b", clip, Image(84, 56), "c"))
    right, _ = judge.model.model.get_rope_index(**inputs)
    assert torch.equal(judge.positions(inputs), right[:, 0])


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl"])
def test_two_clips_each_keep_their_own_rate_as_in_sglang(family):
    front = Front(family)
    prompt = Prompt("a", Video(56, 56, 40, 1), "b", Video(56, 84, 6, 3), "Which?")
    inputs, config = front.judge.encode(prompt), front.config
    right, _ = MRotaryEmbedding.get_rope_index(
        spatial_merge_size=2,
        image_token_id=config.image_token_id,
        video_token_id=config.video_token_id,
        vision_start_token_id=config.vision_start_token_id,
        model_type=config.model_type,
        tokens_per_second=getattr(config.vision_config, "tokens_per_second", None),
        input_ids=inputs["input_ids"],
        video_grid_thw=inputs["video_grid_thw"],
        second_per_grid_ts=inputs.get("second_per_grid_ts"),
    )
    assert torch.equal(front.judge.positions(inputs), right[:, 0])
    layout = front.lay_out(prompt.text(), media_of(front, prompt))
    assert layout.positions.tolist() == right[:, 0].tolist()


def test_a_question_comes_after_the_whole_of_a_minutes_clip(monkeypatch):
    monkeypatch.setattr(Front("qwen2.5-vl").config.vision_config, "tokens_per_second", 2)
    front = Front("qwen2.5-vl")
    layout = front.lay_out("fourteen chars" + CLIP + "?", [front.even_clip((720, 1280), 1800, 30)])
    assert layout.positions[:, -2].tolist() == [134] * 3


def test_an_uneven_clip_is_labelled_with_the_times_at_which_its_frames_are_shown():
    front, starts = Front("qwen3-vl"), [0, 0.5, 1, 8]
    recorded = front.recorded(record(numbered(4), times=starts))
    moments = np.array(recorded.timing.indices) / recorded.timing.fps
    shown = [sum(start <= moment + 1e-3 for start in starts) - 1 for moment in moments]
    assert numbers(recorded.pixels) == shown and set(shown) == {0, 1, 2, 3}
    clip = front.clip((64, 64), np.array(starts), 9)
    assert clip.taken == [0, 1, *[2] * 14, 3, 3]
    text = front.tokenizer.decode(front.lay_out(CLIP, [clip]).ids)
    assert text.startswith("<0.2 seconds><|vision_start|>")
    assert re.findall(r"<(\d)\.2 seconds>", text) == list("012345678")


@pytest.mark.parametrize("family", [*QWEN, "glm4v", "glm-ocr"])
@pytest.mark.parametrize("settings", [{}, {"nframes": 8}])
def test_a_clip_of_one_frame_fills_one_step(family, settings):
    front = Front(family, **settings)
    clip = front.recorded(record(numbered(2)[1:]))
    assert numbers(clip.pixels) == [1, 1]
    ((_, spans),) = front.lay_out(front.judge.text(Prompt(Video(1, 1))), [clip]).placed
    assert [last + 1 - first for first, last in spans] == [clip.tokens]


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "glm4v"])
@pytest.mark.parametrize("asked", [{}, {"fps": 0.5}])
def test_a_list_of_frames_is_the_clip_that_the_judge_makes_of_them(family, asked):
    front, clip = Front(family), Video(128, 64, 6, asked.get("fps", 2))
    right = front.judge.encode(prompt := Prompt(clip, "?"), frame_floor=1)
    media = front.listed(clip.pixels(), **asked)
    layout = front.lay_out(front.judge.text(prompt), [media])
    assert layout.ids == right["input_ids"][0].tolist()
    assert layout.positions.tolist() == front.judge.positions(right).tolist()
    assert torch.equal(torch.cat(list(patches(media))), right["pixel_values_videos"].flatten(1))


def test_a_list_keeps_every_frame_and_fits_each_into_the_first():
    frames = [pil.fromarray(frame) for frame in (*numbered(2, 56, 112), numbered(3, 112, 224)[2])]
    assert numbers(Front("qwen2.5-vl").listed(frames).pixels) == [0, 1, 2, 2]
    with pytest.raises(Refusal, match="frame 1: it is a PDF"):
        Front("qwen2.5-vl").listed([frames[0], b"%PDF-1.7"])


def test_a_refusal_spells_the_familys_own_placeholder():
    front = Front("glm4v")
    with pytest.raises(Refusal, match=r"has 0 image placeholder.*needs one <\|image\|>"):
        front.composer.find_runs(front.tokenizer.encode(Prompt(Image(1, 1)).text()), 1, 0)


@pytest.mark.parametrize("family", QWEN + OTHERS)
def test_each_familys_processor_passes_the_start_up_check(family):
    front = Front(family)
    taken = {"image"} if family == "paddleocr-vl" else BOTH.keys()
    assert check.recipes(front.judge.processor, BOTH, front.config).keys() == taken


def test_a_processor_that_resizes_with_pillow_is_followed(monkeypatch):
    """As PaddleOCR-VL's authors' does."""
    front, image = Front("paddleocr-vl"), Image(301, 217)
    by_torch, own = front.image(image).pixels, front.judge.processor.image_processor
    same = {name: getattr(own, name) for name in ("image_mean", "image_std")}
    pillow = transformers.PaddleOCRVLImageProcessorPil(size=dict(own.size), **same)
    monkeypatch.setattr(front.judge.processor, "image_processor", pillow)
    assert check.recipes(front.judge.processor, BOTH, front.config).keys() == {"image"}
    right = pillow(image.pixels(), return_tensors="pt")["pixel_values"].flatten(1)
    torch.testing.assert_close(next(patches(media := front.image(image))), right)
    assert not np.array_equal(media.pixels, by_torch)


@pytest.mark.parametrize(
    ("change", "settings"), [({"resample": 2}, {}), ({}, {"do_normalize": False})]
)
def test_a_processor_that_we_would_not_match_is_left_to_stock(
    monkeypatch, caplog, change, settings
):
    processor, config = (front := Front("qwen2.5-vl")).judge.processor, front.config
    for name, value in change.items():
        monkeypatch.setattr(processor.image_processor, name, value)
    assert check.recipes(processor, BOTH | {"image": settings}, config).keys() == {"video"}
    assert "every image is left to stock" in caplog.text


def test_a_processor_that_captions_steps_otherwise_is_left_to_stock(monkeypatch, caplog):
    processor, config = (front := Front("qwen3-vl")).judge.processor, front.config
    monkeypatch.setattr(type(processor), "_calculate_timestamps", lambda *_: [3.5])
    assert check.recipes(processor, BOTH, config).keys() == {"image"}
    assert "does not spell a step as <3.8 seconds>" in caplog.text
