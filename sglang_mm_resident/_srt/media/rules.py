"""When media keeps stock's path. The front process and the schedulers decide alike."""

from collections.abc import Container
from typing import Any

from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_disagg, get_mm

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._excuses import Excuse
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
        return Excuse.NO_MEDIA()
    if (name := model_config.hf_config.model_type) not in FAMILIES:
        return Excuse.OTHER_FAMILY(name)
    if FAMILIES[name].needs_sglang_1 and not compat.IS_1:
        return Excuse.NEEDS_SGLANG_1(name)
    return why_not_settings(get_mm(), get_disagg(), get_resolved_model_impl(model_config))


def _has_audio(request: Any) -> bool:
    return any(entry is not None for entry in getattr(request, "audio_data", None) or ())


def trusts_hashes() -> bool:
    return bool(get_mm().trust_mm_content_hashes) and compat.IS_1 and SHARED.on


def require_taken(request: Any, sources: list[Source], stock: Any) -> None:
    """SGLang would answer without the media that this model cannot take."""
    name = stock.hf_config.model_type
    clips = [source for source in sources if source.modality == "video"]
    if clips and not FAMILIES[name].clips:
        raise Refusal("modality", f"{name} takes no video. Send each frame as an image.")
    of_clips = clips and getattr(request, "use_audio_in_video", False)
    for field, given in (
        ("audio_data", _has_audio(request)),
        ("use_audio_in_video", of_clips),
        ("use_audio", any(clip.wants_sound for clip in clips)),
    ):
        if given and stock.mm_tokens.audio_token_id is None:
            raise Refusal("modality", f"{name} takes no audio, but the request has {field}.")


def why_not_request(request: Any, sources: list[Source], served: Container[str]) -> str | None:
    """A label of `REASONS`. `served` has the modalities whose pixels we reproduce."""
    if _has_audio(request):
        return "audio"
    hashes = getattr(request, "mm_content_hashes", None)
    if hashes and get_mm().trust_mm_content_hashes and not trusts_hashes():
        return "trusted_hashes"
    if not all(source.is_file for source in sources):
        return "preprocessed"
    return None if all(source.modality in served for source in sources) else "processor"
