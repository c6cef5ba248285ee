"""When media keeps stock's path. The front process and the schedulers decide alike."""

from collections.abc import Mapping
from typing import Any

from PIL import Image
from sglang.srt.environ import envs
from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_disagg, get_mm

from sglang_mm_resident._srt import status
from sglang_mm_resident._switches import MEDIA

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

REASONS = status.Reasons(
    "media",
    "a request's media",
    model="this model or these flags are not served; /server_info has the reason",
    processor="our pixels would differ from those of this server's image or video processor",
    audio="it has audio",
    preprocessed="it brings arrays, a processor's output or embeddings, not files",
    trusted_hashes="--trust-mm-content-hashes lets it name media without sending it",
)


def why_not_model(model_config: Any) -> str | None:
    mm, disaggregation = get_mm(), get_disagg()
    if not MEDIA.on:
        return f"{MEDIA.variable} is off"
    if not model_config.is_multimodal:
        return "the model takes no media"
    if (family := model_config.hf_config.model_type) not in FAMILIES:
        return f"{family} does not use Qwen-VL's processor"
    for chosen, reason in (
        (get_resolved_model_impl(model_config) == "transformers", "the Transformers backend"),
        (mm.mm_enable_dp_encoder, "--mm-enable-dp-encoder"),
        (disaggregation.language_only or disaggregation.encoder_only, "a separate encoder"),
        (disaggregation.language_model_only, "--language-model-only"),
        (getattr(mm, "enable_token_space_processor", False), "--enable-token-space-processor"),
        (mm.mm_feature_transport == "cuda_vmm", "--mm-feature-transport cuda_vmm"),
        (envs.SGLANG_MM_BUFFER_SIZE_MB.get(), "SGLANG_MM_BUFFER_SIZE_MB"),
        (envs.SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE.get(), "an external processor package"),
    ):
        if chosen:
            return f"{reason} is in use"
    return None


def why_not_request(request: Any, images: list[Any], videos: list[Any]) -> str | None:
    """A label of `REASONS`."""
    if request.audio_data:
        return "audio"
    if get_mm().trust_mm_content_hashes and getattr(request, "mm_content_hashes", None):
        return "trusted_hashes"
    files = all(isinstance(source_of(image), str | bytes | Image.Image) for image in images)
    files &= all(isinstance(source_of(video), str | bytes) for video in videos)
    return None if files else "preprocessed"


def source_of(item: Any) -> Any:
    """The URL, path, bytes or image inside SGLang's wrappers."""
    if isinstance(item, Mapping):
        return item if "format" in item else item.get("url", item)
    return getattr(item, "url", item)
