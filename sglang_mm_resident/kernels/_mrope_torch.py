"""The MRoPE kernel's twin in plain torch. It never reads a tensor's values on the host."""

import torch

from sglang_mm_resident.kernels._mrope_call import Geometry, Tensors


def rotate(tensors: Tensors, geometry: Geometry, norm_eps: float) -> None:
    q, k, positions, cache, q_weight, k_weight, v, key_buffer, value_buffer, slots = tensors
    axes = torch.tensor(geometry.axes * 2, device=q.device)
    rows = positions.clamp(0, len(cache) - 1).long().expand(3, -1)[axes].T
    cos, sin = cache.gather(0, rows).float().unsqueeze(1).chunk(2, -1)
    pairs = len(geometry.axes)
    for x, weight in ((q, q_weight), (k, k_weight)):
        heads = x.unflatten(1, (-1, geometry.head_size))
        if weight is None:
            heads = heads[..., : 2 * pairs]
        y = heads.float()
        if weight is not None:
            y = torch.rms_norm(y, weight.shape, weight.float(), norm_eps)
        a, b = (
            (y[..., :pairs], y[..., pairs : 2 * pairs])
            if geometry.neox
            else (y[..., : 2 * pairs : 2], y[..., 1 : 2 * pairs : 2])
        )
        kept = a * sin
        a.mul_(cos).addcmul_(b, sin, value=-1)
        torch.addcmul(kept, b, cos, out=b)
        heads.copy_(y)
    if slots is not None:
        live = (slots > 0) & (slots < len(key_buffer))
        index = (slots * live).long()
        for buffer, x in ((key_buffer, k), (value_buffer, v)):
            rows = buffer.flatten(1)
            rows.index_copy_(0, index, torch.where(live[:, None], x, rows[0]))
