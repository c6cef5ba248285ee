"""The workloads."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from ..replay import ROUTE as CHAT

NATIVE = "/generate"
GREEDY = "greedy"
_ONE_STRING = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
# What each form adds to a chat request.
FORMS: dict[str, dict[str, Any]] = {
    GREEDY: {},
    "sampled": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
    "json": {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": _ONE_STRING},
        }
    },
    "logprobs": {"temperature": 1, "logprobs": True},
}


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
    largest: tuple[PositiveInt, PositiveInt] | None = None  # then `size` is the smallest
    text: bool = False  # the images show print, and not noise
    image_dir: str | None = None
    output_tokens: PositiveInt | None = None
    longest_output: PositiveInt | None = None  # then `output_tokens` is the shortest
    form: str = GREEDY
    stream: bool = True
    route: str = CHAT
    only: tuple[str, ...] = ()  # servers; none means all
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
    def fixed_length(self) -> bool:
        """A replayed request may stop where it likes, and a schema ends when it is complete."""
        return self.source != "replay" and self.form != "json"

    @property
    def paced(self) -> bool:
        return bool(self.rate or self.share)

    def but(self, **changes: object) -> "Workload":
        return self.model_copy(update=changes)


_PAGE: dict[str, Any] = {"images": 1, "size": (1654, 2339)}  # A4 at 200 dpi
_OCR: dict[str, Any] = {"text": True, "stream": False}
_VARIED: dict[str, Any] = {"images": 1, "output_tokens": 128, "longest_output": 384}
_ALL = (
    Workload(preset="image-720p", prompts=512, concurrency=32, images=1, output_tokens=256),
    Workload(preset="short", prompts=256, concurrency=32, images=1, output_tokens=8),
    Workload(preset="chat", prompts=16, concurrency=4, turns=6, images=1, output_tokens=16),
    Workload(preset="agent", prompts=16, concurrency=16, turns=8, images=1, output_tokens=32).but(
        text=True
    ),
    Workload(preset="single", prompts=4, concurrency=1, images=1, output_tokens=128),
    Workload(preset="varied", prompts=128, concurrency=32, **_VARIED),
    *(
        Workload(preset=form, form=form, prompts=96, concurrency=32, **_VARIED)
        for form in FORMS
        if form != GREEDY
    ),
    Workload(preset="crops", prompts=768, concurrency=128, images=1, **_OCR).but(
        size=(300, 40), largest=(1400, 400), output_tokens=16, longest_output=192
    ),
    Workload(preset="documents", prompts=64, concurrency=32, **_PAGE, **_OCR).but(
        output_tokens=512, longest_output=1024
    ),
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
PRESETS = {
    each.preset: each.but(name=each.preset, route=NATIVE if each.shares_prefix else CHAT)
    for each in _ALL
}
DEFAULT = "image-720p"
