"""The workloads, as flags of SGLang's load generator."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    traffic: tuple[str, ...]
    prompts: int
    concurrency: int
    rounds: int
    output_tokens: int | None = None
    images: bool = False
    moe: bool = False
    device: str | None = None


def _one_image(resolution: str, input_tokens: int) -> tuple[str, ...]:
    return (
        *("--dataset-name", "image", "--image-count", "1", "--image-resolution", resolution),
        *("--random-input-len", str(input_tokens), "--random-range-ratio", "1"),
    )


PRESETS = {
    "image-720p": Preset(
        _one_image("720p", input_tokens=31),
        prompts=512,
        concurrency=32,
        rounds=6,
        output_tokens=256,
        images=True,
    ),
    "sharegpt": Preset(
        ("--dataset-name", "sharegpt", "--sharegpt-context-len", "4096"),
        prompts=1000,
        concurrency=64,
        rounds=6,
        moe=True,
    ),
    # No random text: from a tiny vocabulary, it may draw a placeholder with no image behind it.
    "cpu": Preset(
        _one_image("112x112", input_tokens=0),
        prompts=64,
        concurrency=32,
        rounds=4,
        output_tokens=64,
        images=True,
        device="cpu",
    ),
}
DEFAULT = "image-720p"
