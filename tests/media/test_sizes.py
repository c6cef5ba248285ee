"""Which frames are taken and how large they are, and what a request may change of that."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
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


def test_a_request_moves_freely_below_the_ceiling_and_an_operator_raises_it():
    front, page = Front("qwen2.5-vl"), (2800, 2800)
    assert front.image_size(page, max_pixels=280**2) == (280, 280)
    assert front.image_size((28, 28), min_pixels=280**2) == (280, 280)
    assert front.image_size(page, max_pixels=2800**2) == front.image_size(page) == (980, 980)
    assert Front("qwen2.5-vl", max_pixels=2800**2).image_size(page) == page
    assert len(Front("qwen2.5-vl", max_frames=2000).even_clip(HD, 2000, 2).taken) == 2000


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
