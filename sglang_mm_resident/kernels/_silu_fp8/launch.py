"""Chooses the tiles and the grid of the SiLU-multiply + FP8 kernel. It never reads a count."""

import functools
from dataclasses import dataclass

import torch

from sglang_mm_resident.kernels import _tuning
from sglang_mm_resident.kernels._chip import Chip, chip_of
from sglang_mm_resident.kernels._silu_fp8.kernel import silu_mul_fp8_kernel
from sglang_mm_resident.kernels._silu_fp8.spec import LARGEST_CODE, SMALLEST_PEAK, Quantisation

# A thread loads this many 16-bit values at once, 16 bytes. With two such loads side by side, each
# would use only half of every 32-byte memory sector.
_LANE_ELEMENTS = 8
_FEWEST_WORKERS = 64
_MOST_WORKERS = 65535  # CUDA's limit on a grid's second axis
TABLE_NAME = "silu_mul_fp8"


@_tuning.settings_of(TABLE_NAME)
@dataclass(frozen=True)
class Settings:
    warps: int = 1
    stages: int = 4
    # A block is one load by each thread. A program finds a row once for all of its blocks.
    most_blocks: int = 3
    # The size of the resident grid, whose programs all run at once and share whatever rows come.
    programs_per_multiprocessor: int = 8
    # When many rows are expected, the grid grows until a program has only this many. The GPU then
    # starts programs in order, which keeps their accesses close together in memory.
    rows_per_program: int = 4

    def __post_init__(self) -> None:
        if self.warps not in (1, 2, 4):
            raise ValueError(f"warps must be 1, 2 or 4, not {self.warps}")
        limits = {"stages": 6, "most_blocks": 4}
        limits |= {"programs_per_multiprocessor": 64, "rows_per_program": 64}
        for name, most in limits.items():
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be 1 to {most}, not {getattr(self, name)}")


def table_key(hidden: int, group_size: int) -> str:
    return f"hidden={hidden} group_size={group_size}"


def settings_for(hidden: int, group_size: int) -> Settings:
    return _tuning.tuned(TABLE_NAME, table_key(hidden, group_size))


def launch(
    x: torch.Tensor,
    counts: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    spec: Quantisation,
    settings: Settings | None = None,
    chip: Chip | None = None,
    expected_rows: int = 0,
) -> None:
    chip = chip or chip_of(x.device)
    if spec.fp8_dtype == torch.float8_e4m3fnuz and x.is_cuda and not chip.amd:
        raise ValueError("fp8_dtype torch.float8_e4m3fnuz is for AMD GPUs; NVIDIA's lack it")
    experts, tokens, hidden = codes.shape
    settings = settings or settings_for(hidden, spec.group_size)
    groups = hidden // spec.group_size
    block_groups = settings.warps * chip.warp_lanes * _LANE_ELEMENTS // spec.group_size
    blocks, tiles = _tiling(-(-groups // block_groups), settings.most_blocks)
    resident = chip.multiprocessors * settings.programs_per_multiprocessor
    wanted = min(expected_rows, experts * tokens) // settings.rows_per_program
    workers = max(resident // tiles, wanted, _FEWEST_WORKERS)
    silu_mul_fp8_kernel[tiles, min(workers, experts * tokens, _MOST_WORKERS)](
        x,
        counts,
        codes,
        scales,
        tokens,
        counts.stride(0),
        *x.stride()[:2],
        *codes.stride()[:2],
        *scales.stride(),
        EXPERTS=experts,
        GROUPS=groups,
        GROUP_SIZE=spec.group_size,
        SCALE_FORMAT=spec.scale_format,
        LARGEST=LARGEST_CODE[spec.fp8_dtype],
        SMALLEST_PEAK=SMALLEST_PEAK,
        ALPHA=spec.alpha,
        LIMIT=spec.limit,
        LIMIT_AFTER_SILU=spec.limit_after_silu,
        # At least a whole warp, which NVIDIA reduces in one instruction.
        EXPERT_LANES=max(1 << (experts - 1).bit_length(), chip.warp_lanes),
        BLOCK_GROUPS=block_groups,
        BLOCKS=blocks,
        STAGES=settings.stages,
        num_warps=settings.warps,
    )


@functools.cache
def _tiling(row_blocks: int, most_blocks: int) -> tuple[int, int]:
    """(blocks a tile, tiles a row) with the least work. A tile's set-up counts as half a block."""
    options = [(blocks, -(-row_blocks // blocks)) for blocks in range(1, most_blocks + 1)]
    return min(options, key=lambda option: (option[0] + 0.5) * option[1])
