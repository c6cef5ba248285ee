"""`decode_positions`, and its argument checks."""

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require_apart, require_tensors
from sglang_mm_resident.kernels._positions import launch, twin

INDEX_DTYPES = (torch.int64, torch.int32)


def decode_positions(
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the (3, B) int64 positions `seq_lens - 1 + deltas[slots]` of a decode step.

    `seq_lens` and `slots` are (B,), int32 or int64; `deltas` is (slots,), int64. A padding row of
    length 0 counts as length 1. `out` may be the first columns of a wider buffer.
    """
    inputs = {"seq_lens": seq_lens, "slots": slots, "deltas": deltas}
    require_tensors(**inputs)
    for name, tensor in inputs.items():
        allowed = INDEX_DTYPES[:1] if name == "deltas" else INDEX_DTYPES
        if tensor.ndim != 1 or tensor.dtype not in allowed:
            raise ValueError(
                f"{name} must be 1-D and {' or '.join(map(str, allowed))}, "
                f"got {tuple(tensor.shape)} {tensor.dtype}"
            )
        if tensor.device != deltas.device:
            raise ValueError(f"{name} is on {tensor.device} but deltas is on {deltas.device}")
    rows = seq_lens.numel()
    if slots.numel() != rows:
        raise ValueError(f"slots has {slots.numel()} rows but seq_lens has {rows}")
    if out is not None:
        require_tensors(out=out)
        if (out.shape, out.dtype, out.device) != ((3, rows), torch.int64, deltas.device):
            raise ValueError(
                f"out must be (3, {rows}) torch.int64 on {deltas.device}, "
                f"got {tuple(out.shape)} {out.dtype} on {out.device}"
            )
        if (rows > 1 and out.stride(1) != 1) or out.stride(0) < rows:
            raise ValueError(f"out must have three separate dense rows, got strides {out.stride()}")
        for name, tensor in inputs.items():
            require_apart("out", out, name, tensor)
    return (launch if uses_triton(deltas) else twin).decode(seq_lens, slots, deltas, out)
