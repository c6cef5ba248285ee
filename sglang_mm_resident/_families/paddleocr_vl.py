"""PaddleOCR-VL: images only, with their patches in raster order."""

from typing import Any

from sglang_mm_resident._families.family import Family, Fit, Size, Sizing, qwen_tokens, size_edges


def _fit(fit: Fit) -> Size:
    from transformers.models.paddleocr_vl.image_processing_paddleocr_vl import smart_resize

    return smart_resize(*fit.size, fit.side, fit.least, fit.most)


def _edges(image_processor: Any) -> tuple[float, float]:
    if getattr(image_processor, "max_pixels", None):  # the authors' own, by --trust-remote-code
        return image_processor.min_pixels, image_processor.max_pixels
    return size_edges(image_processor)


PADDLEOCR_VL = Family(qwen_tokens, Sizing(_fit, _edges), None, raster=True, needs_sglang_1=True)
