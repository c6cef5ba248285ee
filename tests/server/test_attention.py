"""Our attention backend in a real server, on two ranks with pages, and their tower's graphs."""

from bench.harness.prompts import Prompt
from tests.server import client, plugins, tower_graphs
from tests.server.conversations import Conversations
from tests.server.gpu_modes import SMALL_STEPS
from tests.server.launching import AS_ON_A_GPU, TWO_RANKS
from tests.server.sharing import decoding, questions


def test_two_ranks_serve_every_kind_of_step(servers, judges, tmp_path):
    flags, judge = ("--tp", "2", "--page-size", "4", *SMALL_STEPS), judges("qwen3-vl")
    env = plugins.installed(tower_graphs.register, tmp_path, AS_ON_A_GPU | TWO_RANKS)
    server = servers(*flags, family="qwen3-vl", env=env)
    with decoding(server, judge, questions(3, side=112, words=40)[:3]):
        client.check_together(server, judge)
    Conversations(server, judge).alone(Prompt("A long story. " * 210), 2)
    counters = server.counters()
    assert counters["attention"]["enabled"] and counters["attention"]["long_steps"] == 1
    assert counters["shared"]["mixed"]["steps"] > 0 and counters["shared"]["decode"]["steps"] > 0
    assert counters["mixed"]["eager_steps"] > 0 and counters["tower"]["graph_replays"] > 0
    reply = server.post("/generate", Prompt("Both ways").generate_body(1) | {"bidir_prefix_len": 2})
    assert reply.status_code == 400 and "bidir_prefix_len requires" in reply.text
