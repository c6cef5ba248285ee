"""The workloads."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt


class Workload(BaseModel, frozen=True):
    """A preset, with the user's changes."""

    preset: str
    name: str = ""
    prompts: PositiveInt  # conversations, where there are several turns or questions
    concurrency: PositiveInt | None
    source: Literal["generated", "sharegpt", "replay"] = "generated"
    turns: PositiveInt = 1
    questions: PositiveInt = 1  # sent at once, after the same media
    samples: PositiveInt = 1  # a request's `n`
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
        return self.prompts * self.turns * self.questions

    @property
    def shares_prefix(self) -> bool:
        return self.questions * self.samples > 1

    @property
    def paced(self) -> bool:
        return bool(self.rate or self.share)

    def but(self, **changes: object) -> "Workload":
        return self.model_copy(update=changes)


_PAGE: dict[str, Any] = {"images": 1, "size": (1654, 2339)}  # A4 at 200 dpi
_ALL = (
    Workload(preset="image-720p", prompts=512, concurrency=32, images=1, output_tokens=256),
    Workload(preset="short", prompts=256, concurrency=32, images=1, output_tokens=8),
    Workload(preset="chat", prompts=16, concurrency=4, turns=6, images=1, output_tokens=16),
    Workload(preset="single", prompts=32, concurrency=1, images=1, output_tokens=16),
    Workload(preset="pages", prompts=64, concurrency=8, output_tokens=64, **_PAGE),
    Workload(preset="fanout", prompts=2, concurrency=1, questions=32, output_tokens=128, **_PAGE),
    Workload(preset="album", prompts=2, concurrency=1, questions=32, images=12, output_tokens=256),
    Workload(preset="rollouts", prompts=4, concurrency=2, samples=16, output_tokens=128, **_PAGE),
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
