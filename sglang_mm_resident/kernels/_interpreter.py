"""Corrects Triton's interpreter. Compiled kernels never come through here."""

from typing import Any

import numpy as np
import torch


def correct_loop_bounds() -> None:
    """Triton 3.6 reads a loop's bound with `int(array)`, which NumPy 2.4 and later refuse."""
    from triton.runtime import interpreter

    shipped = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        shipped(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def correct_comparisons() -> None:
    """As shipped, a comparison keeps its operands' type. A scalar one that is then broadcast
    becomes a block of integers, which Triton 3.9 refuses as a mask.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    shipped = interpreter.InterpreterBuilder.binary_op

    def binary_op(builder: Any, left: Any, right: Any, op: Any) -> Any:
        result = shipped(builder, left, right, op)
        if result.data.dtype == np.bool_:
            result.dtype = tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = binary_op


def correct_float_conversions() -> None:
    """Makes them a GPU's. As shipped, fp32 is truncated to bf16, and a conversion to FP8 drops
    the rounding carry and does not saturate.
    """
    import triton.language as tl
    from triton._C.libtriton import ir
    from triton.runtime import interpreter

    floats = {
        tl.float32: torch.float32,
        tl.float16: torch.float16,
        tl.bfloat16: torch.bfloat16,
        tl.float8e4nv: torch.float8_e4m3fn,
        tl.float8e4b8: torch.float8_e4m3fnuz,
    }
    shipped = interpreter._convert_float

    def convert(data: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
        if source not in floats or target not in floats or rounding == ir.ROUNDING_MODE.RTZ:
            return shipped(data, source, target, rounding)
        return _round_to_nearest_even(data, floats[source], floats[target])

    interpreter._convert_float = convert


def _round_to_nearest_even(
    data: np.ndarray, source: torch.dtype, target: torch.dtype
) -> np.ndarray:
    """Takes and returns bit patterns, since numpy has neither bf16 nor FP8."""
    values = torch.from_numpy(data.flatten().view(np.uint8)).view(source).float()
    if target.itemsize == 1:
        largest = torch.finfo(target).max
        values = values.clamp(-largest, largest)
    bits = values.to(target).view(torch.uint8).numpy()
    return bits.view(f"uint{8 * target.itemsize}").reshape(data.shape)
