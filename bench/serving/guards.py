"""Refuses a figure unless the right code served the whole workload."""

from typing import Any

from sglang_mm_resident import _switches

from ..errors import BenchError, tail
from .presets import PRESETS
from .results import Round, Setup, Side

# A prompt whose image was dropped still has the markers around it, 3 tokens in Qwen's models.
_MOST_MARKER_TOKENS = 8


def check_server(setup: Setup, side: Side, info: dict[str, Any], reads_images: bool) -> None:
    preset, ours = PRESETS[setup.preset], info.get("mm_resident")
    if preset.images and not reads_images:
        raise BenchError(
            f"{info['model_path']} reads no images, and preset {setup.preset} sends them. "
            "For an MoE text model, use --preset sharegpt."
        )
    if not setup.expects_ours(side):
        if ours is not None:
            raise BenchError("it should be stock SGLang, but its /server_info has mm_resident")
    elif ours is None:
        raise BenchError(
            "its /server_info has no mm_resident, so it is stock SGLang. Start ours with "
            "`python -m sglang_mm_resident.launch_server`."
        )
    elif preset.images and not ours.get("active"):
        raise BenchError(
            "our positions are not active, so there is nothing to compare: the model has no "
            "MRoPE, or a flag rules them out. The server's log names the cause."
        )
    elif _needs_moe_kernel(setup) and not ours.get("moe", {}).get("enabled"):
        raise BenchError(f"our MoE kernel is off: start it with {_switches.MOE.variable}=1")


def check_requests(setup: Setup, record: dict[str, Any]) -> None:
    """The generator counts a request as a success even when its stream holds only an error."""
    wanted, sent = PRESETS[setup.preset].output_tokens, len(record["errors"])
    faults = []
    for error, ttft, length in zip(
        record["errors"], record["ttfts"], record["output_lens"], strict=True
    ):
        if error:
            faults.append(tail(error, lines=1))
        elif not ttft:
            faults.append("the reply held no token; the server's log names the cause")
        elif wanted and length != wanted:
            faults.append(f"the reply ended after {length} of {wanted} tokens")
    if faults:
        raise BenchError(f"{len(faults)} of {sent} requests failed. The first: {faults[0]}")
    if sent != setup.prompts:
        raise BenchError(
            f"the data set gave only {sent} prompts of a usable length, not {setup.prompts}. "
            "Lower --num-prompts."
        )
    if PRESETS[setup.preset].images and image_tokens(record) <= _MOST_MARKER_TOKENS * sent:
        raise BenchError(
            f"the images did not reach the model: it read {sum(record['input_lens'])} tokens, "
            f"and the text alone has {record['total_input_text_tokens']}"
        )


def image_tokens(record: dict[str, Any]) -> int:
    """The server counts `input_lens`. The generator's own image count is only what it sent."""
    return sum(record["input_lens"]) - record["total_input_text_tokens"]


def check_our_code_ran(setup: Setup, before: dict[str, Any], after: dict[str, Any]) -> None:
    uploaded = after["deltas_uploaded"] - before["deltas_uploaded"]
    if PRESETS[setup.preset].images and uploaded < setup.prompts:
        raise BenchError(f"only {uploaded} of {setup.prompts} image requests reached our pool")
    # Not a difference of counts: a graph's replays are not counted, only its capture at launch.
    if _needs_moe_kernel(setup) and not after["moe"]["kernel_calls"]:
        reasons = ", ".join(after["moe"].get("stock_reasons", ()))
        cause = f"every call was left to stock code ({reasons})"
        if not reasons:
            cause = "the model has no FP8 experts on the masked deep_gemm MoE runner"
        raise BenchError(f"our MoE kernel never ran: {cause}")


def check_same_work(round_: Round) -> None:
    for field in ("input_tokens", "output_tokens"):
        first, second = getattr(round_.baseline, field), getattr(round_.candidate, field)
        if first != second:
            raise BenchError(
                f"the two servers did different work: {first} and {second} "
                f"{field.replace('_', ' ')}. Give them the same model and flags."
            )


def _needs_moe_kernel(setup: Setup) -> bool:
    return PRESETS[setup.preset].moe and setup.switches.get(_switches.MOE.variable, True)
