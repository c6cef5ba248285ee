"""Launch settings of the linear-and-activation kernel, chosen on an H200."""

import functools

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang_mm_resident.kernels._linear_activation.kernel import linear_activation_kernel

ROWS, COLUMNS, STEP, BAND = 128, 256, 64, 8
WARPS, STAGES, PROGRAMS_AN_SM = 8, 3, 1


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, gated: bool) -> torch.Tensor:
    (rows, depth), parts = x.shape, 1 + gated
    width, columns = len(weight) // parts, COLUMNS // parts
    out = x.new_empty(rows, width)
    programs = PROGRAMS_AN_SM * _multiprocessors(x.device)
    tiles = triton.cdiv(rows, ROWS) * triton.cdiv(width, columns)
    linear_activation_kernel[(min(programs, tiles),)](
        TensorDescriptor.from_tensor(x, [ROWS, STEP]),
        TensorDescriptor.from_tensor(weight.view(parts, width, depth), [parts, columns, STEP]),
        bias,
        TensorDescriptor.from_tensor(out, [ROWS, columns]),
        *(rows, width, depth, programs, BAND),
        num_warps=WARPS,
        num_stages=STAGES,
    )
    return out
