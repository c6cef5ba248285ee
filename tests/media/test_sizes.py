"""Which frames are taken and how large they are, and what a request may change of that."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as pil
from qwen_vl_utils import vision_process as loader
from transformers.video_utils import VideoMetadata

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision.files import timeline
from tests.media.fronts import Front

HD = (720, 1280)
ROOMY = {"size": {"longest_edge": 2**40}}
sizes = st.tuples(st.integers(60, 2200), st.integers(60, 4000))
rates = st.sampled_from([0.5, 1, 15, 24000 / 1001, 25, 30, 60])


def loaded(size, total, fps, patch, /, **options):
    """The frames that Qwen's loader takes, and their size."""
    read = torch.empty(total, 3, *size, device="meta"), None, {"video_fps": fps}
    with (
        mock.patch.object(loader, "get_video_reader_backend", return_value="torchvision"),
        mock.patch.object(loader.io, "read_video", return_value=read, create=True),
        mock.patch.object(loader.transforms.functional, "resize") as resize,
    ):
        _, found = loader.fetch_video({"video": "", **options}, patch, return_video_metadata=True)
    return found["frames_indices"].tolist(), tuple(resize.call_args.args[1])


@pytest.mark.parametrize(("family", "patch"), [("qwen2.5-vl", 14), ("qwen3-vl", 16)])
@given(
    size=sizes,
    total=st.integers(6, 400) | st.integers(6, 40_000),
    fps=rates,
    asked=st.sampled_from(
        [
            {},
            {"fps": 0.3},
            {"fps": 5, "max_frames": 33},
            {"nframes": 5},
            {"min_frames": 7},
            {"max_pixels": 200_000},
            {"min_pixels": 5000, "total_pixels": 3_000_000},
            {"resized_height": 280, "resized_width": 420},
        ]
    ),
)
def test_frames_and_sizes_are_those_of_qwens_loader(family, patch, size, total, fps, asked):
    clip = Front(family, **ROOMY).even_clip(size, total, fps, **asked)
    assert (clip.taken, clip.pixels.shape[1:3]) == loaded(size, total, fps, patch, **asked)


@pytest.mark.parametrize("family", ["glm4v", "glm4v-moe"])
@settings(max_examples=30)
@given(total=st.integers(2, 400) | st.integers(2, 20_000), fps=rates)
def test_glms_frames_are_those_of_its_checkpoints_sampler(family, total, fps):
    front, clip = Front(family), VideoMetadata(total, fps, duration=total / fps)
    right = front.judge.processor.video_processor.sample_frames(clip).tolist()
    assert front.even_clip(HD, total, fps).taken == right


def test_a_small_frame_is_enlarged():
    assert Front("qwen2.5-vl").even_clip((240, 320), 60, 30).shape == (2, 10, 14)


@pytest.mark.parametrize("asked", [{}, {"min_pixels": 131_072}])
def test_the_checkpoints_budget_for_a_clip_outranks_a_floor(asked):
    front = Front("qwen3-vl", size={"longest_edge": 25_165_824})
    assert front.even_clip(HD, 768, 2, **asked).tokens == 10_752


def test_times_rounded_to_milliseconds_are_an_even_rate():
    assert timeline(np.round(np.arange(90) / 30, 3), 3).tolist() == [*range(90)]


@given(gaps=st.lists(st.sampled_from([0.04, 0.5, 1, 7]), min_size=2, max_size=9))
def test_an_uneven_clip_gives_the_frames_of_its_even_export(gaps):
    starts, duration = np.cumsum([0, *gaps[:-1]]), sum(gaps)
    shown = timeline(starts, duration)
    assert set(shown) == set(range(len(gaps)))
    for tick, frame in enumerate(shown):
        moment, slack = tick * duration / len(shown), duration / len(shown) / 2
        assert starts[frame] - slack <= moment <= starts[frame] + gaps[frame] + slack


@pytest.mark.parametrize("family", ["qwen2.5-vl", "glm4v", "paddleocr-vl"])
@pytest.mark.parametrize(
    "asked",
    [
        {"min_pixels": 170_000_000},
        {"min_pixels": 999_999},
        {"max_pixels": 170_000_000},
        {"size": {"shortest_edge": 10**8, "longest_edge": 10**9}},
    ],
)
def test_a_request_cannot_pass_the_servers_megapixel(family, asked):
    front = Front(family, max_pixels=10**6)
    for size in ((30, 40), (3000, 4000)):
        assert math.prod(front.image_size(size, **asked)) <= 10**6


def test_a_checkpoints_limit_is_a_default_and_an_operators_a_ceiling():
    front, page = Front("qwen2.5-vl"), (2800, 2800)
    assert front.image_size(page) == (980, 980)
    assert front.image_size(page, max_pixels=280**2) == (280, 280)
    assert front.image_size((28, 28), min_pixels=1400**2) == (1400, 1400)
    assert front.image_size(page, max_pixels=10**12) == page
    assert Front("qwen2.5-vl", max_pixels=2800**2).image_size(page) == page
    assert Front("qwen2.5-vl", max_pixels=1400**2).image_size(page, max_pixels=10**7)[0] == 1400
    assert Front("qwen2.5-vl", min_pixels=1400**2).image_size(page, max_pixels=10**7) == page
    assert len(Front("qwen2.5-vl", max_frames=2000).even_clip(HD, 2000, 2).taken) == 2000
    assert len(front.even_clip(HD, 2000, 2, nframes=1000).taken) == 1000


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "glm-ocr", "paddleocr-vl"])
def test_a_raised_limit_gives_the_size_of_the_checkpoints_own_processor(family):
    front, size = Front(family), {"shortest_edge": 112_896, "longest_edge": 1_605_632}
    own = front.judge.processor.image_processor
    ((_, *grid),) = own(pil.new("RGB", (1654, 2339)), size=size)["image_grid_thw"].tolist()
    raised = front.image_size((2339, 1654), min_pixels=112_896, max_pixels=1_605_632)
    assert raised == tuple(own.patch_size * n for n in grid) != front.image_size((2339, 1654))


