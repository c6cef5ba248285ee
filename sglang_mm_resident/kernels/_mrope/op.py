"""`apply_mrope`: multimodal rotary embedding, with the steps before and after it fused in."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import apart
from sglang_mm_resident.kernels._launcher import PerLayout
from sglang_mm_resident.kernels._mrope import launch, twin
from sglang_mm_resident.kernels._mrope.spec import (
    HeadLayout,
    RotaryOptions,
    Tensors,
    check,
    check_options,
)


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
    tensors = (
        q, k, positions, cos_sin_cache,
        q_norm_weight, k_norm_weight, v, key_buffer, value_buffer, slots,
    )  # fmt: skip
    options = (head_size, sections, interleaved, neox, layout, norm_eps)
    if _is_traced(q):
        _trace(Tensors(*tensors), options)
    else:
        _runner(*check_options(*options))(*tensors)


def apply_mrope_twin(*args: Any, **kwargs: Any) -> None:
    """`apply_mrope` in plain torch on any device, for checking the kernel against."""
    twin.rotate(*checked_call(*args, **kwargs))


def checked_call(*args: Any, **kwargs: Any) -> tuple[Tensors, HeadLayout, float]:
    """The arguments of `apply_mrope`, as `twin.rotate` and `launch.plan` take them."""
    call = inspect.signature(apply_mrope).bind(*args, **kwargs)
    call.apply_defaults()
    tensors = Tensors(*(call.arguments[name] for name in Tensors._fields))
    options = check_options(*(call.arguments[name] for name in RotaryOptions._fields))
    return tensors, check(tensors, options), options.norm_eps


@functools.lru_cache(maxsize=256)
def _runner(*options: Any) -> PerLayout:
    return PerLayout(functools.partial(_plan, RotaryOptions(*options)))


def _plan(options: RotaryOptions, *example: Any) -> Callable[..., None]:
    tensors = Tensors(*example)
    geometry = check(tensors, options)
    # Planned on every backend, so that a bad tuning table is refused on every backend.
    kernel = launch.plan(tensors, geometry, options.norm_eps)
    if not len(tensors.q):
        return lambda *_: None
    written = ("q", "k", "key_buffer", "value_buffer")
    named = {name: x if name in (*written, "v") else None for name, x in tensors._asdict().items()}
    require_apart = apart(named, written)

    def run(*given: Any) -> None:
        require_apart(*given)
        if uses_triton(given[0]):
            kernel(*given)
        else:
            twin.rotate(Tensors(*given), geometry, options.norm_eps)

    return run


def _is_traced(tensor: object) -> bool:
    """Tracers need the custom op. Eager calls and CUDA graph capture skip its dispatch cost."""
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not torch.Tensor and isinstance(tensor, torch.Tensor))
        or torch._C._len_torch_dispatch_stack() > 0
    )


def _trace(t: Tensors, options: tuple[Any, ...]) -> None:
    """The custom op changes nothing, and plain torch writes its results back.

    Inductor in torch 2.11 miscompiles a custom op that changes two views of one tensor.
    """
    with torch.no_grad():
        q, k = torch.ops.sglang_mm_resident.apply_mrope(*t, *options)
    t.q.copy_(q)
    t.k.copy_(k)
    twin.write_kv(t, k)


@torch.library.custom_op(
    "sglang_mm_resident::apply_mrope",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor positions, Tensor cos_sin_cache, Tensor? q_norm_weight, "
    "Tensor? k_norm_weight, Tensor? v, Tensor? key_buffer, Tensor? value_buffer, Tensor? slots, "
    "int head_size, int[] sections, bool interleaved, bool neox, str? layout, float norm_eps) "
    "-> (Tensor, Tensor)",
)
def _rotated(*args: Any) -> tuple[torch.Tensor, torch.Tensor]:
    count = len(Tensors._fields)
    t, options = Tensors(*args[:count]), check_options(*args[count:])
    check(t, options)
    q, k = (x.clone(memory_format=torch.contiguous_format) for x in (t.q, t.k))
    _runner(*options)(*t._replace(q=q, k=k, v=None, key_buffer=None, value_buffer=None, slots=None))
    return q, k


@_rotated.register_fake
def _(q: torch.Tensor, k: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)
