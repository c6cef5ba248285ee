"""Qwen2.5-VL."""

from sglang_mm_resident._families.family import Family

QWEN2_5_VL = Family(tower="qwen2_5_vl")
