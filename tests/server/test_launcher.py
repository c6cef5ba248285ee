"""The launcher is never silently inactive, and leaves alone what is not its business."""

import json
import os
import subprocess
import sys

import pytest
import requests

from bench.harness.server import ServerError
from sglang_mm_resident import __version__
from tests.check import command
from tests.server import client, plugins, saboteur
from tests.server.launching import TORCH


def test_device_cpu_needs_no_other_flag(default_server, judge):
    client.check_together(default_server, judge)
    info = default_server.info()
    assert info["mm_resident"]["backend"] == "torch"
    assert info["max_total_num_tokens"] == 8192
    assert requests.get(default_server.url + "/get_server_info").json()["mm_resident"]["active"]


def test_the_server_says_what_it_is(default_server):
    assert default_server.counters()["version"] == __version__
    (line,) = [line for line in default_server.log().splitlines() if "sglang-mm-resident 0" in line]
    assert f"sglang-mm-resident {__version__}, on torch: positions on, rotary " in line
    assert "moe off" in line


def test_server_info_has_every_field_of_the_first_release(default_server, judge):
    client.check(default_server, judge, client.ONE_IMAGE)
    released = {
        "": "active backend deltas_uploaded decode_steps stock_steps stock_steps_by_mode",
        "steps_by_mode": "extend decode",
        "rotary": "enabled fused_norm fused_kv kernel_calls fused_norm_calls fused_kv_calls "
        "stock_calls",
        "moe": "enabled kernel_calls stock_calls late_checks",
    }
    info = default_server.info()
    for ours in (info["mm_resident"], info["internal_states"][0]["mm_resident"]):
        for section, fields in released.items():
            assert set(fields.split()) <= set(ours[section] if section else ours)


def test_the_offline_engine(servers, checkpoints, judge, tmp_path):
    servers.stop()
    body = client.ONE_IMAGE.generate_body(8)
    body["prompt"] = body.pop("text")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.server.offline",
            checkpoints(),
            json.dumps(body),
            tmp_path / "out",
        ],
        env=os.environ | TORCH | {"SGLANG_MM_RESIDENT": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    reply, ours = json.loads((tmp_path / "out").read_text())
    assert client.verdict(judge, client.ONE_IMAGE, reply).right
    assert (ours["version"], ours["stock_steps"]) == (__version__, 0)
    assert ours["decode_steps"] >= 7


def test_seam_lost_in_a_worker_stops_the_launch(servers, tmp_path):
    message = r"_spawn_member_rows does not exist.*Supported SGLang versions: 0\.5\.23, 1\.0\.1"
    with pytest.raises(ServerError, match=message):
        servers(env=plugins.installed(saboteur.remove_a_seam, tmp_path, TORCH))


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
    assert command.table("--url", server.url)["positions"] == (
        "off",
        "the model does not use MRoPE",
    )
