"""`check --url` against a stand-in for /server_info."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sglang_mm_resident._check import cli
from sglang_mm_resident._srt import status
from tests.check import command

KEY = "a key"
SWITCHED = ("media", "tower", "rotary", "mixed", "shared", "moe")
SOUND = {
    "active": True,
    **{f"{name}.enabled": True for name in SWITCHED},
    **{f"{name}.enabled": True for name in ("media.ahead", "tower.graphs", "shared.decode")},
    "rotary.fused_norm": True,
    "rotary.fused_kv": True,
}


def off(name, reason):
    return {f"{name}.enabled": False, f"{name}.reason": reason}


def switch(name, value):
    return {f"switches.SGLANG_MM_RESIDENT_{name.upper()}": value}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        allowed = self.headers["Authorization"] == f"Bearer {KEY}"
        self.send_response(401 if not allowed else 200 if self.path == "/server_info" else 404)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.info).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.url, server.info = f"http://127.0.0.1:{server.server_port}", {"version": "1.0.1"}
        yield server
        server.shutdown()


@pytest.fixture
def check(server, capsys):
    def run(changes=None, path=""):
        if changes is not None:
            server.info["mm_resident"] = status.nested(SOUND | changes)
        return cli.main("check", ["--url", server.url + path]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {},
        off("media", "SGLANG_MM_RESIDENT_MEDIA is off") | switch("media", False),
        off("moe", "no layer has FP8 experts"),
        off("mixed", "--enable-lora is set, so it takes SGLANG_MM_RESIDENT_MIXED=1"),
        off("shared", "it needs SGLang 1.0.1"),
        off("shared.decode", "on a GPU it takes SGLANG_MM_RESIDENT_SHARED=1"),
        off("rotary", "Qwen3_5AttentionDecoderLayer has its own fused kernel on cuda"),
        {"requests.refused.empty": 3},
    ],
)
def test_what_is_off_by_choice_or_by_the_model_passes(check, changes):
    code, out, err = check(changes)
    assert (code, err) == (0, "") and "Passed" in out


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"active": False}, "positions should serve"),
        *(
            (off(name, "a flag is set"), f"{name} should serve, and is off: a flag is set")
            for name in ("media", "tower", "rotary", "mixed", "shared")
        ),
        (off("moe", "no experts") | switch("moe", True), "unset SGLANG_MM_RESIDENT_MOE"),
        (off("shared.decode", "triton") | switch("shared", True), "shared.decode should serve"),
        ({"rotary.fused_kv": False} | switch("fuse_kv", True), "rotary.fused_kv should serve"),
        ({"stock_steps_by_mode.extend": 2}, "stock_steps_by_mode.extend is 2"),
        ({"media.stock_reasons.audio": 1}, "media.stock_reasons.audio is 1"),
        ({"shared.decode.stock_reasons.rows": 5}, "shared.decode.stock_reasons.rows is 5"),
    ],
)
def test_each_fault_fails_alone_and_is_named(check, changes, fault):
    code, out, err = check(changes)
    assert code == 1 and "Passed" not in out
    assert fault in err and err.count("FAILED") == 1


def test_a_server_with_every_switch_off_fails(server):
    facts = dict(SOUND)
    for name in SWITCHED:
        facts |= off(name, "its switch is off") | switch(name, False)
    server.info["mm_resident"] = status.nested(facts)
    done = command.run("--url", server.url)
    assert (done.returncode, done.stderr) == (
        1,
        "FAILED: every feature that has a switch is off.\n",
    )
    assert command.rows(done.stdout)["media"] == ("off", "its switch is off")


def test_no_report_fails_with_the_cause(check, server, monkeypatch):
    def cause(**options):
        code, out, err = check(**options)
        assert (code, out) == (1, "")
        return err

    assert "runs without our plugin" in cause()
    assert "gave HTTP 404" in cause(path="/v1")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert "set OPENAI_API_KEY" in cause()
    server.shutdown()
    server.server_close()
    assert "no server answers" in cause()
