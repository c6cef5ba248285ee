"""How the real scheduler cuts prompts while requests decode."""

from unittest import mock

import pytest
import torch

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.compat import MultimodalInputs
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import VisionRunner
from tests.scheduler.formula import Grid, prompt_positions

STEP, IDLE_CHUNK = 24, 200


@pytest.fixture
def rig(started, monkeypatch):
    """The rig's images have no pixels, so the model sees only their placeholders."""
    started.reset("torch")
    assert started.scheduler.flush_cache()
    forward, started.media_seen = started._forward, []

    def without_media(forward_batch, *args, **kwargs):
        started.media_seen.append(forward_batch.mm_inputs)
        forward_batch.mm_inputs = None
        return forward(forward_batch, *args, **kwargs)

    monkeypatch.delitem(STATE._parts, VisionRunner)
    monkeypatch.setattr(started, "_forward", without_media)
    monkeypatch.setattr(started.scheduler, "chunked_prefill_size", IDLE_CHUNK)
    monkeypatch.setattr(started.ours.pace, "step_tokens", STEP)
    with torch.no_grad():
        yield started
        started.clear()


def admit(rig, *parts):
    """Each part is a number of text tokens, or a Grid."""
    # No other prompt has this token, so none shares a cached prefix.
    tokens = [256 + len(rig.scheduler.waiting_queue)] * len(prompt_positions(parts))
    req, start = rig.request(*parts, new_tokens=50, tokens=tokens), 0
    for part in parts:
        size = len(prompt_positions([part]))
        if isinstance(part, Grid):
            span = (start, start + size - 1)
            item = mock.Mock(offsets=[span], feature=None, model_specific_data={})
            req.multimodal_inputs.mm_items.append(item)
        start += size
    return rig.submit(req)


def pieces(rig):
    """The prompt tokens of each request in each step, until all of them decode."""
    steps = []
    while not (batch := rig.step()).forward_mode.is_decode():
        steps.append(batch.extend_lens[: len(batch.reqs) - len(batch.decoding_reqs or ())])
    return steps


def reported():
    return status.snapshot(0)["mixed"]


def test_with_nothing_decoding_prompts_go_in_large_pieces(rig):
    for _ in range(3):
        admit(rig, 2, Grid(1, 5, 8), 3)
    assert pieces(rig) == [[45, 45, 45]]


def test_decode_rows_count_against_the_step(rig):
    rig.decoding((5,), (6,))
    admit(rig, 50)
    assert pieces(rig) == [[22], [22], [6]]
    assert reported().get("eager_steps", 0) + reported().get("replayed_steps", 0) == 3
    assert ("replayed_steps" in reported()) == (rig.device.type == "cuda")


def test_prompts_keep_half_a_step_however_many_decode(rig, monkeypatch):
    rig.decoding(*[(3,)] * 9)
    monkeypatch.setattr(rig.ours.pace, "step_tokens", 8)
    admit(rig, 10)
    assert pieces(rig) == [[4], [4], [2]]


@pytest.mark.parametrize(
    ("streams", "expected"),
    [(1, [639, 639, 22]), (2, [638, 318, 254, 90]), (8, [248] * 5 + [60])],
)
def test_pieces_follow_the_backlog_of_each_stream(rig, monkeypatch, streams, expected):
    rig.decoding(*[(3,)] * streams)
    monkeypatch.setattr(rig.ours.pace, "step_tokens", 640)
    monkeypatch.setattr(rig.scheduler, "chunked_prefill_size", 1024)
    admit(rig, 1300)
    assert [piece for (piece,) in pieces(rig)] == expected


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([(1, Grid(1, 3, 5), 1)] * 2, [[17], [17]]),
        ([(1, Grid(1, 2, 4), 1)] * 2, [[10, 10]]),
        ([(1, Grid(1, 3, 5), 2, Grid(1, 3, 5), 1)], [[18], [16]]),
        ([(1, Grid(1, 5, 6), 2, Grid(1, 5, 6), 1)], [[23], [23], [18]]),
        ([(1, Grid(1, 3, 5), 1), (4,)], [[17, 4]]),
    ],
    ids=["two requests", "small images", "two in one prompt", "above the limit", "then text"],
)
def test_a_step_starts_only_the_images_that_fit_its_tower(rig, prompts, expected):
    rig.decoding((5,))
    for parts in prompts:
        admit(rig, *parts)
    assert pieces(rig) == expected


def test_the_model_sees_no_decode_rows_media(rig):
    rig.decoding((2, Grid(1, 2, 2)), (3, Grid(1, 2, 3)))
    req = admit(rig, 1, Grid(1, 2, 2))
    batch = rig.step()
    assert rig.media_seen[-1] == [req.multimodal_inputs, None, None]
    assert all(isinstance(media, MultimodalInputs) for media in batch.multimodal_inputs)


def test_a_stream_that_cannot_be_mixed_takes_turns_with_the_prompt(rig):
    rig.admit(5, new_tokens=50, token_type_ids=[0] * 5)
    rig.step(), rig.step()
    admit(rig, 60)
    modes = [rig.step().forward_mode.name for _ in range(6)]
    assert modes == ["EXTEND", "DECODE"] * 3
    assert reported()["unmixed_steps"] == 3


