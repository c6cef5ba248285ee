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
    reply = generator.Reply(Request("/generate", b"", own_tokens=own_tokens))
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
    assert found.keys() - expected.keys() == {"longest_gap_ms", "duration", "client_busy"}
    for name in found.keys() & expected.keys():
        assert found[name] == pytest.approx(expected[name]), name


def test_samples_are_timed_apart_and_tokens_that_arrive_together_hide_no_wait():
    reply = reply_of((1, chunk(1)), (1.5, chunk(1, 1)), (2, chunk(5)), (2.25, chunk(2, 1)))
    found = generator.figures(generator.Load([[reply]], 1, 0))
    assert (found["longest_gap_ms"], found["median_itl_ms"]) == (1000, 250)
    assert (found["mean_ttft_ms"], found["output_throughput"]) == (1250, 7)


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
        ((200, b"data: {cut"), "JSONDecodeError"),
    ],
)
def test_a_failed_request_gives_its_line_and_the_servers_error(response, cause):
    with serve(lambda request: response) as port:
        request = Request("/v1/chat/completions", b"{}", origin="line 7")
        load = generator.run(f"http://127.0.0.1:{port}", [[[request]]], [0], 1, timeout=20)
    with pytest.raises(BenchError, match=f"line 7: {cause}"):
        guards.check_requests(load)
