"""Refuses a figure unless the right code served the whole workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import BenchError
from ..features import at
from .generator import Load
from .presets import FORMS, Workload
from .results import Contender

_SCHEMA = FORMS["json"]["response_format"]


def _overlaps(workload: Workload) -> bool:
    """Whether some requests are sure to arrive while others decode."""
    queued = workload.concurrency != 1 and workload.prompts > (workload.concurrency or 8)
    return queued and not workload.paced and not workload.shares_prefix


@dataclass(frozen=True)
class Feature:
    """It must run if its switch was set to 1, or if the server says that it is on."""

    switch: str
    claim: str  # like the evidence, a dotted name under mm_resident
    evidence: tuple[str, ...]  # counters, or sections of them, of which one must have grown
    applies: Callable[[Workload], object] = lambda _: True
    in_graphs: bool = False  # then its capture at launch is counted, and no replay is

    @property
    def reason(self) -> str:
        return f"{self.claim}_reason".replace("enabled_", "")


_MOE = Feature("MOE", "moe.enabled", ("moe.kernel_calls",), in_graphs=True)
_SHARED = Feature("SHARED", "shared.enabled", ("shared",), lambda each: each.questions > 1)
_RUNS = Feature("RUNS", "runs.enabled", ("runs.steps",))
_MIXED_STEPS = ("mixed.replayed_steps", "mixed.eager_steps", "mixed.unmixed_steps")
_FEATURES = (
    _MOE,
    Feature("ROTARY", "rotary.enabled", ("rotary.kernel_calls",), in_graphs=True),
    Feature("FUSE_NORM", "rotary.fused_norm", ("rotary.fused_norm_calls",), in_graphs=True),
    Feature("FUSE_KV", "rotary.fused_kv", ("rotary.fused_kv_calls",), in_graphs=True),
    Feature("MEDIA", "media.enabled", ("media.encoded_tokens",), lambda each: each.media),
    Feature("TOWER", "tower.enabled", ("tower.calls",), lambda each: each.media),
    Feature("MIXED", "mixed.enabled", _MIXED_STEPS, _overlaps),
    _SHARED,
    _RUNS,
)


def check_server(
    workload: Workload, server: Contender, info: dict[str, Any], reads_images: bool
) -> None:
    ours = info.get("mm_resident")
    if workload.media and not reads_images:
        raise BenchError(
            f"{info['model_path']} reads no images, and preset {workload.preset} sends them. "
            "For a text model, use --preset text or sharegpt."
        )
    if server.stock:
        if ours is not None:
            raise BenchError("it should be stock SGLang, but its /server_info has mm_resident")
    elif ours is None:
        raise BenchError(
            "its /server_info has no mm_resident, so it is stock SGLang. Start ours with "
            "`python -m sglang_mm_resident.launch_server`."
        )
    elif workload.media and not ours.get("active"):
        raise BenchError(
            "our positions are not active, so there is nothing to compare: the model has no "
            "MRoPE, or a flag rules them out. The server's log names the cause."
        )


def check_requests(load: Load) -> None:
    faults = []
    for reply in load.replies:
        request, fault = reply.request, " ".join(reply.error.split())[:300]
        if fault:
            pass
        elif not reply.samples or not all(sample.times for sample in reply.samples.values()):
            fault = "the reply held no token; the server's log names the cause"
        elif request.output_tokens not in (None, reply.output_tokens):
            fault = f"it ended after {reply.output_tokens} of {request.output_tokens} tokens"
        elif not reply.prompt_tokens:
            fault = "the stream broke off before its end"
        elif request.body.get("logprobs") and not reply.has_logprobs:
            fault = "the reply held no log-probs"
        elif request.body.get("response_format") == _SCHEMA and reply.opening not in "{":
            fault = f"the schema was ignored: the reply opens with {reply.opening!r}"
        elif reply.prompt_tokens <= request.unread_tokens:
            fault = (
                f"the images did not reach the model: it read {reply.prompt_tokens} tokens, and "
                f"the text with their placeholders has {request.unread_tokens}"
            )
        if fault:
            faults.append(f"{request.origin}: {fault}" if request.origin else fault)
    if faults:
        sent = len(load.replies)
        raise BenchError(f"{len(faults)} of {sent} requests failed. The first: {faults[0]}")


def check_our_code_ran(
    workload: Workload, server: Contender, before: dict[str, Any], after: dict[str, Any]
) -> None:
    def growth(name: str) -> int:
        return _total(at(after, name)) - _total(at(before, name))

    # Among many sizes, an image may be one token high. Its delta is 0, and needs no upload.
    fewest = 1 if workload.largest else workload.requests
    if workload.media and (uploaded := growth("deltas_uploaded")) < fewest:
        raise BenchError(f"only {uploaded} of {workload.requests} image requests reached our pool")
    files = workload.media * workload.prompts * workload.turns
    if at(after, "media.enabled") and (decoded := growth("media.decoded")) < files:
        raise BenchError(f"our media path decoded only {decoded} of {files} new files")
    for feature in _FEATURES if after.get("active") else (_MOE, _SHARED, _RUNS):  # a text model
        switch = f"SGLANG_MM_RESIDENT_{feature.switch}"
        expected = server.env.get(switch) == "1" or at(after, feature.claim)
        ran = any(at(after, n) if feature.in_graphs else growth(n) for n in feature.evidence)
        if expected and feature.applies(workload) and not ran:
            left = ", ".join(at(after, f"{feature.switch.lower()}.stock_reasons") or ())
            cause = at(after, feature.reason) or left or f"{feature.evidence[0]} counted nothing"
            raise BenchError(f"{switch} is on, but its code never ran: {cause}")


def _total(section: Any) -> int:
    counts = section.values() if isinstance(section, dict) else [section]
    return sum(count for count in counts if type(count) is int)
