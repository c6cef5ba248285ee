"""Each op runs Triton where the device has it or TRITON_INTERPRET=1, else its torch twin."""

from sglang_mm_resident.kernels import _backend, _interpreter

if _backend.INTERPRETING:
    _interpreter.correct_float_conversions()
