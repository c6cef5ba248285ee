"""Each op runs Triton where the device has it or TRITON_INTERPRET=1, else its torch twin."""

from sglang_mm_resident.kernels import _backend, _interpreter
from sglang_mm_resident.kernels._mrope.op import apply_mrope
from sglang_mm_resident.kernels._positions import decode_positions
from sglang_mm_resident.kernels._silu_fp8.op import silu_mul_fp8_quant

__all__ = ["apply_mrope", "decode_positions", "silu_mul_fp8_quant"]

if _backend.INTERPRETING:
    _interpreter.correct_comparisons()
    _interpreter.correct_float_conversions()
    _interpreter.correct_loop_bounds()
