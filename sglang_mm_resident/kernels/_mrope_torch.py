"""The MRoPE kernel's twin in plain torch. It never reads a tensor's values on the host."""

import functools

import torch

from sglang_mm_resident.kernels._mrope_call import Geometry, Tensors

# On a CPU, the fp32 copy is made this many elements a thread at a time, to stay in cache.
_CPU_BLOCK = 512 * 1024


def rotate(tensors: Tensors, geometry: Geometry, norm_eps: float) -> None:
    q, k, positions, cache, q_weight, k_weight, v, key_buffer, value_buffer, slots = tensors
    tokens = q.shape[0]
    # Without the norm, only the lanes that rotate are needed.
    lanes = geometry.head_size if geometry.norm else cache.shape[1]
    whole = [
        x.as_strided((tokens, heads, lanes), (x.stride(0), geometry.head_size, 1))
        for x, heads in ((q, geometry.q_heads), (k, geometry.k_heads))
    ]
    whole.append(_angles(positions, cache, geometry))

    per_token = (geometry.q_heads + geometry.k_heads) * lanes
    step = -(-_CPU_BLOCK * torch.get_num_threads() // per_token) if q.is_cpu else tokens
    blocks = zip(*(x.split(step) for x in whole), strict=True) if tokens > step else [whole]
    for q_block, k_block, angles in blocks:
        _rotate_block(q_block, k_block, angles, (q_weight, k_weight), norm_eps, geometry.neox)

    if v is not None and key_buffer is not None and value_buffer is not None and slots is not None:
        _write_rows(key_buffer, slots, k)
        _write_rows(value_buffer, slots, v)


def _rotate_block(
    q: torch.Tensor,
    k: torch.Tensor,
    angles: torch.Tensor,
    weights: tuple[torch.Tensor | None, ...],
    eps: float,
    neox: bool,
) -> None:
    (tokens, q_heads, lanes), k_heads, rotary = q.shape, k.shape[1], angles.shape[2]
    # q and k share one fp32 copy, which halves the number of operations.
    work = q.new_empty((tokens, q_heads + k_heads, lanes), dtype=torch.float32)
    shares = work.split_with_sizes((q_heads, k_heads), 1)
    for x, share, weight in zip((q, k), shares, weights, strict=True):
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
    q.copy_(shares[0])
    k.copy_(shares[1])


def _angles(positions: torch.Tensor, cache: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """(tokens, 1, rotary) in fp32: each pair's cos, then its sin, from its own axis."""
    tokens, (length, rotary) = positions.shape[-1], cache.shape
    # A position outside the cache takes its last row.
    rows = positions.clamp(-1, length - 1).remainder_(length)
    if rows.ndim == 1:
        return cache.index_select(0, rows).float().unsqueeze(1)
    side_by_side = cache.index_select(0, rows.T.flatten()).view(tokens, 3 * rotary).float()
    return side_by_side.index_select(1, _columns(geometry, cache.device)).unsqueeze(1)


@functools.cache
def _columns(geometry: Geometry, device: torch.device) -> torch.Tensor:
    """Where each cos and sin is, in a token's three cache rows laid side by side."""
    axes = geometry.axes * 2
    return torch.tensor([axis * len(axes) + lane for lane, axis in enumerate(axes)], device=device)


def _write_rows(buffer: torch.Tensor, slots: torch.Tensor, x: torch.Tensor) -> None:
    """Dropping the skipped tokens would need a sync, so they write row 0 back to itself."""
    rows = buffer.flatten(1)
    live = (slots > 0) & (slots < len(rows))
    rows.index_copy_(0, (slots * live).long(), torch.where(live[:, None], x, rows[0]))
