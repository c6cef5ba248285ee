"""The settings under which stock serves all media. Safe to import before SGLang resolves them."""

from typing import Any

from sglang.srt.environ import envs

from sglang_mm_resident._srt import flags
from sglang_mm_resident._switches import MEDIA


def why_not_settings(mm: Any, disaggregation: Any, model_impl: str) -> str | None:
    """`mm` and `disaggregation` hold those groups of flags, as a `ServerArgs` does."""
    if not MEDIA.on:
        return f"{MEDIA.variable} is off"
    separate = flags.first_set(disaggregation, ("language_only", "encoder_only"))
    for chosen, reason in (
        (model_impl == "transformers", "the Transformers backend"),
        (mm.mm_enable_dp_encoder, "--mm-enable-dp-encoder"),
        (separate, "a separate encoder"),
        (disaggregation.language_model_only, "--language-model-only"),
        (flags.value(mm, "enable_token_space_processor"), "--enable-token-space-processor"),
        (mm.mm_feature_transport == "cuda_vmm", "--mm-feature-transport cuda_vmm"),
        (envs.SGLANG_RUST_SERVER.get(), "SGLANG_RUST_SERVER"),
        (envs.SGLANG_MM_BUFFER_SIZE_MB.get(), "SGLANG_MM_BUFFER_SIZE_MB"),
        (envs.SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE.get(), "an external processor package"),
    ):
        if chosen:
            return f"{reason} is in use"
    return None
