"""Qwen's vision towers, with fused kernels, CUDA graphs and no wait for the device."""

from sglang_mm_resident._srt.tower.hooks import prepare, seams

__all__ = ["prepare", "seams"]
