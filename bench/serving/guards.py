"""Refuses a figure unless the right code served the whole workload."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import BenchError, tail
from .generator import Load
from .presets import Workload
from .results import Contender

MOE, MIXED = "SGLANG_MM_RESIDENT_MOE", "SGLANG_MM_RESIDENT_MIXED"
# A prompt whose image was dropped still has the markers around it, 3 tokens in Qwen's models.
_MOST_MARKER_TOKENS = 8


def _overlaps(workload: Workload) -> bool:
    """Whether some requests are sure to arrive while others decode."""
    queued = workload.concurrency != 1 and workload.prompts > (workload.concurrency or 8)
    return queued and not workload.paced


@dataclass(frozen=True)
class Feature:
    """It must run if its switch was set to 1, or if the server says that it is on."""

    switch: str
    claim: str  # like the evidence, a dotted name under mm_resident
    evidence: tuple[str, ...]  # counters, of which one must have grown
    applies: Callable[[Workload], object] = lambda _: True
    in_graphs: bool = False  # then its capture at launch is counted, and no replay is

    @property
    def reason(self) -> str:
        return f"{self.claim}_reason".replace("enabled_", "")


_FEATURES = (
    Feature("ROTARY", "rotary.enabled", ("rotary.kernel_calls",), in_graphs=True),
    Feature("FUSE_NORM", "rotary.fused_norm", ("rotary.fused_norm_calls",), in_graphs=True),
    Feature("FUSE_KV", "rotary.fused_kv", ("rotary.fused_kv_calls",), in_graphs=True),
    Feature("MEDIA", "media.enabled", ("media.encoded_tokens",), lambda each: each.media),
    Feature("TOWER", "tower.enabled", ("tower.calls",), lambda each: each.media),
    Feature("MIXED", "mixed.enabled", ("mixed.replayed_steps", "mixed.eager_steps"), _overlaps),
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
    elif _needs_moe_kernel(workload, server) and not _at(ours, "moe.enabled"):
        raise BenchError(f"our MoE kernel is off: start it with {MOE}=1")


def check_requests(workload: Workload, load: Load) -> None:
    """SGLang counts a request as a success even when its stream holds only an error."""
    faults = []
    for request, reply in zip(load.requests, load.replies, strict=True):
        unread = request.files and reply.prompt_len <= (
            request.text_tokens + _MOST_MARKER_TOKENS * request.files
        )
        if reply.error:
            faults.append(tail(reply.error, lines=1))
        elif not reply.ttft:
            faults.append("the reply held no token; the server's log names the cause")
        elif reply.output_len != request.output_tokens and workload.source != "replay":
            faults.append(f"it ended after {reply.output_len} of {request.output_tokens} tokens")
        elif unread:
            faults.append(
                f"the images did not reach the model: it read {reply.prompt_len} tokens, and the "
                f"text alone has {request.text_tokens}"
            )
    if faults:
        sent = len(load.requests)
        raise BenchError(f"{len(faults)} of {sent} requests failed. The first: {faults[0]}")


def check_our_code_ran(
    workload: Workload, server: Contender, before: dict[str, Any], after: dict[str, Any]
) -> None:
    def growth(name: str) -> int:
        return (_at(after, name) or 0) - (_at(before, name) or 0)

    if workload.media and (uploaded := growth("deltas_uploaded")) < workload.requests:
        raise BenchError(f"only {uploaded} of {workload.requests} image requests reached our pool")
    files = workload.media * workload.requests
    if _at(after, "media.enabled") and (decoded := growth("media.decoded")) < files:
        raise BenchError(f"our media path decoded only {decoded} of {files} new files")
    if _needs_moe_kernel(workload, server) and not _at(after, "moe.kernel_calls"):
        reasons = ", ".join(_at(after, "moe.stock_reasons") or ())
        cause = f"every call was left to stock code ({reasons})"
        if not reasons:
            cause = "the model has no FP8 experts on the masked deep_gemm MoE runner"
        raise BenchError(f"our MoE kernel never ran: {cause}")
    if not after.get("active"):  # a text model, which has none of the other features
        return
    for feature in _FEATURES:
        switch = f"SGLANG_MM_RESIDENT_{feature.switch}"
        expected = server.env.get(switch) == "1" or _at(after, feature.claim)
        ran = any(_at(after, n) if feature.in_graphs else growth(n) for n in feature.evidence)
        if expected and feature.applies(workload) and not ran:
            cause = _at(after, feature.reason) or f"{feature.evidence[0]} counted nothing"
            raise BenchError(f"{switch} is on, but its code never ran: {cause}")


def _at(report: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        report = report.get(name) if isinstance(report, dict) else None
    return report


def _needs_moe_kernel(workload: Workload, server: Contender) -> bool:
    return workload.source == "sharegpt" and server.env.get(MOE) == "1"
