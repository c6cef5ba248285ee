"""`tl.dot` for kernels that must also be right in Triton's interpreter, and exact in fp32."""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    if _INTERPRETING:  # it would multiply the bits of bf16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
