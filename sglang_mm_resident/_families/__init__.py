"""What is particular to each model family. Cheap to import: no SGLang, torch or Transformers."""

from dataclasses import replace

from sglang_mm_resident._families.family import Family
from sglang_mm_resident._families.glm4v import GLM4V
from sglang_mm_resident._families.paddleocr_vl import PADDLEOCR_VL
from sglang_mm_resident._families.qwen import QWEN2_5_VL, QWEN2_VL, QWEN3_VL

# By the `model_type` of a checkpoint's config.
FAMILIES: dict[str, Family] = {
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": QWEN2_5_VL,
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL,
    "qwen3_5": QWEN3_VL,
    "qwen3_5_moe": QWEN3_VL,
    "qwen4_exp": replace(QWEN3_VL, needs_sglang_1=True),
    "glm4v": GLM4V,
    "glm4v_moe": GLM4V,
    "glm_ocr": GLM4V,
    "paddleocr_vl": PADDLEOCR_VL,
}
