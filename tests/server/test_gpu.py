"""Whole servers in the modes that only a GPU can run."""

import pytest

from tests.server import client

pytestmark = pytest.mark.gpu
ON_GPU = ("--dtype", "float16", "--max-total-tokens", "8192", "--max-running-requests", "6")
DRAFTS = ("--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4")


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl"])
@pytest.mark.parametrize(
    ("flags", "env"),
    [((), {}), ((), {"SGLANG_MM_RESIDENT_FUSE_KV": "1"}), (("--enable-torch-compile",), {})],
    ids=["graphs", "KV write", "torch.compile"],
)
def test_graph_replay(servers, judges, family, flags, env):
    server = servers("--decode-log-interval", "1", *flags, family=family, env=env, device=ON_GPU)
    client.check_half_precision(server, judges(family), "float16")
    assert "cuda graph: True" in server.log()
    assert server.counters()["backend"] == "triton"


@pytest.mark.parametrize("branches", ["1", "2"])
def test_speculation_with_the_model_as_its_own_draft(servers, judge, checkpoints, branches):
    server = servers(
        *("--speculative-algorithm", "STANDALONE", "--speculative-eagle-topk", branches, *DRAFTS),
        *("--speculative-draft-model-path", str(checkpoints())),
        env={},
        device=ON_GPU,
    )
    client.check_half_precision(server, judge, "float16")
    assert {"decode", "target_verify", "draft_extend_v2"} <= server.counters()[
        "steps_by_mode"
    ].keys()
