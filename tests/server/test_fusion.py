"""The fused norm and KV write in real servers, with the Triton kernel executing."""

from pathlib import Path

import pytest
import torch

from tests.server import client, kv_probe, plugins
from tests.server.launching import OLDEST, TRITON

SERVERS = {"qwen3-vl": OLDEST, "qwen2.5-vl": TRITON | {"SGLANG_MM_RESIDENT_MEDIA": "0"}}
LAYERS = 2


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return tmp_path_factory.mktemp("probe")


@pytest.fixture(scope="module", params=SERVERS)
def family(request):
    return request.param


@pytest.fixture
def server(servers, family, probe):
    env = plugins.installed(kv_probe.register, probe, SERVERS[family])
    env |= {kv_probe.DIRECTORY: str(probe)}
    # Fewer slots than requests, and chunks that split images.
    flags = ("--max-running-requests", "6", "--chunked-prefill-size", "32")
    return servers(*flags, family=family, env=env)


def test_a_mixed_batch_agrees_with_transformers(server, family, judges):
    client.check_together(server, judges(family))
    counters, norm = server.counters(), family == "qwen3-vl"
    calls = LAYERS * sum(counters["steps_by_mode"].values())
    expected = {"enabled": True, "kernel_calls": calls, "stock_calls": 0}
    expected |= {"fused_norm": norm, "fused_norm_calls": calls * norm}
    expected |= {"fused_kv": True, "fused_kv_calls": calls}
    assert counters["backend"] == "triton"
    assert expected.items() <= counters["rotary"].items()


def test_media_takes_our_path_unless_switched_off(server, family, judges):
    client.check(server, judges(family), client.TWO_IMAGES, 2)
    media = server.counters()["media"]
    if family == "qwen3-vl":
        assert media["enabled"] and media["encoded_tokens"] and "stock_reasons" not in media
    else:
        assert media == {"enabled": False, "reason": "SGLANG_MM_RESIDENT_MEDIA is off"}


def test_two_beam_searches_at_once(server, family, judges):
    """Stock 1.0.1 crashes on this."""
    client.check_beams(server, judges(family), client.TWO_SEARCHES)


def kv_after_a_request(server, judge, probe: Path, path):
    """(keys then values of each layer, slots, heads, head size), and the number of fused writes."""

    def order(word):
        (probe / "order").write_text(word)
        return server.counters()["rotary"]["fused_kv_calls"]

    assert server.post("/flush_cache", params={"timeout": 30}).ok
    before = order(path)
    client.check(server, judge, client.ONE_IMAGE, new_tokens=4)
    assert server.post("/flush_cache", params={"timeout": 30}).ok  # waits for the last step
    writes = order("dump") - before
    return torch.load(probe / "kv.pt", map_location="cpu"), writes


def test_the_kv_contents_equal_the_unfused_paths(server, family, judges, probe):
    judge = judges(family)
    unfused, no_writes = kv_after_a_request(server, judge, probe, "unfused")
    fused, writes = kv_after_a_request(server, judge, probe, "fused")
    assert no_writes == 0 < writes
    prompt_tokens = judge.encode(client.ONE_IMAGE)["input_ids"].shape[1]
    assert (fused.flatten(2).any(2).sum(1) >= prompt_tokens + 3).all()
    # The fused norm sums in another order; a write alone changes no bit.
    error = 2e-5 if family == "qwen3-vl" else 0
    torch.testing.assert_close(fused, unfused, rtol=0, atol=error)
