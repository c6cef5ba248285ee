"""How much of a burst the real scheduler reads before its next step."""

import itertools
from array import array

import pytest
import zmq
from sglang.srt.managers import io_struct
from sglang.srt.runtime_context import get_schedule
from sglang.srt.sampling.sampling_params import SamplingParams

from sglang_mm_resident._srt.steps import intake

pytestmark = pytest.mark.parametrize("rig", ["torch"], indirect=True)
UNSET = dict.fromkeys(("input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"))
BURST = [
    io_struct.TokenizedGenerateReqInput(
        rid=str(number),
        input_text="",
        input_ids=array("q", [1]),
        sampling_params=SamplingParams(),
        **UNSET | {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0},
        stream=False,
    )
    for number in range(10)
]


def polls(rig, monkeypatch, share, messages=BURST):
    """What each poll reads, if a message takes this share of a visit's allowance."""
    receiver, read, reads = rig.scheduler.request_receiver, [], [0]
    real, recv = receiver.recv_from_tokenizer, intake.Inbox.recv

    def counted(inbox, flags):
        reads[0] += 1
        return recv(inbox, flags)

    monkeypatch.setattr(intake.Inbox, "recv", counted)
    monkeypatch.setattr(intake, "perf_counter", lambda: reads[0] * share * intake.SECONDS_A_VISIT)
    with zmq.Context() as context, context.socket(zmq.PULL) as inward:
        inward.bind("inproc://burst")
        with context.socket(zmq.PUSH) as outward:
            outward.connect("inproc://burst")
            for message in messages:
                io_struct.sock_send(outward, message)
        object.__setattr__(receiver, "recv_from_tokenizer", inward)
        try:
            while got := receiver._pull_raw_reqs():
                read.append(got)
        finally:
            object.__setattr__(receiver, "recv_from_tokenizer", real)
    assert [each.rid for each in itertools.chain(*read)] == [each.rid for each in messages]
    return [len(poll) for poll in read]


def stream(rig, streams=True):
    rig.admit(5, new_tokens=50, stream=streams)
    assert [rig.step().forward_mode.name for _ in range(2)] == ["EXTEND", "DECODE"]


@pytest.mark.parametrize(("share", "sizes"), [(0.01, [10]), (0.3, [4, 4, 2]), (5, [1] * 10)])
@pytest.mark.parametrize("mixed", [False, True])
def test_streams_wait_for_only_part_of_a_burst(rig, monkeypatch, share, sizes, mixed):
    stream(rig)
    if mixed:
        rig.admit(7)
    assert rig.step().forward_mode.name == ("MIXED" if mixed else "DECODE")
    assert polls(rig, monkeypatch, share) == sizes


@pytest.mark.parametrize("pickled", [True, False])
@pytest.mark.parametrize(
    "command", [io_struct.AbortReq(rid="3"), io_struct.PauseGenerationReqInput(mode="in_place")]
)
def test_a_command_is_read_at_once_behind_those_before_it(rig, monkeypatch, command, pickled):
    monkeypatch.setattr(io_struct, "_USE_PICKLE_IPC", pickled)
    stream(rig)
    assert polls(rig, monkeypatch, 5, [*BURST[:7], command, *BURST[7:]]) == [8, 1, 1, 1]


def test_with_priorities_a_burst_is_read_whole(rig, monkeypatch):
    stream(rig)
    with get_schedule().override(enable_priority_scheduling=True):
        assert polls(rig, monkeypatch, 5) == [10]


def test_with_no_stream_a_burst_is_read_whole(rig, monkeypatch):
    assert polls(rig, monkeypatch, 5) == [10]
    stream(rig, streams=False)
    assert polls(rig, monkeypatch, 5) == [10]


def test_without_mixed_steps_a_burst_is_read_whole(rig, monkeypatch):
    stream(rig)
    monkeypatch.setattr(rig.ours, "pace", None)
    assert polls(rig, monkeypatch, 5) == [10]
