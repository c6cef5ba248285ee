"""What the switch makes of a launch's flags, through SGLang's own resolution."""

import itertools
import os

import pytest
import transformers
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.server_args import prepare_server_args

from bench.harness import checkpoint
from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.mixed import rules, settings, sizes
from tests.scheduler.conftest import DEVICE_FLAGS


@pytest.fixture
def resolve(started):
    def run(*flags, **machine):
        """`machine` stands for what SGLang would have found out before our turn."""
        model = started.runner.model_config.model_path
        args = prepare_server_args(["--model-path", model, *DEVICE_FLAGS, *flags])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(settings.MIXED.variable, "0")
            args.resolve_once()
        graphs = with_phase(resolving_view(args).cuda_graph_config, "decode", max_bs=256)
        if "--disable-decode-cuda-graph" not in flags:
            graphs = with_phase(graphs, "decode", backend="full")
        hopper = {"device": "cuda", "attention_backend": "fa3", "cuda_graph_config": graphs}
        if "--chunked-prefill-size" not in flags:
            hopper["chunked_prefill_size"] = 8192
        declare_resolution(args, "test", **hopper | machine)
        settings._resolve(args, lambda _: None)
        return args, resolving_view(args)

    return run


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return lambda name: str(checkpoint.build_weightless(tmp_path_factory.mktemp("shape"), name))


def test_the_switch_needs_no_flag(resolve, shape):
    args, config = resolve("--model-path", shape("qwen3-vl-8b"), prefill_decode_interval=22)
    graphs = config.cuda_graph_config.prefill
    assert (config.enable_mixed_chunk, config.prefill_decode_interval) == (True, 0)
    assert (config.chunked_prefill_size, settings.step_limits(args)[0]) == (8192, 1536)
    assert (graphs.backend, graphs.full_prefill_max_req) == ("full", 256)
    assert graphs.bs == [8, 16, 32, *range(64, 1537, 64)]


@pytest.mark.parametrize(
    ("name", "step"),
    [("qwen2.5-vl-32b", 1536), ("qwen3-vl-30b-a3b-fp8", 1920), ("glm-ocr", 4096)],
)
def test_a_smaller_model_takes_larger_steps(shape, name, step):
    text = transformers.AutoConfig.from_pretrained(shape(name)).get_text_config()
    assert sizes.largest_step(text, 8192, 1) == step
    graphs = sizes.graph_sizes(step)
    assert graphs[-1] == step
    assert all(0 < b - a <= max(64, b / 12) for a, b in itertools.pairwise(graphs))


@pytest.mark.parametrize(
    "machine", [{"attention_backend": "triton"}, {"tp_size": 2}, {"kv_cache_dtype": "fp8_e4m3"}]
)
def test_elsewhere_the_graphs_are_of_sglangs_own_kind(resolve, monkeypatch, machine):
    monkeypatch.delenv(settings.MIXED.variable)
    _, config = resolve(**machine)
    assert config.enable_mixed_chunk
    assert config.cuda_graph_config.prefill.backend == "disabled"  # as it chose for this model


@pytest.mark.parametrize(
    ("flags", "decode"),
    [((), "fa3"), (("--decode-attention-backend", "torch_native"), "flashinfer")],
)
def test_only_a_backend_that_sglang_chose_is_replaced(resolve, flags, decode):
    _, config = resolve(*flags, decode_attention_backend="flashinfer")
    assert config.decode_attention_backend == decode


def test_speculation_takes_turns_and_never_mixes(resolve):
    args, config = resolve(speculative_algorithm="EAGLE3")
    assert rules.why_not_resolved(args) is None and not config.enable_mixed_chunk


def test_linear_layers_are_captured_and_need_the_newest_sglang(resolve, shape, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    args, config = resolve("--model-path", shape("qwen3.5-9b"), "--disable-radix-cache")
    assert config.enable_mixed_chunk == compat.IS_1
    if compat.IS_1:
        assert config.linear_attn_prefill_backend == "triton"
        assert os.environ["SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND"] == "1"
        assert config.cuda_graph_config.prefill.backend != "full"
    else:
        assert rules.why_not_resolved(args) == "on qwen3_5 it needs SGLang 1.0.1"


def test_a_server_without_decode_graphs_gets_no_prefill_graphs(resolve):
    _, config = resolve("--disable-decode-cuda-graph")
    assert config.cuda_graph_config.prefill.backend == "disabled"


@pytest.mark.parametrize(
    ("flags", "step", "backend", "interval"),
    [
        (("--cuda-graph-max-bs-prefill", "700"), 700, "full", 0),
        (("--cuda-graph-bs-prefill", "100", "200"), 200, "full", 0),
        (("--chunked-prefill-size", "128"), 128, "full", 0),
        (("--cuda-graph-backend-prefill", "disabled"), 4096, "disabled", 0),
        (("--prefill-decode-interval", "3"), 4096, "full", 3),
    ],
)
def test_the_users_flag_wins_with_a_log_line(resolve, flags, step, backend, interval, monkeypatch):
    lines = []
    monkeypatch.setattr(settings.logger, "warning", lambda text, kept: lines.append(kept))
    args, config = resolve(*flags)
    assert settings.step_limits(args)[0] == step
    assert config.cuda_graph_config.prefill.backend == backend
    assert config.prefill_decode_interval == interval
    assert len(lines) == 1


@pytest.mark.parametrize(
    ("conflict", "reason"),
    [
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference is set"),
        ({"pp_size": 2}, "--pp-size is above 1"),
        ({"disaggregation_mode": "decode"}, "prefill and decode run on separate nodes"),
        ({"chunked_prefill_size": -1}, "chunked prefill is off"),
    ],
)
def test_a_conflict_turns_it_off_with_a_reason(resolve, conflict, reason):
    args, config = resolve(**conflict)
    assert not config.enable_mixed_chunk
    assert rules.why_not_resolved(args) == reason


def test_unasked_it_is_on(resolve, monkeypatch):
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve()
    assert config.enable_mixed_chunk
    assert rules.why_not_resolved(args) is None


@pytest.mark.parametrize(
    ("flags", "machine", "reason"),
    [
        ((), {"device": "cpu"}, "no CUDA graphs"),
        ((), {"attention_backend": "trtllm_mha"}, "has not run with the trtllm_mha"),
        (("--chunked-prefill-size", "4096"), {}, "--chunked-prefill-size is set"),
        (("--prefill-decode-interval", "0"), {}, "--prefill-decode-interval is set"),
    ],
)
def test_elsewhere_it_has_to_be_asked_for(resolve, monkeypatch, flags, machine, reason):
    assert resolve(*flags, **machine)[1].enable_mixed_chunk
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve(*flags, **machine)
    assert not config.enable_mixed_chunk
    assert reason in rules.why_not_resolved(args)
