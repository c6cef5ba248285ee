"""What makes the comparison refuse a server or a figure. tests/server has the real ones."""

import socket
from types import SimpleNamespace

import pytest

from bench import endpoint
from bench.errors import BenchError
from bench.serving import generator, guards
from bench.serving.cli import main
from bench.serving.measure import Died, Loader
from bench.serving.presets import PRESETS
from bench.serving.results import Contender
from bench.serving.traffic import Request
from tests.bench.accuracy_stubs import HANG_UP, serve

MOE = "SGLANG_MM_RESIDENT_MOE"
IMAGES, TEXT = (PRESETS[name].but(prompts=2) for name in ("cpu", "text"))
STOCK = Contender(name="stock", stock=True)
OURS = Contender(name="ours", stock=False)


def load(**second):
    request = Request("/generate", {}, 64, text_tokens=19, unread_tokens=22)
    sound = {"samples": {0: generator.Sample([0.1])}, "prompt_tokens": 23, "output_tokens": 64}
    replies = [generator.Reply(request, **sound), generator.Reply(request, **sound | second)]
    return generator.Load([replies], 1, 0.1)


def counters(active=True, uploaded=0, **moe):
    moe = {"enabled": False, "kernel_calls": 0} | moe
    return {"active": active, "deltas_uploaded": uploaded, "moe": moe}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"error": "Server\ndisconnected"}, ": Server disconnected"),
        ({"samples": {}}, "no token"),
        ({"output_tokens": 9}, "after 9 of 64 tokens"),
        ({"prompt_tokens": 0}, "broke off"),
        ({"prompt_tokens": 22}, "images did not reach the model"),
    ],
)
def test_a_faulty_run_is_refused(change, cause):
    guards.check_requests(load())
    with pytest.raises(BenchError, match=f"1 of 2 requests failed.*{cause}"):
        guards.check_requests(load(**change))


@pytest.mark.parametrize(
    ("workload", "server", "ours", "reads_images", "cause"),
    [
        (IMAGES, OURS, None, True, "so it is stock SGLang"),
        (IMAGES, OURS, counters(active=False), True, "not active"),
        (IMAGES, STOCK, counters(active=False), True, "should be stock"),
        (IMAGES, STOCK, None, False, "reads no images"),
    ],
)
def test_the_wrong_server_is_refused(workload, server, ours, reads_images, cause):
    with pytest.raises(BenchError, match=cause):
        guards.check_server(
            workload, server, {"model_path": "m", "mm_resident": ours}, reads_images
        )


def test_every_image_request_must_reach_the_pool_during_the_run():
    guards.check_our_code_ran(IMAGES, OURS, counters(uploaded=50), counters(uploaded=52))
    with pytest.raises(BenchError, match="only 1 of 2"):
        guards.check_our_code_ran(IMAGES, OURS, counters(uploaded=50), counters(uploaded=51))
    thin = PRESETS["crops"].but(prompts=2)
    guards.check_our_code_ran(thin, OURS, counters(uploaded=50), counters(uploaded=51))
    with pytest.raises(BenchError, match="only 0 of 2"):
        guards.check_our_code_ran(thin, OURS, counters(uploaded=50), counters(uploaded=50))


def test_the_moe_kernel_must_have_run_if_only_in_graph_capture():
    captured = counters(active=False, enabled=True, kernel_calls=48)
    guards.check_server(TEXT, OURS, {"mm_resident": captured}, reads_images=False)
    guards.check_our_code_ran(TEXT, OURS, captured, captured)
    asking = Contender(name="ours", stock=False, env={MOE: "1"})
    with pytest.raises(BenchError, match="no FP8 experts"):
        guards.check_our_code_ran(TEXT, asking, {}, counters(False, reason="no FP8 experts"))
    with pytest.raises(BenchError, match="never ran: swizzle"):
        guards.check_our_code_ran(
            TEXT, OURS, {}, counters(enabled=True, stock_reasons={"swizzle": 3})
        )


def test_questions_about_one_page_decode_it_once_and_must_share_it():
    def check(decoded, saved):
        media = {"enabled": True, "decoded": decoded, "encoded_tokens": 9}
        after = counters(uploaded=64) | {"media": media, "shared": {"enabled": True, "n": saved}}
        guards.check_our_code_ran(PRESETS["fanout"], OURS, {"shared": {"n": 5}}, after)

    check(2, 6)
    with pytest.raises(BenchError, match="only 1 of 2 new files"):
        check(1, 6)
    with pytest.raises(BenchError, match="SHARED is on, but its code never ran"):
        check(2, 5)


