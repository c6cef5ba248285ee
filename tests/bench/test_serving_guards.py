"""What makes the comparison refuse a server or a figure. tests/server has the real ones."""

import socket

import pytest

from bench.errors import BenchError
from bench.serving import endpoint, generator, guards
from bench.serving.cli import main
from bench.serving.measure import measure
from tests.bench.accuracy_stubs import HANG_UP, serve
from tests.bench.test_serving_results import example

MOE = "SGLANG_MM_RESIDENT_MOE"
IMAGES = example(prompts=2)[0].setup
SHAREGPT = example(prompts=2, preset="sharegpt", switches={MOE: True})[0].setup
CONTROL = example(control=True)[0].setup
RECORD = {
    "errors": ["", ""],
    "ttfts": [0.1, 0.2],
    "input_lens": [37, 37],
    "output_lens": [64, 64],
    "total_input_text_tokens": 38,
}


def counters(active=True, uploaded=0, **moe):
    moe = {"enabled": False, "kernel_calls": 0} | moe
    return {"active": active, "deltas_uploaded": uploaded, "moe": moe}


def test_a_sound_run_passes():
    guards.check_requests(IMAGES, RECORD)
    guards.check_requests(SHAREGPT, RECORD | {"output_lens": [5, 9], "input_lens": [19, 19]})
    assert guards.image_tokens(RECORD) == 36


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"errors": ["", "Traceback\nServerDisconnected"]}, "1 of 2 .*: ServerDisconnected"),
        ({"ttfts": [0.0, 0.0]}, "2 of 2 requests failed.* no token"),
        ({"output_lens": [64, 9]}, "after 9 of 64 tokens"),
        ({"input_lens": [22, 22]}, "images did not reach the model"),
        ({"errors": [""], "ttfts": [0.1], "output_lens": [64]}, "only 1 prompts"),
    ],
)
def test_a_faulty_run_is_refused(change, cause):
    with pytest.raises(BenchError, match=cause):
        guards.check_requests(IMAGES, RECORD | change)


@pytest.mark.parametrize(
    ("setup", "side", "ours", "reads_images", "cause"),
    [
        (IMAGES, "candidate", None, True, "so it is stock SGLang"),
        (IMAGES, "candidate", counters(active=False), True, "not active"),
        (IMAGES, "baseline", counters(active=False), True, "should be stock"),
        (CONTROL, "candidate", counters(), True, "should be stock"),
        (IMAGES, "baseline", None, False, "reads no images"),
        (SHAREGPT, "candidate", counters(), False, f"{MOE}=1"),
    ],
)
def test_the_wrong_server_is_refused(setup, side, ours, reads_images, cause):
    with pytest.raises(BenchError, match=cause):
        guards.check_server(setup, side, {"model_path": "m", "mm_resident": ours}, reads_images)


def test_every_image_request_must_reach_the_pool_during_the_run():
    guards.check_our_code_ran(IMAGES, counters(uploaded=50), counters(uploaded=52))
    with pytest.raises(BenchError, match="only 1 of 2"):
        guards.check_our_code_ran(IMAGES, counters(uploaded=50), counters(uploaded=51))


def test_the_moe_kernel_must_have_run_if_only_in_graph_capture():
    captured = counters(active=False, enabled=True, kernel_calls=48)
    guards.check_server(SHAREGPT, "candidate", {"mm_resident": captured}, reads_images=False)
    guards.check_our_code_ran(SHAREGPT, captured, captured)
    with pytest.raises(BenchError, match="no FP8 experts"):
        guards.check_our_code_ran(SHAREGPT, counters(), counters(enabled=True))
    with pytest.raises(BenchError, match=r"left to stock code \(swizzle\)"):
        guards.check_our_code_ran(SHAREGPT, counters(), counters(stock_reasons={"swizzle": 3}))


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
    ("dies", "cause"), [(True, "the server died"), (False, "the generator's own fault")]
)
def test_a_failed_load_is_blamed_on_the_server_only_if_it_died(monkeypatch, dies, cause):
    info = dict.fromkeys(
        ["model_path", "tokenizer_path", "version", "has_image_understanding"], "x"
    )
    replies = [(200, info)]

    def failing_load(*_):
        if dies:
            replies.append(HANG_UP)
        raise BenchError("the generator's own fault")

    monkeypatch.setattr(generator, "run", failing_load)
    with serve(lambda request: replies[-1]) as port:
        setup = example(urls={"baseline": f"http://127.0.0.1:{port}"})[0].setup
        with pytest.raises(BenchError, match=rf"stock \(.*{port}\): {cause}"):
            measure(setup, None, "baseline", seed=1)
