"""What marks one of SGLang's media items as ours: its feature is uint8 frames, not patches."""

from typing import Any

from sglang_mm_resident.kernels._patchify.spec import Spec

_FIELD = "mm_resident"


def mark(spec: Spec) -> dict[str, Any]:
    """For `model_specific_data`. A flat list survives each of SGLang's serialisers."""
    return {_FIELD: [spec.patch, spec.merge, spec.temporal, *spec.mean, *spec.std]}


def is_ours(item: Any) -> bool:
    return _FIELD in item.model_specific_data


def spec_of(item: Any) -> Spec:
    patch, merge, temporal, *numbers = item.model_specific_data[_FIELD]
    return Spec(patch, merge, temporal, tuple(numbers[:3]), tuple(numbers[3:]))
