"""Mixed steps and runs change no field of any reply, nor what the prefix cache then holds."""

import json

import pytest

from bench.harness import language
from tests.server import adapter, differences, plugins, quick_cpu

pytestmark = pytest.mark.xdist_group("comparisons")


def compared(model, flags, bodies, *, stock=False, runs=True, env=None):
    """Our replies, once they equal the other server's, and our counters."""
    faults, ours, counters = differences.compare(model, flags, bodies, stock, env or {})
    assert not faults, "\n".join(faults)
    assert (counters["runs"]["steps"] > 2 * counters["runs"]["visits"]) == runs
    return ours, counters


def only(*names):
    return {name: differences.FIELDS[name] for name in names}


def test_linear_layers_with_pages(checkpoints):
    flags = ("--page-size", "16", "--mamba-track-interval", "64", "--max-mamba-cache-size", "200")
    bodies = differences.draw(len(differences.FIELDS), seed=1)
    ours, counters = compared(checkpoints("qwen3.5"), flags, bodies)
    later = [reply["meta_info"] for *_, reply in ours]
    assert any(meta["cached_tokens"] and meta.get("hidden_states") for meta in later)
    assert counters["runs"]["stock_reasons"]["return_hidden_states"]


def test_real_language_against_stock(tmp_path):
    """Real words make stops that span tokens, and a schema that has to steer."""
    fields = only("stop", "kept stop", "stop_regex", "schema", "stream", "top")
    bodies = differences.draw(len(fields), seed=2, fields=fields, scale=2)
    env = plugins.installed(quick_cpu.install, tmp_path, {})
    ours, _ = compared(language.build(tmp_path / "model"), (), bodies, stock=True, env=env)
    reasons = {json.dumps(first["meta_info"]["finish_reason"].get("matched")) for first, *_ in ours}
    assert len(reasons) > 3


def test_adapters(checkpoints, tmp_path):
    model = checkpoints("qwen2.5-vl")
    flags = (
        "--lora-backend",
        "torch_native",
        "--lora-paths",
        f"a={adapter.build(tmp_path, model)}",
    )
    plain = differences.draw(4, seed=3, fields=only("top", "prompt logprobs", "priority", "seed"))
    bodies = [*plain, *(body | {"lora_path": "a"} for body in plain)]
    ours, _ = compared(model, flags, bodies, runs=False)
    tokens = [first["output_ids"] for first, *_ in ours]
    assert all(a != b for a, b in zip(tokens[:4], tokens[4:], strict=True))
