"""Pixels, tokens and positions of random prompts, against Transformers' processor and model."""

import asyncio
import functools
import io
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness import checkpoint
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt
from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt.media import check
from sglang_mm_resident._vision import files, options
from sglang_mm_resident._vision.library import Library, Media
from sglang_mm_resident._vision.prompt import Composer
from sglang_mm_resident._vision.recipe import resize
from sglang_mm_resident.kernels._patchify import patchify_twin
from tests.server.ffmpeg import Clip

sides = st.integers(20, 130)
rates = st.sampled_from([1, 2, 3, 7, 23.976, 30])
images = st.builds(Image, sides, sides, st.integers(0, 9))
clips = st.tuples(sides, sides, st.sampled_from([4, 6, 14]), rates)
parts = st.lists(st.one_of(st.text("ab <", max_size=5), images, clips), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    return functools.cache(
        lambda family: Judge(checkpoint.build(tmp_path_factory.mktemp("model"), family))
    )


@pytest.fixture(scope="module")
def recipes(judges):
    return functools.cache(
        lambda family: check.recipes(
            judges(family).processor, {"image": {}, "video": {}}, judges(family).model.config
        )
    )


def png(image):
    image.pixels().save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def media_of(part, recipes):
    if isinstance(part, Image):
        recipe = recipes["image"]
        frames, timing = files.open_image(png(part), recipe, recipe.defaults).decode(Event()), None
    else:
        recipe = recipes["video"]
        size = recipe.frame_size((part.height, part.width), part.frames, recipe.defaults)
        frames = resize(np.stack(part.pixels()), size)
        timing = files.Timing(tuple(range(part.frames)), part.frames, part.fps)
    return Media(b"", recipe, torch.from_numpy(frames), 0, timing)


def patches(media):
    spec = media.recipe.spec
    for frames in media.pixels.split(spec.temporal):
        patchify_twin(
            frames, out := torch.empty(frames[0].numel() // 3 // spec.patch**2, spec.width), spec
        )
        yield out


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
@settings(max_examples=30)
@given(parts=parts)
def test_any_prompt_is_laid_out_as_in_transformers(judges, recipes, family, parts):
    prompt = Prompt(Image(60, 60), *(Clip(*p) if isinstance(p, tuple) else p for p in parts))
    judge, tokenizer = judges(family), judges(family).processor.tokenizer
    right = judge.encode(prompt)
    positions, _ = judge.model.model.get_rope_index(**right)
    media = [media_of(part, recipes(family)) for part in (*prompt.images, *prompt.videos)]
    composer = Composer(judge.model.config, tokenizer)
    for ids in (tokenizer.encode(prompt.text()), right["input_ids"][0].tolist()):
        runs = composer.find_runs(ids, len(prompt.images), len(prompt.videos))
        layout = composer.compose(ids, runs, media)
        assert layout.ids == right["input_ids"][0].tolist()
        assert layout.positions.tolist() == positions[:, 0].tolist()
        assert len(layout.ids) + layout.delta == positions[0, 0, -1] + 1
    ours = torch.cat([rows for item in media for rows in patches(item)])
    names = [name for name in ("pixel_values", "pixel_values_videos") if name in right]
    assert torch.equal(ours, torch.cat([right[name] for name in names]))


def test_a_large_frame_keeps_to_sglangs_budget(recipes):
    recipe = recipes("qwen2.5-vl")["video"]
    assert recipe.frame_size((1080, 1920), 8, recipe.defaults) == (560, 1008)
    asked = options.layered(recipe.defaults, "video", {"min_pixels": 128 * 28 * 28})
    assert recipe.frame_size((84, 112), 8, asked) == (280, 392)


@pytest.mark.parametrize(
    ("change", "settings"), [({"resample": 2}, {}), ({}, {"do_normalize": False})]
)
def test_a_processor_that_we_would_not_match_is_left_to_stock(
    judges, monkeypatch, caplog, change, settings
):
    processor = judges("qwen2.5-vl").processor
    for name, value in change.items():
        monkeypatch.setattr(processor.image_processor, name, value)
    assert check.recipes(
        processor, {"image": settings, "video": {}}, judges("qwen2.5-vl").model.config
    ).keys() == {"video"}
    assert "every image is left to stock" in caplog.text


def test_the_library_decodes_once_within_its_budget_and_checks_a_claimed_hash(recipes):
    recipe, sources = recipes("qwen2.5-vl")["image"], [png(Image(56, 56, n)) for n in range(3)]
    library = Library(2 * 56 * 56 * 3, ThreadPoolExecutor(2))

    def identify(source, claimed=None):
        return library.identify("image", source, recipe, recipe.defaults, claimed)

    async def load(*found):
        return await asyncio.gather(*map(library.load, found))

    first, second, *_ = asyncio.run(load(identify(sources[0]), identify(sources[0])))
    assert first is second
    for source in sources[1:]:
        asyncio.run(load(identify(source)))
    assert [isinstance(identify(source), Media) for source in sources] == [False, True, True]
    with pytest.raises(Refusal, match="its hash is sha256:"):
        identify(sources[1], "sha256:" + 64 * "0")
    library.shared.close()
