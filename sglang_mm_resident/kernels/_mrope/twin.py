"""The MRoPE kernel's twin in plain torch. It never reads a tensor's values on the host."""

import functools
from collections.abc import Sequence

import torch

from sglang_mm_resident.kernels._mrope.spec import HeadLayout, Tensors

# On a CPU, the fp32 copy is made this many elements a thread at a time, to stay in cache.
_CPU_BLOCK = 512 * 1024


def rotate(tensors: Tensors, geometry: HeadLayout, norm_eps: float) -> None:
    q, k, positions, cache, q_weight, k_weight, *_ = tensors
    tokens = q.shape[0]
    # Without the norm, only the lanes that rotate are needed.
    lanes = geometry.head_size if geometry.norm else cache.shape[1]
    all_heads = geometry.q_heads + geometry.k_heads
    groups = [(q, geometry.q_heads), (k, geometry.k_heads)]
    if not geometry.norm and _side_by_side(q, k):
        groups = [(q, all_heads)]
    whole = [
        x.as_strided((tokens, heads, lanes), (x.stride(0), geometry.head_size, 1))
        for x, heads in groups
    ]
    whole.append(_angles(positions, cache, geometry))

    per_token = all_heads * lanes
    step = -(-_CPU_BLOCK * torch.get_num_threads() // per_token) if q.is_cpu else tokens
    blocks = zip(*(x.split(step) for x in whole), strict=True) if tokens > step else [whole]
    for *parts, angles in blocks:
        _rotate_block(parts, angles, (q_weight, k_weight), norm_eps, geometry.neox)
    write_kv(tensors, k)


def write_kv(tensors: Tensors, k: torch.Tensor) -> None:
    *_, v, key_buffer, value_buffer, slots = tensors
    if v is not None and key_buffer is not None and value_buffer is not None and slots is not None:
        _write_rows(key_buffer, slots, k)
        _write_rows(value_buffer, slots, v)


def _side_by_side(q: torch.Tensor, k: torch.Tensor) -> bool:
    """Whether k's heads follow q's in every row, as in a fused qkv."""
    return bool(
        q.stride(0) == k.stride(0)
        and q.storage_offset() + q.shape[1] == k.storage_offset()
        and q.untyped_storage().data_ptr() == k.untyped_storage().data_ptr()
    )


def _rotate_block(
    parts: Sequence[torch.Tensor],
    angles: torch.Tensor,
    weights: tuple[torch.Tensor | None, ...],
    eps: float,
    neox: bool,
) -> None:
    """`parts` is q and k, or one view of both."""
    (tokens, _, lanes), rotary = parts[0].shape, angles.shape[2]
    heads = [x.shape[1] for x in parts]
    # q and k share one fp32 copy, which halves the number of operations.
    work = angles.new_empty((tokens, sum(heads), lanes))
    shares = work.split_with_sizes(heads, 1) if len(parts) > 1 else [work]
    for x, share, weight in zip(parts, shares, weights, strict=False):
        share.copy_(
            x
            if weight is None
            else torch.rms_norm(x.float(), [lanes], weight.detach().float(), eps)
        )

    if neox:
        a, b, _ = work.split_with_sizes((rotary // 2, rotary // 2, lanes - rotary), 2)
    else:
        a, b = work[..., 0:rotary:2], work[..., 1:rotary:2]
    cos, sin = angles.chunk(2, 2)
    a_sin = a * sin
    a.mul_(cos).addcmul_(b, sin, value=-1)
    torch.addcmul(a_sin, b, cos, out=b)
    for x, share in zip(parts, shares, strict=True):
        x.copy_(share)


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