def test_a_fusion_that_was_asked_for_or_is_said_to_be_on_must_have_run():
    def check(server, **rotary):
        report = counters() | {"rotary": rotary}
        guards.check_our_code_ran(TEXT, server, report, report)

    asking = Contender(name="ours", stock=False, env={"SGLANG_MM_RESIDENT_FUSE_KV": "1"})
    check(asking, fused_kv=True, fused_kv_calls=28)
    check(OURS, fused_kv=False, fused_kv_reason="an FP8 cache")
    with pytest.raises(BenchError, match="FUSE_KV is on, but its code never ran: an FP8 cache"):
        check(asking, fused_kv=False, fused_kv_reason="an FP8 cache")
    with pytest.raises(BenchError, match=r"FUSE_NORM is on.*fused_norm_calls counted nothing"):
        check(OURS, fused_norm=True, fused_norm_calls=0)


@pytest.mark.parametrize(
    ("decoded", "encoded", "cause"),
    [(11, 99, "decoded only 1 of 2 new files"), (12, 50, "encoded_tokens counted nothing")],
)
def test_new_media_must_be_decoded_and_encoded_during_the_run(decoded, encoded, cause):
    def check(decoded, encoded):
        before = counters() | {"media": {"decoded": 10, "encoded_tokens": 50}}
        media = {"enabled": True, "decoded": decoded, "encoded_tokens": encoded}
        guards.check_our_code_ran(IMAGES, OURS, before, counters(uploaded=2) | {"media": media})

    check(12, 99)
    with pytest.raises(BenchError, match=cause):
        check(decoded, encoded)


@pytest.mark.parametrize(
    ("feature", "counter", "idle"),
    [("tower", "calls", TEXT), ("mixed", "replayed_steps", PRESETS["single"])],
)
def test_a_feature_must_run_on_the_workloads_that_give_it_work(feature, counter, idle):
    def check(workload, count):
        after = counters(uploaded=999) | {feature: {"enabled": True, counter: count}}
        guards.check_our_code_ran(workload, OURS, {feature: {counter: 5}}, after)

    check(PRESETS["short"], 6)
    check(idle, 5)
    with pytest.raises(BenchError, match=f"{feature.upper()} is on, but its code never ran"):
        check(PRESETS["short"], 5)


def test_only_settings_that_matter_count_as_different():
    first = {"port": 1, "nccl_port": 2, "api_key": "a", "tp_size": 1, "mm_feature_transport": "a"}
    second = {"port": 3, "nccl_port": 4, "tp_size": 2, "mm_feature_transport": "b"}
    assert endpoint.differing_settings(first, second) == ["mm_feature_transport", "tp_size"]


def refusal(capsys, tmp_path, port):
    url, path = f"http://127.0.0.1:{port}", tmp_path / "r.json"
    assert main(["--stock-url", url, "--ours-url", url, "--output", str(path)]) == 2
    assert not path.exists()
    message = capsys.readouterr().err
    assert url in message
    return message


def test_a_dead_server_is_named(capsys, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert "no server answers" in refusal(capsys, tmp_path, reserved.getsockname()[1])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, b"nothing here"), "/server_info gave HTTP 404"),
        ((200, b"<html>"), "not a working SGLang server"),
        ((200, {"service": "other"}), "not an SGLang server"),
        ((401, b""), "set OPENAI_API_KEY"),
    ],
)
def test_another_service_on_the_port_is_named(capsys, tmp_path, reply, cause):
    with serve(lambda request: reply) as port:
        assert cause in refusal(capsys, tmp_path, port)


@pytest.mark.parametrize(
    ("dies", "kind", "cause"), [(True, Died, "the server died"), (False, BenchError, "no token")]
)
def test_a_failed_load_is_blamed_on_a_death_only_if_there_was_one(monkeypatch, dies, kind, cause):
    info = dict.fromkeys(
        ["model_path", "tokenizer_path", "version", "has_image_understanding"], "x"
    )
    replies = [(200, info)]

    def failing_load(*_):
        if dies:
            replies.append(HANG_UP)
        return load(samples={})

    monkeypatch.setattr(generator, "run", failing_load)
    monkeypatch.setattr(endpoint, "command", lambda *_: None)
    loader = Loader(SimpleNamespace(of=lambda *_: []), timeout=5)
    with serve(lambda request: replies[-1]) as port, pytest.raises(kind, match=cause):
        loader.measure(STOCK, f"http://127.0.0.1:{port}", IMAGES, seed=1, rate=None)


def test_a_server_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(generator.Stalled):
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        generator.run(url, [[[Request("/generate", {})]]], [0], concurrency=1, timeout=0.2)
