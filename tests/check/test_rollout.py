"""`check --url` against a stand-in for /server_info."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest import mock

import pytest

from sglang_mm_resident._check import cli
from sglang_mm_resident._excuses import Excuse
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.media import rules as media_rules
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
    with mock.patch.object(status, "facts", {}) as facts:
        status.decide(name, reason, log=False)
    return facts


def switch(name, value):
    return {f"switches.SGLANG_MM_RESIDENT_{name.upper()}": value}


NO_TOWER = "the model has no vision tower that we know on this SGLang"
OTHER_MODEL = {
    **off("media", Excuse.OTHER_FAMILY("ernie4_5_moe_vl")),
    **off("tower", NO_TOWER),
    **off("mixed", Excuse.OTHER_FAMILY("ernie4_5_moe_vl")),
    "media.stock_reasons.model": 7,
}
TEXT_MODEL = {
    **OTHER_MODEL,
    **off("media", Excuse.NO_MEDIA()),
    **off("rotary", Excuse.NO_MROPE()),
    "active": False,
    **off("positions", Excuse.NO_MROPE()),
}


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
        off("mixed", Excuse.OPT_IN("--cpu-offload-gb is set", "SGLANG_MM_RESIDENT_MIXED")),
        off("shared", Excuse.NEEDS_SGLANG_1("it")),
        off("shared.decode", "on a GPU it takes SGLANG_MM_RESIDENT_SHARED=1"),
        off("rotary", Excuse.OWN_KERNEL("Qwen3_5AttentionDecoderLayer", "cuda")),
        {"requests.refused.empty": 3},
        {"active": False} | off("positions", Excuse.IGNORES_DELTA()),
        TEXT_MODEL,
        TEXT_MODEL | off("media", "SGLANG_MM_RESIDENT_MEDIA is off") | switch("media", False),
        OTHER_MODEL,
        OTHER_MODEL | off("rotary", Excuse.OWN_ROTATION("Ernie")),
        off("media", Excuse.NEEDS_SGLANG_1("glm4v")) | off("tower", NO_TOWER),
        off("moe", "it needs SGLANG_MM_RESIDENT_MOE=1") | {"moe.stock_reasons.not_asked_for": 9},
    ],
)
def test_what_is_off_by_choice_or_by_the_model_passes(check, changes):
    code, out, err = check(changes)
    assert (code, err) == (0, "") and "Passed" in out


@pytest.mark.parametrize(
    "counter",
    [
        "media.stock_reasons.preprocessed",
        "media.stock_reasons.audio",
        "media.stock_reasons.trusted_hashes",
        "shared.decode.stock_reasons.rows",
        "stock_steps_by_mode.decode",
    ],
)
def test_work_that_was_rightly_left_to_stock_is_named_and_passes(check, counter):
    code, out, err = check({counter: 1} | switch("media", True) | switch("shared", True))
    assert (code, err) == (0, "") and f"{counter} is 1" in out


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
        (
            {"media.stock_reasons.audio": 1, "media.stock_reasons.processor": 3},
            "stock code: media.stock_reasons.processor is 3;",
        ),
        ({"rotary.stock_reasons.strides": 4}, "rotary.stock_reasons.strides is 4"),
        ({"tower.stock_reasons.unprepared": 1}, "tower.stock_reasons.unprepared is 1"),
        ({"moe.stock_reasons.swizzle": 1} | switch("moe", True), "moe.stock_reasons.swizzle is 1"),
        (
            {"shared.decode.stock_reasons.call": 5} | switch("shared", True),
            "shared.decode.stock_reasons.call is 5",
        ),
        (off("tower", NO_TOWER), "tower should serve"),
        (off("shared", "this flag needs SGLang 1.0.1"), "shared should serve"),
        (TEXT_MODEL | switch("media", True), "media should serve"),
        (TEXT_MODEL | off("shared", "--disable-radix-cache is set"), "shared should serve"),
        (OTHER_MODEL | off("rotary", "--enable-torch-compile"), "rotary should serve"),
    ],
)
def test_each_fault_fails_alone_and_is_named(check, changes, fault):
    code, out, err = check(changes)
    assert code == 1 and "Passed" not in out
    assert fault in err and err.count("FAILED") == 1


@pytest.mark.parametrize(
    ("model_type", "sees"), [("qwen2", False), ("gemma3", True), ("glm4v", True)]
)
def test_the_rules_own_codes_excuse_a_model_of_another_family(check, monkeypatch, model_type, sees):
    monkeypatch.setattr(media_rules.compat, "IS_1", False)
    model = SimpleNamespace(is_multimodal=sees, hf_config=SimpleNamespace(model_type=model_type))
    code, _, err = check(off("media", media_rules.why_not_model(model)) | off("tower", NO_TOWER))
    assert (code, err) == (0, "")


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
