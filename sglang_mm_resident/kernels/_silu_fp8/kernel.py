"""The Triton kernel for SiLU-multiply + FP8.

The live rows of all experts form one sequence. Worker w of W takes rows w, w + W, w + 2W and so
on, so each gets the same share whatever the routing, and prefetching runs on across experts.
The grid is (tiles of columns, workers).
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    LIMIT_AFTER_SILU: tl.constexpr,
) -> tl.tensor:
    if LIMIT is not None:
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        if not LIMIT_AFTER_SILU:
            gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if ALPHA is None:
        decay = tl.exp2(gate * -_LOG2_E)
    else:
        decay = tl.exp2(gate * (-_LOG2_E * ALPHA))
        up += 1.0
    # 1 / y as rsqrt(y) squared, which is faster than Triton's division.
    root = tl.rsqrt(1.0 + decay)
    gate = gate * root * root
    if LIMIT_AFTER_SILU:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return gate * up


@triton.jit
def _exponent_byte(peak: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """127 + ceil(log2(peak / LARGEST)), exactly: a larger mantissa carries into the exponent."""
    largest_bits = tl.full((), LARGEST, tl.float32).to(tl.int32, bitcast=True)
    return ((peak.to(tl.int32, bitcast=True) - largest_bits + 0x7FFFFF) >> 23) + 127


@triton.jit
def _power_of_two(exponent_byte: tl.tensor) -> tl.tensor:
    return (exponent_byte << 23).to(tl.float32, bitcast=True)


@triton.jit
def _packed_byte(scale_row: tl.tensor, groups: tl.tensor, column_stride: tl.tensor) -> tl.tensor:
    words = scale_row + groups // 4 * column_stride
    return words.to(tl.pointer_type(tl.uint8)) + groups % 4


# These arguments change with T, so Triton must not compile a variant for their values.
@triton.jit(
    do_not_specialize=["counts_ptr", "tokens", "scale_expert_stride", "scale_column_stride"]
)
def silu_mul_fp8_kernel(
    x_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    tokens: tl.int32,
    count_stride: tl.int64,
    x_expert_stride: tl.int64,
    x_token_stride: tl.int64,
    code_expert_stride: tl.int64,
    code_token_stride: tl.int64,
    scale_expert_stride: tl.int64,
    scale_token_stride: tl.int64,
    scale_column_stride: tl.int64,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_FORMAT: tl.constexpr,
    LARGEST: tl.constexpr,
    SMALLEST_PEAK: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    LIMIT_AFTER_SILU: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    experts = tl.arange(0, EXPERT_LANES)
    counts = tl.load(counts_ptr + experts * count_stride, mask=experts < EXPERTS, other=0)
    counts = tl.minimum(tl.maximum(counts, 0), tokens).to(tl.int32)
    starts = tl.cumsum(counts, 0) - counts
    tile = tl.program_id(0)
    first_groups = tile * (BLOCKS * BLOCK_GROUPS) + tl.arange(0, BLOCK_GROUPS)

    for row in tl.range(tl.program_id(1), tl.sum(counts), tl.num_programs(1), num_stages=STAGES):
        # How far this row is past each expert's first. Read as unsigned, a negative distance is
        # huge, so the smallest is the row's token, and the top bits count the later experts.
        distances = (row - starts).to(tl.uint32, bitcast=True)
        token = tl.min(distances).to(tl.int64)
        expert = (EXPERT_LANES - 1 - tl.sum(distances >> 31)).to(tl.int64)
        x_row = x_ptr + expert * x_expert_stride + token * x_token_stride
        code_row = codes_ptr + expert * code_expert_stride + token * code_token_stride
        scale_row = scales_ptr + expert * scale_expert_stride + token * scale_token_stride

        for block in tl.static_range(BLOCKS):
            groups = first_groups + block * BLOCK_GROUPS
            # The second term is a constant: when the tiles fit exactly, no mask is compiled.
            real = (groups < GROUPS) | (GROUPS % (BLOCKS * BLOCK_GROUPS) == 0)
            columns = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)
            gate = tl.load(x_row + columns, mask=real[:, None]).to(tl.float32)
            up = tl.load(x_row + GROUPS * GROUP_SIZE + columns, mask=real[:, None]).to(tl.float32)
            values = activate(gate, up, ALPHA, LIMIT, LIMIT_AFTER_SILU)

            peak = tl.maximum(tl.max(tl.abs(values), axis=1), SMALLEST_PEAK)
            if SCALE_FORMAT == "fp32":
                scale = peak * (1.0 / LARGEST)
                inverse = 1.0 / scale
            else:
                exponent = _exponent_byte(peak, LARGEST)
                scale = _power_of_two(exponent)
                inverse = _power_of_two(254 - exponent)
            # No clamp: the peak lands within an fp32 rounding of LARGEST.
            codes = (values * inverse[:, None]).to(codes_ptr.dtype.element_ty)
            tl.store(code_row + columns, codes, mask=real[:, None])
            if SCALE_FORMAT == "ue8m0_packed":
                bytes_ptr = _packed_byte(scale_row, groups, scale_column_stride)
                tl.store(bytes_ptr, exponent.to(tl.uint8), mask=real)
            else:
                # Other workers write the neighbouring scales, so keep this line in L2 for them.
                at = scale_row + groups * scale_column_stride
                tl.store(at, scale, mask=real, eviction_policy="evict_last")

        if SCALE_FORMAT == "ue8m0_packed" and GROUPS % 4 != 0:
            last_word = GROUPS // 4 * 4 + tl.arange(0, 4)
            padding_ptr = _packed_byte(scale_row, last_word, scale_column_stride)
            tl.store(padding_ptr, 0, mask=(last_word >= GROUPS) & (tile == 0))
