"""The client's figures, judged by SGLang's load generator on the same times."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from bench.errors import BenchError
from bench.serving import generator, guards
from bench.serving.traffic import Request
from tests.bench.accuracy_stubs import serve


def chunk(tokens, index=0, cached=0, prompt=100):
    meta = {"completion_tokens": tokens, "prompt_tokens": prompt, "cached_tokens": cached}
    return {"index": index, "meta_info": meta}


def reply_of(*timed_chunks, own_tokens=0):
    reply = generator.Reply(Request("/generate", {"stream": True}, own_tokens=own_tokens))
    for now, each in timed_chunks:
        reply.take(each, now)
    return reply


def test_the_figures_are_sglangs(monkeypatch):
    from sglang.benchmark import traffic_metrics, traffic_requests

    random, ours, theirs = np.random.default_rng(0), [], []
    for _ in range(20):
        times, new = random.uniform(0.01, 0.3, 12).cumsum(), random.integers(1, 4, 12)
        ours.append(reply_of(*zip(times, map(chunk, new.cumsum().tolist()), strict=True)))
        output = traffic_requests.RequestFuncOutput(
            success=True, latency=times[-1], output_len=new.sum()
        )
        timer, clock = traffic_requests._TokenTimer(output, 0), iter(times)
        monkeypatch.setattr(traffic_requests, "time", SimpleNamespace(perf_counter=clock.__next__))
        for count in new:
            timer.record(count)
        theirs.append(output)
    tokenizer = SimpleNamespace(encode=lambda *_, **__: [])
    expected = vars(traffic_metrics.calculate_metrics(None, theirs, 5, tokenizer, "sglang")[0])
    found = generator.figures(generator.Load([ours], 5, 0))
    own = {name for name in found.keys() - expected.keys() if not name.endswith("_gap_ms")}
    assert own == {"duration", "client_busy"}
    for name in found.keys() & expected.keys():
        assert found[name] == pytest.approx(expected[name]), name


def test_samples_are_timed_apart_and_tokens_that_arrive_together_hide_no_wait():
    reply = reply_of((1, chunk(1)), (1.5, chunk(1, 1)), (2, chunk(5)), (2.25, chunk(2, 1)))
    found = generator.figures(generator.Load([[reply]], 1, 0))
    assert (found["longest_gap_ms"], found["median_itl_ms"]) == (1000, 250)
    assert (found["mean_ttft_ms"], found["output_throughput"]) == (1250, 7)


def piece(text, tokens=None, finish=None):
    usage = tokens is not None and {"prompt_tokens": 9, "completion_tokens": tokens}
    choices = [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]
    return {"choices": choices if text is not None else [], "usage": usage or None}


@pytest.mark.parametrize(("counts", "median_itl_ms"), [((0, 1, 5, 9), 250), ((None,) * 4, 1000)])
def test_a_gap_is_between_chunks_however_many_tokens_they_hold(counts, median_itl_ms):
    pieces = list(zip((0.5, 1, 2, 3), map(piece, ("", "a", "b", "c"), counts), strict=True))
    assert reply_of(*pieces).prompt_tokens == 0  # so that a stream which breaks off is refused
    reply = reply_of(*pieces, (3.5, piece("", finish="length")), (3.6, piece(None, 10)))
    found = generator.figures(generator.Load([[reply]], 1, 0))
    assert (found["median_gap_ms"], found["median_itl_ms"]) == (1000, median_itl_ms)
    assert (found["mean_ttft_ms"], found["mean_e2e_latency_ms"]) == (1000, 3500)
    assert found["output_throughput"] == 10


def test_a_reply_in_one_chunk_has_no_gap_and_an_aborted_one_is_an_error():
    found = generator.figures(generator.Load([[reply_of((2, piece("all", 8, "length")))]], 1, 0))
    assert (found["mean_ttft_ms"], found["output_throughput"]) == (2000, 8)
    assert "longest_gap_ms" not in found
    assert "aborted" in reply_of((2, piece("", finish="abort"))).error


def test_tokens_prefilled_over_distinct_tokens():
    def ratio(*replies):
        return generator.prefilled_over_distinct(generator.Load([replies], 1, 0))

    cold, warm = (reply_of((1, chunk(1, cached=n)), own_tokens=10) for n in (0, 90))
    assert ratio(cold, warm, warm) == ratio(warm, cold, warm) == 1
    assert ratio(cold, cold, warm) == 210 / 120
    assert ratio(reply_of(*((1, chunk(1, index, cached=99)) for index in range(4)))) == 1.04


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((400, {"message": "top_p is 7"}), "HTTP 400: .*top_p is 7"),
        ((200, b"data: " + json.dumps({"error": {"message": "too long"}}).encode()), "too long"),
        ((200, b"data: {cut"), "DecodeError"),
    ],
)
def test_a_failed_request_gives_its_line_and_the_servers_error(response, cause):
    with serve(lambda request: response) as port:
        request = Request("/v1/chat/completions", {"stream": True}, origin="line 7")
        load = generator.run(f"http://127.0.0.1:{port}", [[[request]]], [0], 1, timeout=20)
    with pytest.raises(BenchError, match=f"line 7: {cause}"):
        guards.check_requests(load)
