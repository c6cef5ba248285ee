"""GLM-4.1V, 4.5V, 4.6V and GLM-OCR. A clip's step is spelled as an image, then its time."""

from collections.abc import Sequence
from typing import Any

from sglang_mm_resident._families.family import Clips, Family, Fit, Size, Sizing, Tokens, spread


def _tokens(config: Any) -> Tokens:
    ends = config.image_start_token_id, config.image_end_token_id
    clip_ends = config.video_start_token_id, config.video_end_token_id
    return Tokens(config.image_token_id, config.video_token_id, *ends, clip_ends)


def _fit(fit: Fit) -> Size:
    from transformers.models.glm4v.image_processing_glm4v import smart_resize

    return smart_resize(fit.frames, *fit.size, fit.temporal, fit.side, fit.least, fit.most)


def _defaults(processor: Any) -> dict[str, float]:
    video = processor.video_processor
    # The most that either of GLM's samplers takes.
    return {"max_frames": max(640, int(video.max_duration * video.fps))}


def _sample(processor: Any, total: int, rate: float, options: Any) -> list[int]:
    """By the checkpoint's own sampler: 4.1V's takes a fixed rate, and 4.6V's follows the length."""
    from transformers import Glm4vVideoProcessor
    from transformers.video_utils import VideoMetadata

    if options.nframes:
        return spread(options.nframes, total)
    video = processor.video_processor
    clip = VideoMetadata(total_num_frames=total, fps=rate, duration=total / rate)
    if options.fps:  # which only 4.1V's heeds
        # Past twice the clip's rate it finds no more frames, but its work grows on.
        fps = min(options.fps, max(2 * rate, video.fps))
        taken = Glm4vVideoProcessor.sample_frames(video, clip, fps=fps).tolist()
    else:
        taken = video.sample_frames(clip).tolist()
    if len(taken) < (fewest := min(options.min_frames or 1, total)):
        return spread(fewest, total)
    return [taken[index] for index in spread(options.max_frames, len(taken))]


def _caption(processor: Any, times: Sequence[float]) -> str:
    return processor.replace_frame_token_id(times[0])


_SIZING = Sizing(_fit, sums_frames=True)
GLM4V = Family(_tokens, _SIZING, Clips(_SIZING, _defaults, _sample, _caption), needs_sglang_1=True)
