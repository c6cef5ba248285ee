"""What the switch makes of a launch's flags, through SGLang's own resolution."""

import fnmatch
import itertools
import os

import pytest
import transformers
from sglang.srt.arg_groups.overrides import (
    attention_backends_of,
    declare_resolution,
    resolving_view,
)
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs, prepare_server_args

from bench.harness import checkpoint
from sglang_mm_resident._engine import sizes
from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._srt import known
from sglang_mm_resident._srt.steps import rules, settings
from tests.scheduler.conftest import DEVICE_FLAGS
from tests.scheduler.steps.request_fields import HANDLED_FIELDS, HARMLESS_FIELDS


@pytest.fixture
def resolve(started, monkeypatch):
    monkeypatch.setenv(settings.ATTENTION.variable, "0")

    def run(*flags, **machine):
        """`machine` stands for what SGLang would have found out before our turn."""
        model = started.runner.model_config.model_path
        args = prepare_server_args(["--model-path", model, *DEVICE_FLAGS, *flags])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(settings.MIXED.variable, "0")
            patch.setenv(settings.ATTENTION.variable, "0")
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
    assert graphs.bs == [8, 16, *range(32, 256, 32), *range(256, 1537, 64)]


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
def test_elsewhere_steps_are_mixed_only_if_sglang_has_a_graph_for_them(
    resolve, monkeypatch, machine
):
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve(**machine)
    assert not config.enable_mixed_chunk
    assert "without a prefill graph" in rules.why_not_mixed_resolved(args)
    graphs = with_phase(config.cuda_graph_config, "prefill", backend="breakable")
    _, config = resolve(**machine, cuda_graph_config=graphs)
    assert config.enable_mixed_chunk and config.cuda_graph_config.prefill.backend == "breakable"


@pytest.fixture
def with_our_attention(resolve, monkeypatch):
    monkeypatch.delenv(settings.MIXED.variable)
    monkeypatch.delenv(settings.ATTENTION.variable)
    return resolve


@pytest.mark.parametrize(
    "machine",
    [
        {"decode_attention_backend": "flashinfer"},
        {"attention_backend": "triton"},
        {"tp_size": 2},
        {"kv_cache_dtype": "fp8_e4m3"},
    ],
)
def test_our_attention_has_full_graphs_whatever_sglang_chose(with_our_attention, machine):
    args, config = with_our_attention(**machine)
    assert attention_backends_of(config) == (known.OUR_BACKEND, known.OUR_BACKEND)
    assert config.enable_mixed_chunk and config.cuda_graph_config.prefill.backend == "full"
    assert rules.why_not_attention_resolved(args) is rules.why_no_runs(args) is None


@pytest.mark.parametrize(
    ("flags", "machine", "reason"),
    [
        (["--decode-attention-backend", "torch_native"], {}, "--decode-attention-backend is set"),
        ([], {"speculative_algorithm": "NGRAM"}, "--speculative-algorithm is set"),
        ([], {"enable_deterministic_inference": True}, "--enable-deterministic-inference is set"),
        ([], {"kv_cache_dtype": "nvfp4"}, "the KV cache is nvfp4"),
        (
            [],
            {"device": "cpu"},
            "the server has no CUDA graphs, so it takes SGLANG_MM_RESIDENT_ATTENTION=1",
        ),
    ],
)
def test_our_attention_says_why_it_stays_out(with_our_attention, flags, machine, reason):
    args, config = with_our_attention(*flags, **machine)
    assert rules.why_not_attention_resolved(args) == reason
    assert known.OUR_BACKEND not in attention_backends_of(config)


