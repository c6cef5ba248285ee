"""The launcher is never silently inactive, and leaves alone what is not its business."""

import pytest
import requests

from bench.harness.prompts import Image, Prompt
from bench.harness.server import ServerError
from tests.server import client, saboteur
from tests.server.launching import TORCH, TRITON


def test_device_cpu_needs_no_other_flag(default_server, judge):
    client.check_together(default_server, judge)
    info = default_server.info()
    assert info["mm_resident"]["backend"] == "torch"
    assert info["max_total_num_tokens"] == 8192
    assert requests.get(default_server.url + "/get_server_info").json()["mm_resident"]["active"]


def test_wrong_delta_fails_the_comparison_and_rotation_can_be_off(servers, judge, tmp_path):
    env = saboteur.environment(tmp_path, saboteur.shift_one_delta)
    server = servers(env=TORCH | env | {"SGLANG_MM_RESIDENT_ROTARY": "0"})
    client.check(server, judge, client.ONE_IMAGE)
    client.assert_nothing_left_to_stock(server)
    rotary = server.counters()["rotary"]
    assert not rotary["enabled"] and rotary["kernel_calls"] == 0

    wronged = Prompt("Look:", Image(140, 140), "What is it?")
    assert client.verdict(judge, wronged, client.generate(server, wronged)).logprob_error > 0.1


def test_seam_lost_in_a_worker_stops_the_launch(servers, tmp_path):
    message = r"_spawn_member_rows does not exist.*Supported SGLang versions: 0\.5\.23, 1\.0\.1"
    with pytest.raises(ServerError, match=message):
        servers(env=TORCH | saboteur.environment(tmp_path, saboteur.remove_a_seam))


def test_model_without_mrope_runs_on_stock_code(servers, judges):
    """This also goes through stock's launcher, with the variable that turns our plugin on."""
    env = TORCH | {"SGLANG_MM_RESIDENT": "1"}
    server = servers(family="qwen2", stock=True, env=env)
    client.check(server, judges("qwen2"), client.TEXT)
    counters = server.counters()
    assert not counters["active"] and not counters["rotary"]["enabled"]
    assert counters["decode_steps"] == counters["deltas_uploaded"] == 0
    (line,) = [line for line in server.log().splitlines() if "mm_resident:" in line]
    assert "does not use MRoPE" in line


def test_qwen2_vl_with_two_tokenizer_workers(servers, judges):
    server = servers("--tokenizer-worker-num", "2", family="qwen2-vl")
    client.check_together(server, judges("qwen2-vl"))
    assert all(server.counters()["active"] for _ in range(8))


def test_bf16_server(servers, judge):
    server = servers("--dtype", "bfloat16", env=TRITON)
    client.check_half_precision(server, judge, "bfloat16")
    assert server.counters()["rotary"]["kernel_calls"]
