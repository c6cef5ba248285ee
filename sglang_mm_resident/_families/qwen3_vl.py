"""Qwen3-VL."""

from sglang_mm_resident._families.family import Family

QWEN3_VL = Family(tower="qwen3_vl")
