"""When media keeps stock's path. The front process and the schedulers decide alike."""

from collections.abc import Container
from typing import Any

from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_disagg, get_mm

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.media.conflicts import why_not_settings
from sglang_mm_resident._srt.media.sources import Source
from sglang_mm_resident._switches import MEDIA, SHARED

REASONS = status.Reasons(
    "media",
    "a request's media",
    model="this model or these flags are not served; /server_info has the reason",
    processor="our pixels would differ from those of this server's image or video processor",
    audio="it has audio",
    preprocessed="it brings arrays, a processor's output or embeddings, not files",
    trusted_hashes=f"--trust-mm-content-hashes needs SGLang 1.0.1 and {SHARED.variable} on",
)


def why_not_model(model_config: Any) -> str | None:
    if not MEDIA.on:
        return f"{MEDIA.variable} is off"
    if not model_config.is_multimodal:
        return "the model takes no media"
    if (name := model_config.hf_config.model_type) not in FAMILIES:
        return f"{name} is not a family that we know"
    if FAMILIES[name].needs_sglang_1 and not compat.IS_1:
        return f"{name} needs SGLang 1.0.1"
    return why_not_settings(get_mm(), get_disagg(), get_resolved_model_impl(model_config))


def trusts_hashes() -> bool:
    return bool(get_mm().trust_mm_content_hashes) and compat.IS_1 and SHARED.on


def why_not_request(request: Any, sources: list[Source], served: Container[str]) -> str | None:
    """A label of `REASONS`. `served` has the modalities whose pixels we reproduce."""
    if getattr(request, "audio_data", None):
        return "audio"
    hashes = getattr(request, "mm_content_hashes", None)
    if hashes and get_mm().trust_mm_content_hashes and not trusts_hashes():
        return "trusted_hashes"
    if not all(source.is_file for source in sources):
        return "preprocessed"
    return None if all(source.modality in served for source in sources) else "processor"