@pytest.mark.parametrize("family", ["qwen2.5-vl", "glm4v", "paddleocr-vl"])
def test_a_request_may_raise_a_limit_only_so_far(family):
    front, poster = Front(family), (5600, 5600)
    assert front.image_size((4060, 4060), max_pixels=10**9) == (4060, 4060)
    for size, asked in ((poster, {"max_pixels": 10**9}), ((56, 56), {"min_pixels": 10**8})):
        with pytest.raises(Refusal, match="max_pixels: the limit is 16,777,216"):
            front.image_size(size, **asked)
    allowed = Front(family, max_pixels=10**8)
    assert allowed.image_size((56, 56), min_pixels=5 * 10**7)[0] > 4096


@pytest.mark.parametrize(
    ("family", "asked", "size"),
    [
        ("qwen2.5-vl", {"max_pixels": 3_000_000}, (1092, 1932)),
        ("qwen3-vl", {"max_pixels": 3_000_000, "total_pixels": 10**8}, (1088, 1920)),
        ("glm4v", {"total_pixels": 10**8}, (1092, 1932)),
        ("qwen3-vl", {"resized_height": 1280, "resized_width": 1280}, (1280, 1280)),
    ],
)
def test_a_request_raises_a_clips_size(family, asked, size):
    assert Front(family).even_clip((1080, 1920), 8, 2, **asked).pixels.shape[1:3] == size


def test_an_operators_variable_is_a_ceiling(monkeypatch):
    monkeypatch.setenv("VIDEO_MAX_PIXELS", "1e6")
    assert Front("qwen2.5-vl").even_clip(HD, 8, 2, total_pixels=10**8).tokens * 28**2 <= 10**6


@pytest.mark.parametrize("family", ["glm4v", "glm4v-moe", "glm-ocr", "qwen2.5-vl"])
@pytest.mark.parametrize(
    ("asked", "shape"),
    [
        ({"fps": 1}, (2, 16, 16)),
        ({"fps": 2, "max_frames": 6}, (3, 16, 16)),
        ({"num_frames": 4, "max_tokens_per_frame": 16}, (2, 4, 4)),
        ({"fps": 1, "max_image_tokens": 288}, (2, 12, 12)),
        ({"fps": 1, "total_max_pixels": 288 * 28**2}, (2, 12, 12)),
    ],
)
def test_the_options_of_sglangs_schema(family, asked, shape):
    assert Front(family, **ROOMY).even_clip((448, 448), 40, 10, **asked).shape == shape


large = st.integers(1, 10**4) | st.integers(1, 10**12)
greedy = st.one_of(
    st.dictionaries(st.sampled_from(["min_pixels", "total_pixels", "min_frames", "fps"]), large),
    st.dictionaries(st.sampled_from(["max_pixels", "total_pixels", "max_frames", "fps"]), large),
    st.builds(lambda n: {"nframes": n, "size": {"shortest_edge": n, "longest_edge": n}}, large),
    st.builds(lambda n: {"resized_height": n, "resized_width": 2 * n}, large),
)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "glm4v"])
@settings(max_examples=60)
@given(size=sizes, total=st.integers(1, 3000), asked=greedy)
def test_no_request_passes_the_servers_limits_on_a_clip(family, size, total, asked):
    limits = {"max_frames": 16, "min_pixels": 9000, "max_pixels": 90_000, "total_pixels": 500_000}
    clip = Front(family, **limits).even_clip(size, total, 30, **asked)
    frames, height, width, _ = clip.pixels.shape
    assert frames <= 16 and height * width <= 90_000 and frames // 2 * height * width <= 500_000


@pytest.mark.parametrize("family", ["qwen2.5-vl", "glm4v"])
def test_an_operators_frame_count_and_size_are_ceilings(family):
    front = Front(family, nframes=4, resized_height=112, resized_width=168)
    for asked in ({}, {"fps": 30}, {"nframes": 64, "resized_height": 448, "resized_width": 672}):
        assert front.even_clip(HD, 300, 30, **asked).shape == (2, 4, 6)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"resized_height": 0.5, "resized_width": 56}, "resized_height must be a whole number"),
        ({"resized_width": 56}, "resized_height and resized_width together"),
        ({"resized_height": 1, "resized_width": 999}, "resized_width differ over 200-fold"),
        ({"min_pixels": 9000, "max_pixels": 8000}, r"min_pixels \(9000\) is above max_pixels"),
        ({"size": {"shortest_edge": 9, "longest_edge": 8}}, "shortest_edge .* above longest_edge"),
        ({"min_frames": 9, "max_frames": 8}, "min_frames .* above max_frames"),
        ({"max_pixels": 0.5}, "max_pixels counts pixels"),
        ({"fps": float("nan")}, "fps must be a positive number"),
        ({"nframes": True}, "nframes must be a positive number"),
        ({"fps": 1, "nframes": 2}, "fps or nframes, not both"),
        ({"size": 3}, "size must be an object"),
    ],
)
@pytest.mark.parametrize("modality", ["image", "video"])
def test_a_bad_option_is_named(modality, asked, cause):
    with pytest.raises(Refusal, match=cause):
        Front("qwen2.5-vl").asking(modality, asked)
