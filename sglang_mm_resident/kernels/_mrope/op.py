"""`apply_mrope`: multimodal rotary embedding, with the steps before and after it fused in."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._mrope import launch, twin
from sglang_mm_resident.kernels._mrope.spec import Geometry, Tensors, check


def apply_mrope(
    q: torch.Tensor,
    k: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    *,
    head_size: int,
    sections: Sequence[int],
    interleaved: bool = False,
    neox: bool = True,
    layout: str | None = None,
    q_norm_weight: torch.Tensor | None = None,
    k_norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-6,
    v: torch.Tensor | None = None,
    key_buffer: torch.Tensor | None = None,
    value_buffer: torch.Tensor | None = None,
    slots: torch.Tensor | None = None,
) -> None:
    """Rotates q and k in place, in fp32 with one rounding.

    q and k are (T, heads * head_size), with any row stride. positions is (3, T), or (T,) for all
    three axes; one outside the cache takes its last row. cos_sin_cache is (P, rotary), cos
    then sin. `sections` shares the rotary / 2 pairs among time, height and width: in runs, or
    in turn if `interleaved`. `layout="glm"` is SGLang's `mrope_interleaved_glm`, and
    `layout="ernie"` is ERNIE-VL's, whose sections are height, width, time.

    With the two (head_size,) norm weights, each head first goes through RMSNorm.
    With v, key_buffer, value_buffer and slots, token t's final k and its v also go to row
    slots[t] of the buffers, unless that is the padding row 0 or lies outside them.
    """
    tensors = Tensors(
        q, k, positions, cos_sin_cache,
        q_norm_weight, k_norm_weight, v, key_buffer, value_buffer, slots,
    )  # fmt: skip
    options = (head_size, tuple(sections), interleaved, neox, layout)
    if _is_traced(q):
        torch.ops.sglang_mm_resident.apply_mrope(*tensors, *options, norm_eps)
    else:
        _run(tensors, options, norm_eps)


def apply_mrope_twin(*args: Any, **kwargs: Any) -> None:
    """`apply_mrope` in plain torch on any device, for checking the kernel against."""
    twin.rotate(*checked_call(*args, **kwargs))


def checked_call(*args: Any, **kwargs: Any) -> tuple[Tensors, Geometry, float]:
    """The arguments of `apply_mrope`, as either backend's `rotate` takes them."""
    call = inspect.signature(apply_mrope).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    given["sections"] = tuple(given["sections"])
    tensors = Tensors(*(given[name] for name in Tensors._fields))
    options = (given[name] for name in ("head_size", "sections", "interleaved", "neox", "layout"))
    return tensors, check(tensors, *options), given["norm_eps"]


def _is_traced(tensor: torch.Tensor) -> bool:
    """Tracers need the custom op. Eager calls and CUDA graph capture skip its dispatch cost."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _run(tensors: Tensors, options: tuple[Any, ...], norm_eps: float) -> None:
    geometry = check(tensors, *options)
    if tensors.q.shape[0]:
        backend = launch if uses_triton(tensors.q) else twin
        backend.rotate(tensors, geometry, norm_eps)


@torch.library.custom_op(
    "sglang_mm_resident::apply_mrope",
    mutates_args=("q", "k", "key_buffer", "value_buffer"),
    schema="(Tensor(a!) q, Tensor(b!) k, Tensor positions, Tensor cos_sin_cache, "
    "Tensor? q_norm_weight, Tensor? k_norm_weight, Tensor? v, Tensor(c!)? key_buffer, "
    "Tensor(d!)? value_buffer, Tensor? slots, int head_size, int[] sections, bool interleaved, "
    "bool neox, str? layout, float norm_eps) -> ()",
)
def _op(*args: Any) -> None:
    *tensors, head_size, sections, interleaved, neox, layout, norm_eps = args
    _run(Tensors(*tensors), (head_size, tuple(sections), interleaved, neox, layout), norm_eps)
