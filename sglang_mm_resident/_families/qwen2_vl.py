"""Qwen2-VL."""

from sglang_mm_resident._families.family import Family

QWEN2_VL = Family(tower="qwen2_vl")
