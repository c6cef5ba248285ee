"""The routed SiLU + FP8 kernel, against the float64 formula."""

import pytest
import torch

from bench.kernels.moe import sort_by_expert
from sglang_mm_resident.kernels._silu_fp8 import routed
from tests.kernels import aot
from tests.kernels import silu_formula as f


def routings(ids, block=4):
    """Each routing of these experts' ids, with which of its rows are live."""
    sources, experts, length = sort_by_expert(ids, block, 5)
    sorted_live = (sources < len(ids)) & (experts.repeat_interleave(block)[: len(sources)] >= 0)
    sources[length:] = 0  # SGLang may leave anything here
    yield routed.Routing(), torch.ones_like(ids, dtype=torch.bool)
    yield routed.Routing(ids), ids >= 0
    yield routed.Routing(experts, block, sources, length, len(ids)), sorted_live


@pytest.mark.parametrize(
    ("hidden", "group_size", "dtype"),
    [(768, 128, torch.bfloat16), (512, 128, torch.float16), (96, 32, torch.bfloat16)],
)
def test_live_rows_are_right_and_dead_ones_untouched(device, hidden, group_size, dtype):
    ids = torch.randint(-1, 5, (37,), generator=torch.Generator().manual_seed(0))
    for routing, live in routings(ids.int().to(device)):
        live = live.cpu()
        x = f.activations(1, len(live), hidden, device, dtype)[0]
        x[~live] = torch.nan
        outputs = f.marked(routed.empty_outputs(x, group_size))
        routed.launch(x, routing, *outputs)
        f.assert_close(outputs, live, *f.formula(x.cpu()[live], group_size))
        for output in outputs:
            assert (f.rows_of(output, ~live).view(torch.uint8) == f.UNWRITTEN).all()


def compile_for_hopper():
    launches = []
    for rows in (1, 16, 37):
        for routing, live in routings(torch.zeros(rows, dtype=torch.int32), block=rows):
            x = torch.empty(len(live), 1536, dtype=torch.bfloat16)
            call = (x, routing, *routed.empty_outputs(x, 128), aot.CHIPS["sm_90"])
            launches += aot.capture(lambda call=call: routed.launch(*call))
    variants = {launch.variant("sm_90"): launch for launch in launches}
    return [launch.compile("sm_90").asm["ptx"] for launch in variants.values()]


def test_each_routing_compiles_once_and_waits_before_it_reads_x():
    compiled = aot.without_interpreter(compile_for_hopper)
    assert len(compiled) == 3
    for ptx in compiled:
        before, after = ptx.split("griddepcontrol.wait")
        assert "ld.global.v4" in after and "ld.global.v4" not in before
        assert "st.global" not in before
