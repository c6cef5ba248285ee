"""The SiLU + FP8 kernel, in SGLang's masked DeepGEMM runner."""

from sglang_mm_resident._srt.moe.hooks import prepare, seams

__all__ = ["prepare", "seams"]
