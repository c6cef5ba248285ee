"""Two ranks of each kind, on SGLang's own engine."""

from bench.harness.judge import generated
from tests.server import client
from tests.server.launching import TORCH, TRITON, TWO_RANKS

ENV = TORCH | TWO_RANKS
TENSOR_PARALLEL = ("--tp", "2", "--disable-radix-cache")  # input_embeds needs that cache off


def ranks(server):
    return [state["mm_resident"] for state in server.info()["internal_states"]]


def pools(server):
    return server.log().count("MRoPE positions come from a pool")


def test_tensor_parallel(servers, judge):
    server = servers(*TENSOR_PARALLEL, env=ENV)
    client.check_together(server, judge)
    assert pools(server) == 2 and server.info()["tp_size"] == 2


def test_input_embeds_after_an_image_request(servers, judge):
    server = servers(*TENSOR_PARALLEL, env=ENV)
    client.check(server, judge, client.ONE_IMAGE)
    # SGLang's Qwen2.5-VL embeds the placeholder token 1 whatever it is sent, so send that.
    tokens = [1] * 30
    embeds = judge.model.get_input_embeddings().weight[tokens].tolist()
    reply = client.generate(server, client.TEXT, text=None, input_embeds=embeds)
    assert judge.verdict([tokens], *generated(reply)).right


def test_pipeline_parallel(servers, judge):
    server = servers("--pp-size", "2", env=ENV)
    client.check_together(server, judge)
    assert pools(server) == 2 and server.info()["pp_size"] == 2


def test_data_parallel_counters_add_up(servers, judge):
    server = servers("--dp", "2", env=ENV)
    for rank in (0, 1):
        client.check_together(server, judge, routed_dp_rank=rank)
    steps = [rank["decode_steps"] for rank in ranks(server)]
    assert len(steps) == 2 and min(steps) > 10
    assert server.counters()["decode_steps"] == sum(steps)


def test_dp_attention_with_an_idle_rank(servers, judges):
    """On Qwen3-VL: SGLang's Qwen2 layers have no DP attention."""
    flags, judge = ("--tp", "2", "--dp", "2", "--enable-dp-attention"), judges("qwen3-vl")
    server = servers(*flags, family="qwen3-vl", env=TRITON | TWO_RANKS)  # it gathers in Triton
    before = ranks(server)
    client.check_together(server, judge, routed_dp_rank=1)
    idle, busy = ranks(server)
    assert idle["steps_by_mode"] == before[0]["steps_by_mode"]
    assert busy["decode_steps"] > before[1]["decode_steps"]
    client.check_together(server, judge)
