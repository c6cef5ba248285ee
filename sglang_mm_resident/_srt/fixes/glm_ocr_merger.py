"""SGLang builds GLM-OCR's patch merger as wide as the tower's MLP: 4,096 lanes, not 4,608.

It then cuts the checkpoint's weights to fit, with no error, which changes every image's embedding.
"""

from collections.abc import Callable
from typing import Any

from sglang_mm_resident._srt.seams import Seam


def _build(original: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    if model_config.hf_config.model_type == "glm_ocr":
        tower = model_config.hf_config.vision_config
        if getattr(tower, "projection_intermediate_size", None) is None:
            tower.projection_intermediate_size = tower.out_hidden_size * tower.in_channels
    return original(model_config, *args, **kwargs)


def seams() -> list[Seam]:
    return [Seam("sglang.srt.model_loader.loader._initialize_model", _build, ("model_config",))]
