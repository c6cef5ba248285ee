"""How this server turns frames into pixels: its family's sizes, and one resize."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as vision
from transformers.image_processing_backends import TorchvisionBackend

from sglang_mm_resident._families.family import Clips, Family, Fit, Size, Sizing
from sglang_mm_resident._families.qwen2_vl import fit_area
from sglang_mm_resident._vision.options import Options, configured
from sglang_mm_resident.kernels._patchify import PatchSpec


@dataclass(frozen=True)
class Recipe:
    modality: str
    spec: PatchSpec
    defaults: Options  # the server's, which are also the ceilings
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
        defaults = configured(own, modality, spec.patch * spec.merge, settings)
        pillow = not isinstance(part, TorchvisionBackend)
        return cls(modality, spec, defaults, sizing, clips, processor, pillow)

    @property
    def side(self) -> int:
        """The pixels along one token."""
        return self.spec.patch * self.spec.merge

    def size(self, stored: Size, frames: int, options: Options) -> Size:
        """Of an image, or of each of a clip's `frames`."""
        frames += -frames % self.spec.temporal
        size = self._size(stored, frames, options)
        # A floor is met by rounding up, and outranks a clip's total. A request's must not use
        # either to pass the server's limit.
        edge = self.defaults.longest_edge / self._summed(frames)
        most = min(edge, self._frame_budget(frames, self.defaults))
        if math.prod(size) > max(most, math.prod(self._size(stored, frames, self.defaults))):
            return fit_area(self._fit(size, frames, 1, most))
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
