"""How this server turns frames into pixels: its family's sizes, and one resize."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as vision
from transformers.image_processing_backends import TorchvisionBackend

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._families.family import Clips, Family, Fit, Size, Sizing
from sglang_mm_resident._families.qwen import fit_area
from sglang_mm_resident._vision.options import UNBOUNDED, Options, configured, layered, parsed
from sglang_mm_resident.kernels._patchify import PatchSpec

# What a request may raise an image or a frame to, unless the operator sets a limit.
MOST_ASKED = 4096 * 4096


@dataclass(frozen=True)
class Recipe:
    modality: str
    spec: PatchSpec
    defaults: Options
    most: Options  # with the operator's limits, and none of the checkpoint's
    sizing: Sizing
    clips: Clips | None  # None for images
    processor: Any
    pillow: bool  # Pillow's bicubic filter and torch's round some values apart

    @classmethod
    def of(cls, modality: str, family: Family, processor: Any, settings: Any) -> "Recipe":
        """From Transformers' processor for the checkpoint, and the operator's settings."""
        part = getattr(processor, f"{modality}_processor")
        mean, std = (
            tuple((torch.tensor(values) * (1.0 / part.rescale_factor)).tolist())
            for values in (part.image_mean, part.image_std)
        )
        sizes = part.patch_size, part.merge_size, part.temporal_patch_size
        spec = PatchSpec(*sizes, mean, std, family.raster)
        clips = family.clips if modality == "video" else None
        sizing = clips.sizing if clips else family.images
        others: dict[str, Any] = clips.defaults(processor) if clips else {}
        own = Options(*sizing.edges(part), **others)
        side = spec.patch * spec.merge
        given = (clips.limits() if clips else {}) | parsed(settings, modality, side)
        pillow = not isinstance(part, TorchvisionBackend)
        return cls(modality, spec, *configured(own, given, side), sizing, clips, processor, pillow)

    @property
    def side(self) -> int:
        """The pixels along one token."""
        return self.spec.patch * self.spec.merge

    def options(self, *layers: Any) -> Options:
        """Under those that a request gives, of which the last wins."""
        asked = (parsed(layer, self.modality, self.side) for layer in layers if layer)
        return layered(self.defaults, self.most, [self._room(given) | given for given in asked])

    def size(self, stored: Size, frames: int, options: Options) -> Size:
        """Of an image, or of each of a clip's `frames`."""
        frames += -frames % self.spec.temporal
        size = self._size(stored, frames, options)
        if options == self.defaults:
            return size
        edge = self.most.longest_edge / self._summed(frames)
        most = min(edge, self._frame_budget(frames, self.most))
        if math.prod(size) <= math.prod(self._size(stored, frames, self.defaults)):
            return size
        # A floor is met by rounding up, and outranks a clip's total. A request's must not use
        # either to pass the operator's limit.
        if math.prod(size) > most:
            size = fit_area(self._fit(size, frames, 1, most))
        by_operator = min(self.most.longest_edge, self.most.max_pixels or UNBOUNDED) < UNBOUNDED
        if math.prod(size) > MOST_ASKED and not by_operator:
            raise Refusal(
                "limit",
                f"its options ask for {size[1]} x {size[0]} pixels. Lower min_pixels or "
                f"max_pixels: the limit is {MOST_ASKED:,}, unless --mm-process-config sets one.",
            )
        return size

    def resize(self, frames: np.ndarray, size: Size) -> np.ndarray:
        """A `Resize`. With its channels last, torch resizes it with no copy."""
        if self.pillow:
            mode, bicubic = "RGBX"[: frames.shape[3]], Image.Resampling.BICUBIC
            stills = (
                Image.frombuffer(mode, frame.shape[1::-1], frame, "raw", mode, 0, 1)
                for frame in np.ascontiguousarray(frames)
            )
            return np.stack([np.asarray(still.resize(size[::-1], bicubic)) for still in stills])
        planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
        planes = vision.resize(planes, list(size), vision.InterpolationMode.BICUBIC, antialias=True)
        return np.ascontiguousarray(planes.permute(0, 2, 3, 1).numpy())

    def _room(self, given: dict[str, Any]) -> dict[str, Any]:
        """A clip has several limits. One that a request raises lifts those that would undo it."""
        if "resized_height" in given:
            return dict.fromkeys(("longest_edge", "max_pixels", "total_pixels"), UNBOUNDED)
        if self.sizing.sums_frames:
            edge = given.get("total_pixels", 0) * self.spec.temporal
        else:
            edge = max(given.get("max_pixels", 0), given.get("min_pixels", 0))
        return {"longest_edge": edge} if edge > self.defaults.longest_edge else {}

    def _size(self, size: Size, frames: int, options: Options) -> Size:
        """A frame's own bounds come first, and the checkpoint's rule last."""
        least, most = options.min_pixels or 1, self._frame_budget(frames, options)
        if options.resized_height and options.resized_width:
            size, least = (options.resized_height, options.resized_width), 4 * self.side**2
        if least > 1 or most < math.inf:
            size = fit_area(self._fit(size, frames, min(least, most), most))
        if options.max_pixels and math.prod(size) > options.max_pixels:  # a floor rounded up
            size = fit_area(self._fit(size, frames, 1, options.max_pixels))
        attainable = options.shortest_edge <= most * self._summed(frames)
        least = options.shortest_edge if attainable else 1
        return self.sizing.rule(self._fit(size, frames, least, options.longest_edge))

    def _frame_budget(self, frames: int, options: Options) -> float:
        share = (options.total_pixels or math.inf) / frames * self.spec.temporal
        share = max(share, int(1.05 * (options.min_pixels or 1)))
        return min(options.max_pixels or math.inf, share)

    def _summed(self, frames: int) -> int:
        return frames if self.sizing.sums_frames else 1

    def _fit(self, size: Size, frames: int, least: float, most: float) -> Fit:
        return Fit(size, self.side, least, most, frames, self.spec.temporal)
