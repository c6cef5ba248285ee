"""The start-up check of the position kernels. It also compiles every variant."""

import itertools

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._switches import PLUGIN
from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._positions import launch, twin
from sglang_mm_resident.kernels._positions.op import INDEX_DTYPES


def check(num_slots: int, device: torch.device) -> None:
    random = selfcheck.generator()
    deltas = torch.randint(-500, 500, (num_slots,), generator=random)
    lengths = torch.tensor([1, 700, 2, 33, 4], dtype=torch.int32)
    starts = lengths.cumsum(0, dtype=torch.int32) - lengths
    on_device = launch if uses_triton(deltas.to(device)) else twin
    for index_type, slot_type in itertools.product(INDEX_DTYPES, repeat=2):
        indices = torch.randint(500, 9000, (750,), generator=random, dtype=index_type)
        slots = torch.randint(num_slots, (5,), generator=random, dtype=slot_type)
        for name, *arguments in (
            ("decode", indices[:5], slots, deltas),
            ("uniform", indices, slots, deltas),
            ("ragged", indices, slots, deltas, starts, lengths),
        ):
            with selfcheck.checking("position", PLUGIN):
                got = getattr(on_device, name)(*(tensor.to(device) for tensor in arguments))
                selfcheck.require_close(name, got, getattr(twin, name)(*arguments))
