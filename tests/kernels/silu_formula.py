"""SiLU-multiply + FP8 in float64, and how outputs are held to it."""

import torch

LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 224}
UNWRITTEN = 0x55
# Eight fp32 roundings. A GPU's exp2 and rsqrt are each good to about two.
SCALE_TOLERANCE = 8 * 2.0**-23


def activation(x, alpha=None, limit=None, limit_after_silu=False):
    gate, up = x.cpu().double().chunk(2, dim=-1)
    cap = limit or torch.inf
    up = up.clamp(-cap, cap)
    if limit_after_silu:
        return (gate * gate.sigmoid()).clamp_max(cap) * up
    gate = gate.clamp_max(cap)
    return gate * (alpha * gate).sigmoid() * (up + 1) if alpha else gate * gate.sigmoid() * up


def formula(x, group_size=128, scale_format="fp32", fp8_dtype=torch.float8_e4m3fn, **options):
    """Signed code numbers and float64 scales, for rows of any leading shape."""
    values = activation(x, **options).unflatten(-1, (-1, group_size))
    scales = values.abs().amax(-1).clamp_min(1e-10) / LARGEST[fp8_dtype]
    if scale_format != "fp32":
        scales = scales.log2().ceil().exp2()
    scaled = (values / scales[..., None]).flatten(-2)
    # A search of the table, since torch would round a float64 twice on its way to FP8.
    table = torch.arange(127, dtype=torch.uint8).view(fp8_dtype).double()
    midpoints = (table[1:] + table[:-1]) / 2
    down, up = (torch.bucketize(scaled.abs(), midpoints, right=right) for right in (False, True))
    return torch.where(down % 2 == 0, down, up) * scaled.sign().long(), scales


def code_numbers(codes):
    """Neighbouring FP8 values get neighbouring integers; both zeros get 0."""
    assert not codes.float().isnan().any()
    raw = codes.view(torch.uint8).long()
    return torch.where(raw < 128, raw, 128 - raw)


def scale_values(scales, groups):
    if scales.dtype != torch.int32:
        return scales.double()
    exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
    assert not exponents[..., groups:].any(), "padding bytes must be zero"
    return (exponents[..., :groups] - 127).double().exp2()


def live_rows(counts, tokens):
    return torch.arange(tokens) < counts.cpu()[:, None]


def rows_of(tensor, rows):
    """Indexes through integers, since FP8 tensors lack most operators."""
    as_integers = tensor.cpu().view(torch.uint8 if tensor.itemsize == 1 else torch.int32)
    return as_integers[rows].view(tensor.dtype)


def marked(tensors):
    for tensor in tensors:
        tensor.untyped_storage().fill_(UNWRITTEN)
    return tensors


def assert_close(outputs, live, numbers, scales):
    steps = (code_numbers(rows_of(outputs[0], live)) - numbers).abs()
    assert (steps <= 1).all()
    assert steps.sum() <= 0.001 * steps.numel()
    actual = scale_values(rows_of(outputs[1], live), scales.shape[-1])
    torch.testing.assert_close(actual, scales, rtol=SCALE_TOLERANCE, atol=0)


def assert_right(outputs, x, counts, **options):
    live = live_rows(counts, x.shape[1])
    assert_close(outputs, live, *formula(x.cpu()[live], **options))


def assert_dead_rows_untouched(outputs, counts):
    dead = ~live_rows(counts, outputs[0].shape[1])
    for output in outputs:
        assert (rows_of(output, dead).flatten().view(torch.uint8) == UNWRITTEN).all()


def activations(experts, tokens, hidden, device, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(hidden)
    return (2 * torch.randn(experts, tokens, 2 * hidden, generator=generator)).to(device, dtype)
