"""Our attention backend in a real server: on two ranks with pages, and beside linear layers."""

from bench.harness.prompts import Prompt
from sglang_mm_resident._switches import ATTENTION, MIXED, RUNS
from tests.server import client
from tests.server.launching import TORCH, TWO_RANKS
from tests.server.sharing import decoding, questions

ENV = TORCH | {switch.variable: "1" for switch in (ATTENTION, MIXED, RUNS)}


def assert_serves_every_kind_of_step(server, judge):
    with decoding(server, judge, questions(3, side=112, words=40)[:3]):
        client.check_together(server, judge)
    counters = server.counters()
    assert counters["attention"]["enabled"] and server.info()["attention_backend"] == "mm_resident"
    assert counters["shared"]["mixed"]["steps"] > 0 and counters["shared"]["decode"]["steps"] > 0
    assert counters["runs"]["steps"] > counters["runs"]["visits"]


def test_two_ranks_with_pages(servers, judges):
    server = servers("--tp", "2", "--page-size", "4", family="qwen3-vl", env=ENV | TWO_RANKS)
    assert_serves_every_kind_of_step(server, judges("qwen3-vl"))


def test_beside_linear_layers(servers, judges):
    server = servers("--max-mamba-cache-size", "96", family="qwen3.5", env=ENV)
    assert_serves_every_kind_of_step(server, judges("qwen3.5"))
    reply = server.post("/generate", Prompt("Both ways").generate_body(1) | {"bidir_prefix_len": 2})
    assert reply.status_code == 400 and "bidir_prefix_len requires" in reply.text
