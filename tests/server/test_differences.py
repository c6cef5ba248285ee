"""Mixed steps and runs change no field of any reply, nor what the prefix cache then holds."""

import json

import pytest

from bench import differences
from bench.harness import language
from bench.harness.server import serve
from sglang_mm_resident._switches import MIXED, RUNS, SHARED
from tests.server.launching import CPU, TORCH

OURS = TORCH | {MIXED.variable: "1", RUNS.variable: "1"}
UNMIXED = TORCH | {switch.variable: "0" for switch in (MIXED, RUNS, SHARED)}
COMMON = (*CPU, "--enable-return-hidden-states", "--enable-priority-scheduling")
SMALL_STEPS = ("--cuda-graph-max-bs-prefill", "100")


def compared(model, flags, bodies, *, stock):
    """Our replies, once they equal the other server's, and our counters."""
    with serve(model, [*COMMON, *flags], env=UNMIXED, stock=stock) as server:
        right = differences.replies(server, bodies)
    with serve(model, [*COMMON, *flags, *SMALL_STEPS], env=OURS) as server:
        ours, counters = differences.replies(server, bodies), server.counters()
    assert not (found := list(differences.differences(ours, right))), "\n".join(found)
    assert [reply for replies in ours for reply in replies if "error" in reply] == []
    assert sum(later["meta_info"]["cached_tokens"] > 0 for *_, later in ours) > len(ours) / 2
    assert counters["runs"]["steps"] > 2 * counters["runs"]["visits"]
    assert counters["mixed"]["eager_steps"]
    return ours, counters


@pytest.fixture(autouse=True)
def no_other_server(servers):
    servers.stop()


def test_linear_layers_with_pages(checkpoints):
    flags = ("--page-size", "16", "--mamba-track-interval", "64", "--max-mamba-cache-size", "200")
    bodies = differences.draw(len(differences.FIELDS), seed=1)
    _, counters = compared(checkpoints("qwen3.5"), flags, bodies, stock=False)
    assert counters["runs"]["stock_reasons"]["return_hidden_states"]


def test_real_language_against_stock(tmp_path):
    """Real words make stops that span tokens, and a schema that has to steer."""
    names = "stop", "kept stop", "stop_regex", "schema", "stream", "top"
    fields = {name: differences.FIELDS[name] for name in names}
    bodies = differences.draw(len(names), seed=2, fields=fields, scale=2)
    ours, _ = compared(language.build(tmp_path), (), bodies, stock=True)
    reasons = {json.dumps(first["meta_info"]["finish_reason"].get("matched")) for first, *_ in ours}
    assert len(reasons) > 3
