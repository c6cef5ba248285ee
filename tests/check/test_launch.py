"""`check` with the launcher's flags, on checkpoints that have no weights to load."""

import pytest

from bench.harness import checkpoint
from sglang_mm_resident._features import FEATURES
from tests.check import command
from tests.server.launching import CPU, OLDEST


@pytest.fixture
def launch(tmp_path):
    def flags(family):
        (checkpoint.build(tmp_path, family) / "model.safetensors").unlink()
        return "--model-path", tmp_path, *CPU

    return flags


def test_each_flag_and_switch_that_turns_a_feature_off_is_named(launch):
    rows = command.table(
        *launch("qwen3-vl-moe-fp8"),
        "--disable-radix-cache",
        *("--dp-size", "2", "--load-balance-method", "round_robin"),
        *("--chunked-prefill-size", "-1"),
        *("--mm-process-config", '{"video": {"backend": "other"}}'),
        env={"SGLANG_VIT_ENABLE_CUDA_GRAPH": "1", "SGLANG_MM_RESIDENT_FUSE_KV": "0"},
    )
    assert list(rows) == [feature.name for feature in FEATURES]
    assert {name: why for name, (state, why) in rows.items() if state == "off"} == {
        "attention": "the server has no CUDA graphs, so it takes SGLANG_MM_RESIDENT_ATTENTION=1",
        "tower": "SGLANG_VIT_ENABLE_CUDA_GRAPH asks for SGLang's own graphs",
        "tower.graphs": "tower is off",
        "rotary.fused_kv": "SGLANG_MM_RESIDENT_FUSE_KV is off",
        "mixed": "chunked prefill is off",
        "runs": "the server has no CUDA graphs, so it takes SGLANG_MM_RESIDENT_RUNS=1",
        "shared": "--disable-radix-cache is set",
        "shared.decode": "shared is off",
        "replicas": "--load-balance-method is set",
    }
    gap = "every video is left to stock code: --mm-process-config sets backend"
    assert rows["media"] == ("on", gap)
    assert rows["moe"] == ("undecided", "on if the loaded model has experts in FP8 blocks")


def test_a_text_model_gets_only_shared_prefixes_and_the_attention_that_it_asks_for(launch):
    rows = command.table(*launch("qwen2"), env={"SGLANG_MM_RESIDENT_ATTENTION": "1"})
    assert [name for name in rows if rows[name][0] != "off"] == [
        "shared",
        "shared.decode",
        "attention",
    ]
    assert rows["positions"][1] == "the model does not use MRoPE"
    assert rows["media"][1] == "the model takes no media"
    assert rows["mixed"][1] == "qwen2 is not one of our model families"


def test_the_oldest_sglang_says_what_needs_the_newest(launch):
    rows = command.table(*launch("qwen2.5-vl"), env=OLDEST | {"SGLANG_MM_RESIDENT_MIXED": "1"})
    assert rows["shared"] == rows["mixed"] == rows["runs"] == ("off", "it needs SGLang 1.0.1")
    assert rows["media"] == ("on", "")


def test_flags_that_sglang_refuses_fail_with_its_reason(tmp_path):
    done = command.run("--model-path", tmp_path, *CPU)
    assert done.returncode == 1 and not command.rows(done.stdout)
    assert "SGLang would not launch" in done.stderr and "config.json" in done.stderr


def test_a_rollback_turns_everything_off():
    rows = command.table("--model-path", "any", env={"SGLANG_MM_RESIDENT": "0"})
    assert set(rows.values()) == {("off", "SGLANG_MM_RESIDENT is off")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "either"),
        (("--url", "http://127.0.0.1:1", "--tp-size", "2"), "either"),
        (("--url", "127.0.0.1:1"), "http://host:port"),
        (("--url", "http://me:secret@127.0.0.1:1"), "no password"),
    ],
)
def test_a_wrong_command_line_is_refused(words, message):
    done = command.run(*words)
    assert done.returncode == 2 and message in done.stderr
