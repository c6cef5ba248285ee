"""The towers that we run. A model finds its own by SGLang's class, so many may share one."""

from sglang_mm_resident._vision.tower.kinds import glm, paddle, qwen

KINDS = (*qwen.KINDS, *glm.KINDS, *paddle.KINDS)