def test_graphs_that_sglang_has_planned_memory_for_keep_their_sizes(resolve, monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING", "1")
    args, config = resolve()
    assert not config.enable_mixed_chunk
    assert "POST_CAPTURE_KV_SIZING" in rules.why_not_mixed_resolved(args)


def test_every_flag_is_classified():
    assert known.unknown_flags(ServerArgs) == []
    flags = ServerArgs.__struct_fields__
    named = [*known.STOCK_FLAGS, *known.PREFILL_FLAGS, *known.UNMEASURED_FLAGS]
    patterns = [*named, *known.SINGLE_STEP_FLAGS, *known.SAFE_FLAGS]
    assert [each for each in patterns if not fnmatch.filter(flags, each)] == []


def test_every_field_of_a_request_is_classified_once():
    fields = [*TokenizedGenerateReqInput.__struct_fields__, *SamplingParams.__struct_fields__]
    assert sorted(fields) == sorted([*known.STOCK_FIELDS, *HARMLESS_FIELDS, *HANDLED_FIELDS])


def test_a_flag_that_nobody_classified_gets_stocks_scheduling(resolve, monkeypatch):
    flags = "--schedule-conservativeness", "0.5"
    args, config = resolve(*flags)
    assert config.enable_mixed_chunk and rules.why_no_runs(args) is None
    monkeypatch.setattr(known, "unknown_flags", lambda _: ["schedule_conservativeness"])
    args, config = resolve(*flags)
    assert not config.enable_mixed_chunk
    assert rules.why_no_runs(args) == "--schedule-conservativeness is set"


@pytest.mark.parametrize(
    ("flags", "machine", "reason"),
    [
        ((), {}, None),
        (("--chunked-prefill-size", "4096", "--page-size", "16"), {"tp_size": 2}, None),
        ((), {"attention_backend": "flashinfer"}, None),
        (
            (),
            {"attention_backend": "trtllm_mha"},
            "it has not run with the trtllm_mha attention backend",
        ),
        (
            (),
            {"device": "cpu"},
            "the server has no CUDA graphs, so it takes SGLANG_MM_RESIDENT_RUNS=1",
        ),
        (("--enable-return-routed-experts",), {}, "--enable-return-routed-experts is set"),
    ],
)
def test_runs_are_on_by_default_with_graphs(resolve, monkeypatch, flags, machine, reason):
    monkeypatch.delenv(rules.RUNS.variable)
    assert rules.why_no_runs(resolve(*flags, **machine)[0]) == reason


@pytest.mark.parametrize(
    ("flags", "decode"),
    [((), "fa3"), (("--decode-attention-backend", "torch_native"), "flashinfer")],
)
def test_only_a_backend_that_sglang_chose_is_replaced(resolve, flags, decode):
    _, config = resolve(*flags, decode_attention_backend="flashinfer")
    assert config.decode_attention_backend == decode


@pytest.mark.parametrize(
    ("streams", "backlog", "tokens"),
    [(32, 928, 608), (32, 32_000, 928), (1, 928, 895), (400, 0, 320)],
)
def test_pieces_grow_with_the_backlog_of_each_stream(streams, backlog, tokens):
    pace = Pace(1536, 0, backlog=backlog)
    assert pace.choose(streams, mixes=True) == tokens
    assert pace.choose(streams, mixes=False) == 1536 - streams


def test_lora_has_mixed_steps_by_default(with_our_attention):
    args, config = with_our_attention(
        "--enable-lora", "--max-lora-rank=8", "--lora-target-modules=all"
    )
    assert config.enable_mixed_chunk and config.cuda_graph_config.prefill.backend == "full"
    assert rules.why_no_runs(args) == "--enable-lora is set"


def test_speculation_takes_turns_and_never_mixes(resolve, monkeypatch):
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve(speculative_algorithm="EAGLE3")
    assert rules.why_not_mixed_resolved(args) is None and not config.enable_mixed_chunk


@pytest.mark.parametrize("drafts", [None, "EAGLE"])
def test_linear_layers_are_captured(resolve, shape, monkeypatch, drafts):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    flags = "--model-path", shape("qwen3.5-9b"), "--disable-radix-cache"
    _, config = resolve(*flags, speculative_algorithm=drafts)
    assert config.enable_mixed_chunk == (drafts is None)
    assert config.linear_attn_prefill_backend == "triton"
    assert os.environ["SGLANG_ENABLE_GDN_PREFILL_GRAPH_EXTEND"] == "1"
    assert config.cuda_graph_config.prefill.backend != "full"


def test_a_server_without_decode_graphs_gets_no_prefill_graphs(resolve):
    _, config = resolve("--disable-decode-cuda-graph")
    assert config.cuda_graph_config.prefill.backend == "disabled"


@pytest.mark.parametrize(
    ("flags", "step", "backend", "interval"),
    [
        (("--cuda-graph-max-bs-prefill", "700"), 700, "full", 0),
        (("--cuda-graph-bs-prefill", "100", "200"), 200, "full", 0),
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
        ({"pp_size": 2}, "--pp-size is set"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode is set"),
        ({"chunked_prefill_size": -1}, "chunked prefill is off"),
    ],
)
def test_a_conflict_turns_it_off_with_a_reason(resolve, conflict, reason):
    args, config = resolve(**conflict)
    assert not config.enable_mixed_chunk
    assert rules.why_not_mixed_resolved(args) == reason


@pytest.mark.parametrize(("chunk", "step"), [(None, 4096), (128, 128), (4096, 2048), (65536, 4096)])
def test_unasked_it_is_on_and_within_the_users_chunk(resolve, monkeypatch, chunk, step):
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve(*(["--chunked-prefill-size", str(chunk)] if chunk else []))
    assert config.enable_mixed_chunk and settings.step_limits(args)[0] == step
    assert rules.why_not_mixed_resolved(args) is None


@pytest.mark.parametrize(
    ("flags", "machine", "reason"),
    [
        ((), {"device": "cpu"}, "no CUDA graphs"),
        ((), {"attention_backend": "trtllm_mha"}, "has not run with the trtllm_mha"),
        (("--prefill-decode-interval", "0"), {}, "--prefill-decode-interval is set"),
    ],
)
def test_elsewhere_it_has_to_be_asked_for(resolve, monkeypatch, flags, machine, reason):
    assert resolve(*flags, **machine)[1].enable_mixed_chunk
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve(*flags, **machine)
    assert not config.enable_mixed_chunk
    assert reason in rules.why_not_mixed_resolved(args)
