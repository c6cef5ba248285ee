"""Gives a scheduler its vision runner, and the store its memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec, get_schedule, process_model_config

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._srt import compat, flags, memory, ranks, selfcheck, status
from sglang_mm_resident._srt.media import item, placing, rules, steps
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._switches import MEDIA, STORE_MB
from sglang_mm_resident._vision.runner import DraftVisionRunner, RunnerCounters, VisionRunner
from sglang_mm_resident._vision.store import EmbeddingStore
from sglang_mm_resident._vision.tower.layout import Frames
from sglang_mm_resident._vision.tower.tower import Towers
from sglang_mm_resident.kernels import _patchify
from sglang_mm_resident.kernels._patchify import PatchSpec

_DEVICE_SHARE = 64
_STORE_MB_WITHOUT_GPU = 256
# These give a layer its adapter or its stream only within a step.
_NEED_A_STEP = ("enable_lora", "lora_paths", "enable_pdmux")
_COUNTERS = RunnerCounters(
    status.Counter("media.uploaded_bytes", "Pixel bytes handed to the device").add,
    status.Counter("media.encoded_tokens", "Tokens out of the vision tower").add,
    status.Counter("media.ahead.tokens", "Tokens encoded before their step was prepared").add,
    status.Counter("media.store_hits", "Images and frames whose embedding was in the store").add,
    status.Counter("media.store_evictions", "Embeddings evicted from the store").add,
    status.Counter("media.encoded_again", "Images and frames encoded again after eviction").add,
    status.Level("media.store_bytes", "Bytes of embeddings in the store").set,
)


def seams() -> list[Seam]:
    return [Seam(memory.RESERVATION, _reserve_for_store), *steps.seams(), *placing.seams()]


def prepare(runner: Any) -> None:
    """Call it after the tower's."""
    config = runner.model_config
    if runner.is_draft_worker:
        if (target := STATE.get(VisionRunner)) and runner.spec_algorithm.is_standalone():
            _start(DraftVisionRunner, runner, target.store)
    elif status.decide("media", rules.why_not_model(config), log=config.is_multimodal):
        vision = _start(VisionRunner, runner, EmbeddingStore(_store_bytes()))
        _check_patchify(config.hf_config, vision)
        why_not = why_not_ahead(runner.server_args)
        vision.runs_ahead = status.decide("media.ahead", why_not, log=False)


def _start(kind: type[VisionRunner], runner: Any, store: EmbeddingStore) -> VisionRunner:
    model, towers = runner.model, STATE.of(Towers)
    vision = kind(
        model=model,
        store=store,
        dtype=runner.dtype,
        device=torch.device(runner.device),
        counters=_COUNTERS,
        pieces=item.pieces_of,
        tower=next(filter(None, map(towers.get, model.modules())), None),
        stock_tower=partial(_stock_tower, model),
        step_stream=partial(_step_stream, runner),
    )
    return STATE.put(vision)


def why_not_ahead(server_args: Any) -> str | None:
    return ranks.why_out_of_step() or flags.first_set(server_args, _NEED_A_STEP)


def _step_stream(runner: Any) -> AbstractContextManager[Any]:
    if get_schedule().disable_overlap_schedule:
        return nullcontext()
    streams = torch.get_device_module(runner.device)
    runner.forward_stream.wait_stream(streams.current_stream())  # for a weight update
    return streams.stream(runner.forward_stream)


@torch.no_grad()
def _stock_tower(model: Any, patches: torch.Tensor, frames: Frames, spec: PatchSpec) -> Any:
    """A step of a clip is an image to every tower. Raster patches are each a small image too."""
    batch = compat.MultimodalDataItem(
        modality=compat.Modality.IMAGE,
        feature=patches.view(len(patches), -1, spec.patch, spec.patch) if spec.raster else patches,
        model_specific_data={"image_grid_thw": torch.tensor([(1, *frame) for frame in frames])},
    )
    return model.get_image_feature([batch])


def _check_patchify(model: Any, vision: VisionRunner) -> None:
    """A still and a clip's step share one binary. Without clips, patches have no time axis."""
    family, config = FAMILIES[model.model_type], model.vision_config
    temporal = config.temporal_patch_size if family.clips else 1
    sizes = config.patch_size, config.spatial_merge_size, temporal
    scales = (122.75, 116.5, 104.125), (68.5, 66.625, 70.25)
    spec = PatchSpec(*sizes, *scales, raster=family.raster and not vision.tower)
    selfcheck.check_samples(
        lambda draw: (_patchify.sample(draw, spec, count) for count in {1, spec.temporal}),
        *(MEDIA, vision.dtype, vision.device),
    )


def _store_bytes() -> int:
    if (megabytes := STORE_MB.value) is not None:
        return megabytes << 20
    if get_exec().deterministic.rl_on_policy_target is not None:
        return 0  # SGLang turns its own cache off for this
    if not torch.cuda.is_available():
        return _STORE_MB_WITHOUT_GPU << 20
    # A power of two, so that ranks whose memory differs a little still agree.
    return 1 << (torch.cuda.mem_get_info()[1] // _DEVICE_SHARE).bit_length() - 1


def _reserve_for_store(original: Callable[..., float], **options: Any) -> float:
    ours = not rules.why_not_model(process_model_config())
    return original(**options) + (_store_bytes() / 2**30 if ours else 0)
