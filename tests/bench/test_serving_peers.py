"""The whole command, against scripted servers: ours, stock, and a peer with few routes."""

import contextlib
import json
import time
from types import SimpleNamespace

import pynvml
import pytest

from bench.harness import checkpoint
from bench.serving import machine, results_file, utilisation
from bench.serving.cli import main
from tests.bench.accuracy_stubs import serve

SMALL = ["--num-prompts=3", "--image-resolution=56x56", "--rounds=1"]


class Scripted:
    """Writes four tokens a chunk, and keeps the chat requests and the flushes that it got."""

    def __init__(self, **info):
        self.info, self.bodies, self.flushes, self.obeys = info, [], 0, True

    def __call__(self, request):
        if request.path == "/v1/chat/completions":
            self.bodies.append(body := json.loads(request.body))
            return self.chat(body)
        if not self.info:
            return (200, {"data": [{"id": "its-name"}]}) if "/v1/" in request.path else (404, b"")
        self.flushes += "flush" in request.path
        if "mm_resident" in self.info:
            self.info["mm_resident"] = {"active": True, "deltas_uploaded": len(self.bodies)}
        return 200, self.info | {"version": "1", "has_image_understanding": True}

    def chat(self, body):
        if not self.info and body.get("model") != "its-name":
            return 404, {"error": "no such model"}
        length = body["max_completion_tokens"]
        piece = {"content": "{" if self.obeys else "Sure"}
        choice = {"index": 0, "logprobs": self.obeys and body.get("logprobs")}

        def chunk(tokens, *choices):
            usage = {"prompt_tokens": 900, "completion_tokens": min(tokens, length)}
            return {"choices": [choice | each for each in choices], "usage": usage}

        if not body["stream"]:
            return 200, chunk(length, {"message": piece, "finish_reason": "length"})
        chunks = [chunk(tokens, {"delta": piece}) for tokens in range(4, length + 4, 4)]
        lines = [f"data: {json.dumps(each)}\n\n" for each in (*chunks, chunk(length))]
        return 200, "".join(lines).encode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(checkpoint.build(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def running(model, monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda: {"gpu": machine.NO_GPU})
    info = {"model_path": model, "tokenizer_path": model}
    servers = {"stock": Scripted(**info), "ours": Scripted(**info, mm_resident={})}
    servers["peer"] = Scripted()
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(serve(each)) for name, each in servers.items()}
        urls = [f"--{name}-url=127.0.0.1:{port}" for name, port in ports.items()]
        yield SimpleNamespace(**servers, urls=urls)


def test_each_server_gets_the_same_requests_and_a_form_may_be_ours_alone(running, tmp_path, capsys):
    presets = ["--preset", "crops", "crops:stream=on", "crops:form=sampled,only=ours"]
    path = tmp_path / "r.json"
    assert main([*running.urls, *SMALL, *presets, f"--output={path}", "--no-warm-up"]) == 0

    def sent(server):
        return sorted(json.dumps(body | {"model": ""}, sort_keys=True) for body in server.bodies)

    assert sent(running.stock) == sent(running.peer)
    assert set(sent(running.stock)) < set(sent(running.ours))
    assert [body.get("top_k") for body in running.ours.bodies] == [None] * 6 + [20] * 3
    assert (running.stock.flushes, running.ours.flushes) == (2, 3)

    found = results_file.read(path)
    assert {row.measurement.output_tokens for row in found.rows} == {16 + 104 + 192}
    timed = {row.workload for row in found.rows if row.measurement.mean_ttft_ms}
    assert timed == {"crops-streamed"}
    rate = {(row.workload, row.server): row.measurement.output_throughput for row in found.rows}
    rows = [line.replace("|", " ").split() for line in capsys.readouterr().out.splitlines()]
    over_peer = rate["crops", "ours"] / rate["crops", "peer"]
    assert f"crops tokens/s ours / peer {over_peer:.3f}".split() in [row[:6] for row in rows]
    (sampled,) = (row for row in rows if row[:1] == ["crops-sampled"])
    share = rate["crops-sampled", "ours"] / rate["crops", "ours"]
    assert float(sampled[-1]) == pytest.approx(share, abs=0.006)


def test_a_peer_never_sees_an_input_again_in_another_run(running, tmp_path):
    for name in ("first", "second"):
        command = [*running.urls[1:], *SMALL, "--preset=single", f"--output={tmp_path}/{name}.json"]
        assert main(command) == 0
    parts = [part for body in running.peer.bodies for part in body["messages"][0]["content"]]
    assert len({json.dumps(part) for part in parts}) == len(parts) == 2 * (1 + 3) * 2


@pytest.mark.parametrize(
    ("form", "cause"), [("json", "schema was ignored"), ("logprobs", "no log")]
)
def test_a_server_that_ignores_a_form_loses_only_its_own_row(running, tmp_path, form, cause):
    running.peer.obeys, path = False, tmp_path / "r.json"
    assert main([*running.urls, *SMALL, "--preset", form, "single", f"--output={path}"]) == 2
    found = results_file.read(path)
    (fault,) = found.faults()
    assert fault.startswith("peer: ") and cause in fault
    assert len(found.comparisons()) == 3


def test_the_busy_share_is_the_busiest_local_gpus(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
    readings = []

    def rates(gpu):
        readings.append(reading := (3, 20 + len(readings))[gpu])
        return SimpleNamespace(gpu=reading)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
    with utilisation.watch("http://localhost:1") as here, utilisation.watch("http://far") as there:
        while len(readings) < 4:
            time.sleep(0.01)
    assert here == {"gpu_busy": pytest.approx(sum(readings[1::2]) / len(readings[1::2]) / 100)}
    assert there == {}
