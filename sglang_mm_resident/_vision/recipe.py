"""How this server turns frames into pixels: Transformers' sizes and its resize, done once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as vision
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl import video_processing_qwen3_vl as qwen3

from sglang_mm_resident._srt import compat
from sglang_mm_resident._vision.options import Options, layered
from sglang_mm_resident.kernels._patchify import PatchSpec

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class Recipe:
    modality: str
    spec: PatchSpec
    defaults: Options
    # Qwen3-VL's pixel budget is for the whole clip, and its prompt gives each step's time.
    timestamped: bool

    @classmethod
    def of(cls, modality: str, processor: Any, server_options: Any) -> "Recipe":
        """From one of Transformers' image or video processors."""
        mean, std = (
            tuple((torch.tensor(values) * (1.0 / processor.rescale_factor)).tolist())
            for values in (processor.image_mean, processor.image_std)
        )
        sizes = processor.patch_size, processor.merge_size, processor.temporal_patch_size
        own = Options(processor.size["shortest_edge"], processor.size["longest_edge"])
        timestamped = isinstance(processor, qwen3.Qwen3VLVideoProcessor)
        defaults = layered(own, modality, server_options)
        return cls(modality, PatchSpec(*sizes, mean, std), defaults, timestamped)

    @property
    def side(self) -> int:
        """The pixels along one token."""
        return self.spec.patch * self.spec.merge

    def image_size(self, size: Size, options: Options) -> Size:
        return smart_resize(*size, self.side, options.shortest_edge, options.longest_edge)

    def frame_size(self, size: Size, frames: int, options: Options) -> Size:
        """Transformers' size, brought within SGLang's budget for one frame."""
        if options.resized_height and options.resized_width:
            size = int(options.resized_height), int(options.resized_width)
        if self.timestamped:
            limits = options.shortest_edge, options.longest_edge
            chosen = qwen3.smart_resize(frames, *size, self.spec.temporal, self.side, *limits)
        else:
            chosen = self.image_size(size, options)
        stock = compat.qwen_video_rules()
        share = (options.total_pixels or stock.VIDEO_TOTAL_PIXELS) / frames * self.spec.temporal
        share = max(share, int(1.05 * (options.min_pixels or stock.VIDEO_MIN_PIXELS)))
        least = options.min_pixels or 0
        most = min(options.max_pixels or stock.VIDEO_MAX_PIXELS, share)
        if least <= chosen[0] * chosen[1] <= most:
            return chosen
        return smart_resize(*(size if size[0] * size[1] > most else chosen), self.side, least, most)


def resize(frames: np.ndarray, size: Size) -> np.ndarray:
    """(frames, height, width, 3) uint8. Kept in that order, torch resizes it with no copy."""
    planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
    resized = vision.resize(planes, list(size), vision.InterpolationMode.BICUBIC, antialias=True)
    return np.ascontiguousarray(resized.permute(0, 2, 3, 1).numpy())
