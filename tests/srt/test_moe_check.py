"""The start-up check passes the real kernel and stops a launch on each kind of fault."""

import pytest
import torch

from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt.moe.calls import Checked
from sglang_mm_resident._srt.moe.check import MaskedShape, RoutedShape
from sglang_mm_resident.kernels._silu_fp8 import launch as silu_launch
from sglang_mm_resident.kernels._silu_fp8 import routed
from sglang_mm_resident.kernels._silu_fp8 import twin as silu_twin
from sglang_mm_resident.kernels._silu_fp8.spec import Quantisation

PACKED = Quantisation(scale_format="ue8m0_packed")


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setattr("sglang_mm_resident._srt.moe.check._ROWS", 160)


def check(device, spec, experts=4):
    Checked().add(MaskedShape(device, torch.bfloat16, experts, 256, spec))


def check_with(monkeypatch, device, spec, damage):
    """Checks a kernel that is right until `damage(codes, scales)`. Row (0, 0) is live."""

    def launch(x, counts, codes, scales, spec, chip):
        silu_twin.twin(x, counts, codes, scales, spec)
        damage(codes.view(torch.uint8), scales)

    monkeypatch.setattr(silu_launch, "launch", launch)
    check(device, spec)


# A limit of 1.75 puts many clamped values on a tie, which the two may round apart.
@pytest.mark.parametrize(
    ("experts", "spec"),
    [
        (1, Quantisation(limit=1.75)),
        (33, Quantisation(32, "ue8m0_packed", alpha=1.702, limit=7.0)),
    ],
)
def test_the_kernel_passes_and_leaves_the_random_stream_alone(device, experts, spec):
    before = torch.get_rng_state()
    check(device, spec, experts)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("spec", "damage", "message"),
    [
        (Quantisation(), lambda codes, scales: codes[1, 0, 0].zero_(), "dead row"),
        (PACKED, lambda codes, scales: scales[2, 1].zero_(), "dead row"),
        (PACKED, lambda codes, scales: scales[0, 0].bitwise_or_(1 << 24), "padding"),
        (PACKED, lambda codes, scales: scales[0, 0].add_(1), "more than one code"),
        (Quantisation(), lambda codes, scales: codes[0, 0, 0].fill_(0x7F), "more than one code"),
        (
            Quantisation(),
            lambda codes, scales: codes[0, 0].bitwise_xor_(0x80),
            "more than one code",
        ),
        (Quantisation(), lambda codes, scales: codes[0].bitwise_and_(0xFE), "of the values differ"),
        (Quantisation(), lambda codes, scales: scales[0].mul_(1.001), "of the values differ"),
        (Quantisation(), lambda codes, scales: 1 / 0, "failed to run .ZeroDivisionError"),
    ],
)
def test_a_fault_stops_the_launch_and_names_the_switch(monkeypatch, device, spec, damage, message):
    with pytest.raises(LaunchError, match=f"{message}.*SGLANG_MM_RESIDENT_MOE=0"):
        check_with(monkeypatch, device, spec, damage)


def test_a_scale_on_the_other_side_of_a_boundary_is_no_fault(monkeypatch, device):
    def double_the_first_scale(codes, scales):
        group = codes[0, 0, :128].view(torch.float8_e4m3fn)
        group.copy_(group.float() / 2)
        scales[0, 0, 0] += 1

    check_with(monkeypatch, device, PACKED, double_the_first_scale)


@pytest.mark.parametrize("forgotten", [{"padding": 6}, {"rows_an_expert": 8}])
def test_a_routed_kernel_that_misreads_its_routing_stops_the_launch(monkeypatch, device, forgotten):
    right = routed.launch
    monkeypatch.setattr(
        routed, "launch", lambda x, routing, *out: right(x, routing._replace(**forgotten), *out)
    )
    with pytest.raises(LaunchError, match="dead row"):
        Checked().add(RoutedShape(device, torch.bfloat16, 384, 128))
