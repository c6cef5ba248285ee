"""Hooks the encoder into a scheduler: its budget, its prefill steps and its flushes."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers import mm_schedule
from sglang.srt.runtime_context import get_exec, process_model_config

from sglang_mm_resident._srt import selfcheck, status
from sglang_mm_resident._srt.media import rules
from sglang_mm_resident._srt.media.encoder import Encoder, pieces_of
from sglang_mm_resident._srt.media.item import is_ours
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._state.staging import upload
from sglang_mm_resident._switches import MEDIA, STORE_MB
from sglang_mm_resident.kernels._patchify import op, twin
from sglang_mm_resident.kernels._patchify.spec import Spec

_DEVICE_SHARE = 64
_STORE_MB_WITHOUT_GPU = 256

encoder: Encoder | None = None


def store_bytes() -> int:
    if (megabytes := STORE_MB.value) is not None:
        return megabytes << 20
    if get_exec().deterministic.rl_on_policy_target is not None:
        return 0  # SGLang turns its own cache off for this
    if not torch.cuda.is_available():
        return _STORE_MB_WITHOUT_GPU << 20
    # A power of two, so that ranks whose memory differs a little still agree.
    return 1 << (torch.cuda.mem_get_info()[1] // _DEVICE_SHARE).bit_length() - 1


def prepare(runner: Any) -> None:
    global encoder
    config = runner.model_config
    if runner.is_draft_worker:
        return
    if status.decide("media", rules.why_not_model(config), log=config.is_multimodal):
        _check_kernel(config.hf_config.vision_config, runner.dtype, torch.device(runner.device))
        encoder = Encoder(store_bytes(), runner.dtype)


def _check_kernel(vision: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Also compiles it. A still and a clip's step share one binary."""
    sizes = vision.patch_size, vision.spatial_merge_size, vision.temporal_patch_size
    spec = Spec(*sizes, (122.75, 116.5, 104.125), (68.5, 66.625, 70.25))
    side = spec.patch * spec.merge
    for count in (1, spec.temporal):
        shape = (count, 2 * side, 3 * side, 3)
        frames = torch.randint(256, shape, generator=selfcheck.generator(), dtype=torch.uint8)
        right = torch.empty((6 * spec.merge**2, spec.width), dtype=dtype)
        twin.patchify(frames, right, spec)
        with selfcheck.checking("patchify", MEDIA, spec):
            got = torch.empty_like(right, device=device)
            op.patchify(upload([frames], device)[0], got, spec)
            selfcheck.require_close("pixel_values", got, right)


def _reserve(original: Callable[..., float], **options: Any) -> float:
    ours = not rules.why_not_model(process_model_config())
    return original(**options) + ours * store_bytes() / 2**30


def _embed(
    original: Callable[..., Any],
    tower: Callable[..., torch.Tensor],
    items: list[Any],
    ends: list[int],
    prefixes: list[int],
    lengths: list[int],
    offsets: Any,
    input_ids: torch.Tensor,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    if not any(map(is_ours, items)):
        return original(tower, items, ends, prefixes, lengths, offsets, input_ids)
    assert encoder is not None, "the front process and this scheduler disagree about media"
    # In the prompt's order: our pieces, and the rows of whatever else shares the step.
    parts: list[Any] = []
    for first, last, done, length in zip(ends, ends[1:], prefixes, lengths, strict=False):
        for item in items[first:last]:
            if is_ours(item):
                parts += pieces_of(item, done, done + length)
                continue
            alone = [item], [0, 1], [done], [length], [item.offsets]
            rows = mm_schedule._get_precomputed_embedding(*alone)
            rows = original(tower, *alone, input_ids)[0] if rows is None else rows
            if rows is not None:
                parts.append(rows.to(input_ids.device, non_blocking=True))
    if pieces := [part for part in parts if not torch.is_tensor(part)]:
        embedded = iter(encoder.embed(tower, pieces, input_ids.device))
        parts = [part if torch.is_tensor(part) else next(embedded) for part in parts]
    if not parts:
        return None, input_ids
    return parts[0] if len(parts) == 1 else torch.cat(parts), input_ids


def _precomputed(original: Callable[..., Any], items: list[Any], *args: Any) -> Any:
    """Stock raises if only some requests bring embeddings. `_embed` takes them one by one."""
    return None if any(map(is_ours, items)) else original(items, *args)


def _clear_before(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Even if the flush is then refused or was not asked for: the weights may have changed."""
    if encoder is not None:
        encoder.clear()
    if mm_schedule.embedding_cache is not None:
        mm_schedule.embedding_cache.clear()
    return original(*args, **kwargs)


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    updater = f"{managers}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    return [
        Seam(
            f"{managers}.mm_schedule._get_chunked_prefill_embedding",
            _embed,
            uses=("data_embedding_func", "embedding_items", "items_size", "items_offset_list"),
        ),
        Seam(f"{managers}.mm_schedule._get_precomputed_embedding", _precomputed, uses=("items",)),
        Seam(f"{managers}.scheduler.Scheduler.flush_cache", _clear_before),
        Seam(f"{updater}.flush_cache_after_weight_update", _clear_before),
        Seam("sglang.srt.mem_cache.kv_cache_configurator.mm_runtime_reservation_gb", _reserve),
    ]
