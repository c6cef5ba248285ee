"""The vision tower in a real server. Every other server test runs it too, in its own mode."""

import pytest
import torch
import transformers

from bench.harness import checkpoint
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt
from bench.harness.server import serve
from tests.server import client
from tests.server.gpu_modes import COMMON


def test_images_go_through_our_tower(default_server, judge):
    before = default_server.counters()["tower"]["calls"]
    client.check(default_server, judge, Prompt("Edge windows:", Image(168, 140, 41), "What?"))
    tower = default_server.counters()["tower"]
    assert tower["enabled"] and tower["calls"] == before + 1
    assert tower["graphs"] == {"enabled": False, "reason": "there is no GPU"}


@pytest.mark.gpu
@pytest.mark.xdist_group("tower")
@pytest.mark.parametrize(("family", "side"), [("qwen2.5-vl", 28), ("qwen3-vl", 32)])
def test_replayed_graphs_follow_a_weight_update(family, side, tmp_path):
    old, new = (checkpoint.build(tmp_path / name, family, head_size=128) for name in ("old", "new"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(new, dtype=torch.float32)
    for weight in model.model.visual.parameters():
        weight.data = weight.data.flip(0)
    model.save_pretrained(new)
    prompt = Prompt("Look:", Image(6 * side, 5 * side, 1), Image(2 * side, 3 * side, 2), "What?")
    flags = [*COMMON, "--dtype", "float16", "--admin-api-key", "test"]
    with serve(old, [*flags, "--disable-prefill-cuda-graph"], timeout=400) as server:
        client.check(server, Judge(old, "float16"), prompt)
        update, admin = {"model_path": str(new)}, {"Authorization": "Bearer test"}
        assert server.post("/update_weights_from_disk", update, headers=admin).json()["success"]
        client.check(server, Judge(new, "float16"), prompt)
        tower = server.counters()["tower"]
    assert tower["graph_replays"] >= 2 and tower["eager_runs"] == 0
