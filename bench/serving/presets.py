"""The workloads."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt


class Workload(BaseModel, frozen=True):
    """A preset, with the user's changes."""

    preset: str
    name: str = ""
    prompts: PositiveInt  # conversations, where there are several turns
    concurrency: PositiveInt | None
    source: Literal["generated", "sharegpt", "replay"] = "generated"
    turns: PositiveInt = 1
    text_tokens: NonNegativeInt = 31  # these three are what each turn adds
    images: NonNegativeInt = 0
    frames: NonNegativeInt = 0
    size: tuple[PositiveInt, PositiveInt] = (1280, 720)
    image_dir: str | None = None
    output_tokens: PositiveInt | None = None
    rate: PositiveFloat | None = None  # arrivals a second
    share: PositiveFloat | None = None  # the rate, as a share of what stock sustains

    @property
    def media(self) -> int:
        """Files that each turn adds."""
        return self.images + bool(self.frames)

    @property
    def requests(self) -> int:
        return self.prompts * self.turns

    @property
    def paced(self) -> bool:
        return bool(self.rate or self.share)

    def but(self, **changes: object) -> "Workload":
        return self.model_copy(update=changes)


_ALL = (
    Workload(preset="image-720p", prompts=512, concurrency=32, images=1, output_tokens=256),
    Workload(preset="short", prompts=256, concurrency=32, images=1, output_tokens=8),
    Workload(preset="chat", prompts=16, concurrency=4, turns=6, images=1, output_tokens=16),
    Workload(preset="single", prompts=32, concurrency=1, images=1, output_tokens=16),
    Workload(preset="text", prompts=256, concurrency=32, text_tokens=1200, output_tokens=256),
    # No Qwen model resizes these frames: each side is a multiple of both 28 and 32.
    Workload(
        preset="video", prompts=2, concurrency=1, frames=208, size=(896, 448), output_tokens=16
    ),
    Workload(preset="sharegpt", prompts=1000, concurrency=64, source="sharegpt"),
    Workload(preset="replay", prompts=1, concurrency=32, source="replay", output_tokens=256),
    Workload(
        preset="cpu",
        prompts=64,
        concurrency=32,
        text_tokens=0,
        images=1,
        size=(112, 112),
        output_tokens=64,
    ),
)
PRESETS = {each.preset: each.but(name=each.preset) for each in _ALL}
DEFAULT = "image-720p"
