"""The front's rules for a tiny checkpoint, beside the judge of that checkpoint."""

import base64
import functools
import tempfile
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import numpy as np
import torch

from bench.harness import checkpoint
from bench.harness.judge import Judge
from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._vision import clips, files
from sglang_mm_resident._vision.prompt import Composer
from sglang_mm_resident._vision.recipe import Recipe
from sglang_mm_resident.kernels._patchify import patchify_twin


@functools.cache
def judge_of(family):
    with tempfile.TemporaryDirectory() as directory:
        return Judge(checkpoint.build(Path(directory), family))


class Front:
    """`settings` are the operator's, for both modalities."""

    def __init__(self, family, **settings):
        self.judge, self._settings = judge_of(family), settings
        self.config, self.tokenizer = self.judge.model.config, self.judge.processor.tokenizer
        self.composer = Composer(self.config, self.tokenizer)

    def recipe(self, modality):
        family = FAMILIES[self.config.model_type]
        return Recipe.of(modality, family, self.judge.processor, self._settings)

    def asking(self, modality, request):
        recipe = self.recipe(modality)
        return recipe, recipe.options(request)

    def image_size(self, size, /, **request):
        recipe, asked = self.asking("image", request)
        return recipe.size(size, 1, asked)

    def image(self, image):
        recipe = self.recipe("image")
        data = base64.b64decode(image.url().partition(",")[2])
        return _media(recipe, files.open_image(data, recipe, recipe.defaults))

    def clip(self, size, times, duration, frames=None, /, **request):
        """A clip as its decoder describes it. Without `frames`, its pixels are never made."""
        recipe, asked = self.asking("video", request)
        taken = []

        def decode(indices, resize, stop):
            taken.extend(indices)
            if frames is not None:
                return resize(frames[indices])
            return np.broadcast_to(np.uint8(0), (len(indices), *resize.keywords["size"], 3))

        clip = SimpleNamespace(
            size=size, times=times, duration=duration, peak_bytes=0, decode=decode
        )
        return _media(recipe, files.open_video(clip, recipe, asked), taken=taken)

    def recorded(self, data):
        recipe = self.recipe("video")
        return _media(recipe, files.open_video(clips.open_clip(data), recipe, recipe.defaults))

    def listed(self, frames, **request):
        recipe, asked = self.asking("video", request)
        return _media(recipe, files.open_frames(frames, recipe, asked))

    def even_clip(self, size, total, fps, frames=None, /, **request):
        return self.clip(size, np.arange(total) / fps, total / fps, frames, **request)

    def lay_out(self, prompt, media):
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        videos = sum(item.timing is not None for item in media)
        runs = self.composer.find_runs(ids, len(media) - videos, videos)
        return self.composer.compose(ids, runs, media)


def _media(recipe, header, **more):
    pixels = header.decode(Event())
    frames, height, width, _ = pixels.shape
    shape = -(-frames // recipe.spec.temporal), height // recipe.side, width // recipe.side
    assert header.tokens == np.prod(shape)
    return SimpleNamespace(
        recipe=recipe,
        timing=header.timing,
        pixels=pixels,
        shape=shape,
        tokens=header.tokens,
        **more,
    )


def patches(media):
    spec = media.recipe.spec
    for frames in torch.from_numpy(media.pixels).split(spec.temporal):
        out = torch.empty(frames[0].numel() // 3 // spec.patch**2, spec.width)
        patchify_twin(frames, out, spec)
        yield out
