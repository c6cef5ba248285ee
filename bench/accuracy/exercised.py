"""Which of our paths a run took, from the server's counters. It proves nothing of the others."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..features import at

# Each feature's counters, what they count, and how a run gets there.
_PATHS = {
    "media": (["media.decoded"], "files decoded", "send images or clips"),
    "mixed": (
        ["mixed.replayed_steps", "mixed.eager_steps", "mixed.unmixed_steps"],
        "mixed steps",
        "send more requests than --concurrency, with replies of several lengths",
    ),
    "runs": (["runs.steps"], "decode steps within runs", "ask for longer replies"),
    "shared": (["shared.followers"], "requests that shared a prefill", "use `replay --probes`"),
    "shared.decode": (
        ["shared.decode.steps", "shared.mixed.steps"],
        "steps that read a prefix once",
        "ask many questions about one large image",
    ),
}


def growth(before: dict[str, Any], after: dict[str, Any]) -> dict[str, int]:
    """Empty if nothing grew, as when every reply was saved already."""

    def grown(*counters: str) -> int:
        return sum((at(after, name) or 0) - (at(before, name) or 0) for name in counters)

    found = {feature: grown(*counters) for feature, (counters, *_) in _PATHS.items()}
    found["runs"] -= grown("runs.visits")
    return found if grown("runs.visits") or any(found.values()) else {}


def describe(counts: Mapping[str, int], features: Collection[str]) -> Iterator[str]:
    paths = {feature: path for feature, path in _PATHS.items() if feature in features}
    taken = [f"{counts[name]} {what}" for name, (_, what, _) in paths.items() if counts.get(name)]
    yield f"exercised on ours: {', '.join(taken) or 'none of its paths'}"
    for name, (_, what, how) in paths.items():
        if not counts.get(name):
            yield f"not exercised: there were no {what}; {how}"
