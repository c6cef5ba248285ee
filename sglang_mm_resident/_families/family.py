"""What a model family declares. `processor` is Transformers' for the checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Size = tuple[int, int]  # height, width


class Tokens(NamedTuple):
    image: int
    video: int
    start: int  # before an image, and before each captioned step of a clip
    end: int
    # Around a clip, in a family whose steps hold the image's placeholder.
    clip_ends: tuple[int, int] | None = None


class Fit(NamedTuple):
    """The question that a family's size rule answers."""

    size: Size
    side: int  # the pixels along one token
    least: float
    most: float
    frames: int  # an image is one step
    temporal: int  # the frames in a step


def qwen_tokens(config: Any) -> Tokens:
    ends = config.vision_start_token_id, config.vision_end_token_id
    return Tokens(config.image_token_id, config.video_token_id, *ends)


def size_edges(media_processor: Any) -> tuple[float, float]:
    return media_processor.size["shortest_edge"], media_processor.size["longest_edge"]


@dataclass(frozen=True)
class Sizing:
    """The rule of a checkpoint's image or video processor."""

    rule: Callable[[Fit], Size]
    # Its fewest and most pixels, and whether they are those of all frames together.
    edges: Callable[[Any], tuple[float, float]] = size_edges
    sums_frames: bool = False


@dataclass(frozen=True)
class Clips:
    sizing: Sizing
    # (processor) -> the default options
    defaults: Callable[[Any], dict[str, float]]
    # (processor, the clip's frames, its rate, options) -> the frames to take
    sample: Callable[[Any, int, float, Any], list[int]]
    # (processor, the times of a step's frames) -> the step as text, with one placeholder.
    # Without it, a clip is one run of placeholders.
    caption: Callable[[Any, Sequence[float]], str] | None = None
    # (config) -> positions a second. Without it, a step takes one position.
    pace: Callable[[Any], float] | None = None
    # () -> the options that an operator has set by variables
    limits: Callable[[], dict[str, float]] = dict


@dataclass(frozen=True)
class Family:
    tokens: Callable[[Any], Tokens]  # from the checkpoint's config
    images: Sizing
    clips: Clips | None
    raster: bool = False  # patches go row by row, and not by the blocks that are merged
    needs_sglang_1: bool = False


def spread(count: int, total: int) -> list[int]:
    """`count` of `total` indices, or all of them, evenly from the first to the last."""
    import torch

    return torch.linspace(0, total - 1, max(1, min(count, total))).round().long().tolist()
