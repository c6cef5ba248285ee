"""The MRoPE kernel's twin in plain torch. It never reads a tensor's values on the host."""

import functools

import torch

from sglang_mm_resident.kernels._mrope.spec import HeadLayout, Tensors


def rotate(tensors: Tensors, geometry: HeadLayout, norm_eps: float) -> None:
    q, k, positions, cache, q_weight, k_weight, *_ = tensors
    size, rotary = geometry.head_size, 2 * len(geometry.axes)
    parts = [x.unflatten(1, (-1, size)) for x in (q, k)]
    normed = [
        x
        if weight is None
        else torch.rms_norm(x.float(), [size], weight.detach().float(), norm_eps)
        for x, weight in zip(parts, (q_weight, k_weight), strict=True)
    ]
    # q and k share one fp32 copy, which halves the number of operations.
    work = torch.cat(normed, 1).float()
    if geometry.neox:
        a, b = work[..., :rotary].chunk(2, 2)
    else:
        a, b = work[..., 0:rotary:2], work[..., 1:rotary:2]
    cos, sin = _angles(positions, cache, geometry).chunk(2, 2)
    a_sin = a * sin
    a.mul_(cos).addcmul_(b, sin, value=-1)
    torch.addcmul(a_sin, b, cos, out=b)
    changed = rotary if q_weight is None else size
    for x, rotated in zip(parts, work.split([geometry.q_heads, geometry.k_heads], 1), strict=True):
        x[..., :changed] = rotated[..., :changed]
    write_kv(tensors, k)


def write_kv(tensors: Tensors, k: torch.Tensor) -> None:
    *_, v, key_buffer, value_buffer, slots = tensors
    if v is not None and key_buffer is not None and value_buffer is not None and slots is not None:
        _write_rows(key_buffer, slots, k)
        _write_rows(value_buffer, slots, v)


def _angles(positions: torch.Tensor, cache: torch.Tensor, geometry: HeadLayout) -> torch.Tensor:
    """(tokens, 1, rotary) in fp32: each pair's cos, then its sin, from its own axis."""
    tokens, (length, rotary) = positions.shape[-1], cache.shape
    # A position outside the cache takes its last row.
    rows = positions.clamp(-1, length - 1).remainder_(length)
    if rows.ndim == 1:
        return cache.index_select(0, rows).float().unsqueeze(1)
    side_by_side = cache.index_select(0, rows.T.flatten()).view(tokens, 3 * rotary).float()
    return side_by_side.index_select(1, _columns(geometry, cache.device)).unsqueeze(1)


@functools.cache
def _columns(geometry: HeadLayout, device: torch.device) -> torch.Tensor:
    """Where each cos and sin is, in a token's three cache rows laid side by side."""
    axes = geometry.axes * 2
    return torch.tensor([axis * len(axes) + lane for lane, axis in enumerate(axes)], device=device)


def _write_rows(buffer: torch.Tensor, slots: torch.Tensor, x: torch.Tensor) -> None:
    """Dropping the skipped tokens would need a sync, so they write row 0 back to itself."""
    live = (slots > 0) & (slots < len(buffer))
    rows = torch.where(live[:, None], x, buffer[0].flatten())
    buffer[(slots * live).long()] = rows.unflatten(1, buffer.shape[1:])
