"""How much of a burst the real scheduler reads before its next step."""

import pytest
import zmq
from sglang.srt.managers.scheduler_components import request_receiver

from sglang_mm_resident._srt.mixed import intake
from sglang_mm_resident._srt.mixed.pace import Pace
from sglang_mm_resident._srt.state import STATE

pytestmark = pytest.mark.parametrize("rig", ["torch"], indirect=True)
BURST = list(range(10))


def polls(rig, monkeypatch, share):
    """What each poll reads of the burst, if a request takes this share of a step's allowance."""
    receiver, unread, read = rig.scheduler.request_receiver, list(BURST), []

    def receive(socket, flags):
        if socket is not receiver.recv_from_tokenizer or not unread:
            raise zmq.Again
        return unread.pop(0)

    monkeypatch.setattr(request_receiver, "sock_recv", receive)
    monkeypatch.setattr(
        intake, "perf_counter", lambda: -len(unread) * share * intake.SECONDS_A_STEP
    )
    while got := receiver._pull_raw_reqs():
        read.append(got)
    assert [request for poll in read for request in poll] == BURST
    return [len(poll) for poll in read]


@pytest.mark.parametrize(("share", "sizes"), [(0.01, [10]), (0.3, [4, 4, 2]), (5, [1] * 10)])
@pytest.mark.parametrize("mixed", [False, True])
def test_streams_wait_for_only_part_of_a_burst(rig, monkeypatch, share, sizes, mixed):
    rig.decoding((5,))
    if mixed:
        rig.admit(7)
    assert rig.step().forward_mode.name == ("MIXED" if mixed else "DECODE")
    assert polls(rig, monkeypatch, share) == sizes


def test_with_no_stream_a_burst_is_read_whole(rig, monkeypatch):
    assert polls(rig, monkeypatch, 5) == [10]
    rig.admit(7)
    assert rig.step().forward_mode.name == "EXTEND"
    assert polls(rig, monkeypatch, 5) == [10]


def test_without_mixed_steps_a_burst_is_read_whole(rig, monkeypatch):
    rig.decoding((5,))
    assert rig.step().forward_mode.is_decode()
    monkeypatch.delitem(STATE._parts, Pace)
    assert polls(rig, monkeypatch, 5) == [10]
