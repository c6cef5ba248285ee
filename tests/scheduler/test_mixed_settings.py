"""What the switch makes of a launch's flags, through SGLang's own resolution."""

import pytest
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.model_executor.cuda_graph_config import with_phase
from sglang.srt.server_args import prepare_server_args

from bench.harness import checkpoint
from sglang_mm_resident._srt.mixed import settings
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


def test_the_switch_needs_no_flag(resolve):
    args, config = resolve(prefill_decode_interval=22)
    graphs = config.cuda_graph_config.prefill
    assert (config.enable_mixed_chunk, config.prefill_decode_interval) == (True, 0)
    assert (config.chunked_prefill_size, settings.step_tokens(args)) == (8192, 1536)
    assert (graphs.backend, graphs.full_prefill_max_req) == ("full", 256)
    assert graphs.bs == [8, 16, 32, *range(64, 1537, 64)]


def test_other_attention_backends_get_breakable_graphs(resolve):
    _, config = resolve(attention_backend="triton")
    assert config.cuda_graph_config.prefill.backend == "breakable"


def test_a_server_without_decode_graphs_gets_no_prefill_graphs(resolve):
    _, config = resolve("--disable-decode-cuda-graph")
    assert config.cuda_graph_config.prefill.backend == "disabled"


@pytest.mark.parametrize(
    ("flags", "step", "backend", "interval"),
    [
        (("--cuda-graph-max-bs-prefill", "700"), 700, "full", 0),
        (("--cuda-graph-bs-prefill", "100", "200"), 200, "full", 0),
        (("--chunked-prefill-size", "128"), 128, "full", 0),
        (("--cuda-graph-backend-prefill", "disabled"), 1536, "disabled", 0),
        (("--prefill-decode-interval", "3"), 1536, "full", 3),
    ],
)
def test_the_users_flag_wins_with_a_log_line(resolve, flags, step, backend, interval, monkeypatch):
    lines = []
    monkeypatch.setattr(settings.logger, "warning", lambda text, kept: lines.append(kept))
    args, config = resolve(*flags)
    assert settings.step_tokens(args) == step
    assert config.cuda_graph_config.prefill.backend == backend
    assert config.prefill_decode_interval == interval
    assert len(lines) == 1


@pytest.mark.parametrize(
    ("conflict", "reason"),
    [
        ({"speculative_algorithm": "EAGLE3"}, "--speculative-algorithm is set"),
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference is set"),
        ({"pp_size": 2}, "--pp-size is above 1"),
        ({"disaggregation_mode": "decode"}, "prefill and decode run on separate nodes"),
        ({"chunked_prefill_size": -1}, "chunked prefill is off"),
    ],
)
def test_a_conflict_turns_it_off_with_a_reason(resolve, conflict, reason):
    args, config = resolve(**conflict)
    assert not config.enable_mixed_chunk
    assert settings.why_not_in_worker(args) == reason


def test_unasked_it_is_on_for_qwen3_vl(resolve, monkeypatch, tmp_path):
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve("--model-path", str(checkpoint.build(tmp_path, "qwen3-vl")))
    assert config.enable_mixed_chunk
    assert settings.why_not_in_worker(args) is None


@pytest.mark.parametrize(
    ("flags", "machine", "reason"),
    [
        ((), {}, "on this model it delays the first token"),
        ((), {"device": "cpu"}, "no CUDA graphs"),
        ((), {"decode_attention_backend": "flashinfer"}, "other than fa3"),
        ((), {"tp_size": 2}, "--tp-size"),
        (("--chunked-prefill-size", "4096"), {}, "--chunked-prefill-size is set"),
        (("--prefill-decode-interval", "0"), {}, "--prefill-decode-interval is set"),
    ],
)
def test_elsewhere_it_has_to_be_asked_for(resolve, monkeypatch, flags, machine, reason):
    assert resolve(*flags, **machine)[1].enable_mixed_chunk
    monkeypatch.delenv(settings.MIXED.variable)
    args, config = resolve(*flags, **machine)
    assert not config.enable_mixed_chunk
    assert reason in settings.why_not_in_worker(args)
