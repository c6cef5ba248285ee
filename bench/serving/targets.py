"""What `--check` asks of a comparison."""

from collections.abc import Iterator

from ..targets import Target
from . import stats
from .guards import MIXED
from .presets import PRESETS, Workload
from .results import BASELINE, OURS, Results
from .stats import LONGEST_GAP, MEAN_TTFT, THROUGHPUT

_NO_LOSS = 0.97  # Rounds of equal servers differ by about this much.
_LONGEST_GAP_MS = 60
_LONG_CLIP_TOKENS = 40_000
_BY_TTFT = ("chat", "single", "video")
# Ours over stock with its default flags: throughput, or mean TTFT for the presets above.
_RATIOS = {
    ("1.0.1", "qwen2.5-vl-7b"): {
        "short": 1.4,
        "image-720p": 1.2,
        "chat": 0.4,
        "single": 0.65,
        "video": 0.6,
    },
    ("1.0.1", "qwen3-vl-8b"): {
        "short": 1.15,
        "image-720p": 1.05,
        "chat": 0.6,
        "single": 0.75,
        "video": 0.6,
    },
    ("0.5.23", "qwen2.5-vl-7b"): {"image-720p": 1.07},
    ("0.5.23", "qwen3-vl-8b"): {"image-720p": 1.07},
}


def no_loss(results: Results) -> bool:
    """Ours is measurably worse on no metric; a control finds no difference at all."""
    setup = results.setup
    estimates = [
        estimate
        for each in results.comparisons()
        if each.server is setup.servers[1]
        for estimate in stats.estimate(each.rounds)
    ]
    return bool(estimates) and not any(
        each.interval is None or (each.differs and (setup.control or each.gain < 1))
        for each in estimates
    )


def targets(results: Results) -> list[Target]:
    """They are set for the full-size shapes, on the presets as they come."""
    if not results.shape or results.setup.control:
        return []
    workloads = filter(_is_standard, results.setup.workloads)
    return [target for each in workloads for target in _of_workload(results, each)]


def _is_standard(workload: Workload) -> bool:
    preset = PRESETS.get(workload.preset)
    free = {"name", "prompts", "image_dir", "frames"}
    if workload.share == 0.8:
        free |= {"share", "concurrency"}
    return (
        preset is not None
        and preset.source == "generated"
        and workload.model_dump(exclude=free) == preset.model_dump(exclude=free)
    )


def _of_workload(results: Results, workload: Workload) -> Iterator[Target]:
    metric = MEAN_TTFT if workload.preset in _BY_TTFT else THROUGHPUT
    even = _NO_LOSS if metric.higher_is_better else 1 / _NO_LOSS

    def ratio(server: str, other: str, limit: float) -> Iterator[Target]:
        if rounds := results.rounds(workload, server, other):
            found = next(each for each in stats.estimate(rounds) if each.metric is metric)
            name = f"{workload.name}, {metric.name}, {server} / {other}"
            yield Target(name, found.ratio, limit, at_least=metric.higher_is_better)

    if ours := list(results.measured(workload, OURS).values()):
        short_clip = workload.frames and ours[0].image_tokens < _LONG_CLIP_TOKENS * workload.prompts
        limits = _RATIOS.get((ours[0].sglang, str(results.shape)), {})
        limit = even if workload.paced or short_clip else limits.get(workload.preset, even)
        yield from ratio(OURS, BASELINE, limit)
    for server in results.setup.servers[2:]:
        if server.stock and workload.media and not workload.paced:
            yield from ratio(OURS, server.name, 1)
        if (switch := server.env.get(MIXED)) and workload.preset == "image-720p":
            mixed, unmixed = (OURS, server.name) if switch == "0" else (server.name, OURS)
            yield from ratio(mixed, unmixed, even if workload.paced else 1)
            measured = list(results.measured(workload, mixed).values())
            if gap := stats.average(LONGEST_GAP, measured):
                name = f"{workload.name}, {LONGEST_GAP.name} in ms, {mixed}"
                yield Target(name, gap, _LONGEST_GAP_MS)
