"""A prefill node and a decode node, with the KV cache sent over Mooncake's TCP transport."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from bench.harness import checkpoint, ports
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt
from bench.harness.server import serve
from tests.server import client
from tests.server.launching import CPU, TORCH


def test_decode_node_has_each_delta_without_running_a_prefill(tmp_path):
    model = checkpoint.build(tmp_path)
    judge, rooms = Judge(model), itertools.count(1)

    def node(role):
        flags = ("--disaggregation-mode", role, "--disaggregation-bootstrap-port", str(port))
        env = TORCH | {"MC_FORCE_TCP": "1"}
        # Sending a cached prefix early needs CUDA events.
        return serve(model, [*CPU, *flags, "--disable-radix-cache"], env=env, timeout=300)

    with (
        ports.reserved() as port,
        node("prefill") as prefill,
        node("decode") as decode,
        ThreadPoolExecutor(1) as router,
    ):
        for prompt in (Prompt("Big", Image(448, 448), "?"), *client.MIXED):
            room = {"bootstrap_host": ports.HOST, "bootstrap_port": port}
            room["bootstrap_room"] = next(rooms)
            first_token = router.submit(client.generate, prefill, prompt, **room)
            client.check(decode, judge, prompt, **room)
            first_token.result()
        client.assert_nothing_left_to_stock(decode)
        counters = decode.counters()
    assert counters["steps_by_mode"].keys() == {"decode"}
    assert counters["deltas_uploaded"] >= 5