@pytest.mark.parametrize(("stream_asks", "prompt_asks"), [(1, 0), (0, 1), (1, 1)])
def test_logprobs_are_mixed_and_are_those_of_a_lone_request(rig, stream_asks, prompt_asks):
    def submit(length, asks):
        tokens, top = list(range(length, 2 * length)), {"top_logprobs_num": 2 * asks}
        req = rig.request(length, new_tokens=9, tokens=tokens, return_logprob=bool(asks), **top)
        req.logprob_start_len = length // 2 if asks else -1
        return rig.submit(req)

    def serve(between):
        assert rig.scheduler.flush_cache()
        reqs = [submit(6, stream_asks)]
        between()
        reqs.append(submit(60, prompt_asks))
        rig.drain()
        names = "input_token", "input_top", "output_token", "output_top"
        lists = (getattr(req.logprob, f"{name}_logprobs_val") for req in reqs for name in names)
        return [torch.tensor([x for x in each or () if x is not None]) for each in lists]

    alone, together = serve(rig.drain), serve(lambda: (rig.step(), rig.step()))
    tolerance = 1e-4 if rig.runner.dtype == torch.float32 else 0.1
    torch.testing.assert_close(together, alone, atol=tolerance, rtol=0)
    assert sum(map(len, alone)) == stream_asks * 2 * (2 + 9) + prompt_asks * 2 * (29 + 9)
    assert reported().get("eager_steps", 0) + reported().get("replayed_steps", 0) == 3
    assert not reported().get("unmixed_steps")


def test_the_prefix_cache_gets_a_prompt_once_a_chunk_and_at_its_end(rig, monkeypatch):
    rig.decoding((5,), (6,))
    monkeypatch.setattr(rig.scheduler, "chunked_prefill_size", 60)
    req, cached = admit(rig, 100), set()
    while not req.output_ids:
        rig.step()
        cached.add(req.kv.cache_protected_len)
    # A piece is cached as the next step begins, so the last step hides the one before it.
    assert cached == {0, 66, 100}


def load_writer(rig, monkeypatch, seconds_a_report):
    writer = mock.Mock(publish_counter=0, publish_interval=100)
    monkeypatch.setattr(rig.scheduler, "load_snapshot_writer", writer)
    monkeypatch.setattr("sglang_mm_resident._srt.steps.pieces.SECONDS_A_REPORT", seconds_a_report)
    return writer


@pytest.mark.parametrize(("seconds", "reports"), [(0, 5), (3600, 1)])
def test_pieces_report_the_load_by_the_clock(rig, monkeypatch, seconds, reports):
    rig.decoding((5,), (6,))
    writer = load_writer(rig, monkeypatch, seconds)
    monkeypatch.setattr(rig.ours.pace, "reported_at", -3600)
    admit(rig, 100)
    assert len(pieces(rig)) == 5
    assert writer.write.call_count == reports


def test_going_idle_after_a_mixed_step_reports_the_load_at_once(rig, monkeypatch):
    rig.decoding((5,), (6,))
    admit(rig, 10)
    assert rig.step().decoding_reqs
    writer = load_writer(rig, monkeypatch, float("inf"))
    # As the event loop does when it finds no batch. It may then sleep.
    monkeypatch.setattr(rig.scheduler, "_sched_idled", True)
    rig.scheduler.publish_load_snapshot(force=True)
    assert writer.write.call_count == 1


def test_pieces_end_where_pages_do(rig, monkeypatch):
    rig.decoding((5,), (6,))
    monkeypatch.setattr(rig.scheduler, "page_size", 4)
    admit(rig, 3, Grid(1, 2, 5), 1, Grid(1, 4, 4), 40)
    assert pieces(rig) == [[12], [20], [20], [18]]


@pytest.mark.parametrize("field", [{"token_type_ids": [0] * 60}, {"bidir_prefix_len": 10}])
def test_a_request_that_we_know_nothing_of_gets_stocks_step(rig, field):
    rig.decoding((5,))
    rig.admit(7), rig.admit(60, new_tokens=9, **field)
    assert [rig.step().extend_lens for _ in range(2)] == [[7, 1], [60]]
    admit(rig, 30)
    assert [rig.step().forward_mode.name for _ in range(4)] == ["DECODE", "EXTEND"] * 2


def pooling(rig, tokens):
    asked = {
        "return_logprob": True,
        "token_ids_logprob": [3],
        "token_indices_to_pool": [5, tokens - 1],
    }
    return rig.admit(tokens, tokens=[9] * tokens, new_tokens=0, **asked)


def test_pooled_positions_are_read_in_one_step_or_refused(rig):
    rig.decoding((5,))
    reqs = [pooling(rig, tokens) for tokens in (150, 150, IDLE_CHUNK + 1)]
    reqs[0].logprob_start_len = 0
    while not all(req.finished() for req in reqs):
        rig.step()
    first, second, refused = reqs
    assert len(first.logprob.input_token_ids_logprobs_val) == 2
    assert (second.finished_reason.to_json()["type"], second.cached_tokens) == ("length", 0)
    assert refused.finished_reason.status_code == 400
    assert "--chunked-prefill-size is 200" in refused.finished_reason.message
