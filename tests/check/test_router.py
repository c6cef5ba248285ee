"""`check --url` against a stand-in for a router. tests/server/test_router.py has the real one."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sglang_mm_resident._check import cli
from sglang_mm_resident._srt import status
from tests.check.test_rollout import SOUND, TEXT_MODEL, off

REFUSALS = {
    "cache_salt": "cache_salt should be a string for a single request.",
    "mm_processor_kwargs": "max_pixels must be a positive number, not -1.",
    "preprocess_kwargs": "max_pixels must be a positive number, not -1.",
}


class Handler(BaseHTTPRequestHandler):
    """The router is at the root, and each worker under a path of its own."""

    def do_GET(self):
        fleet, name = self.server, self.path.split("/")[1]
        if self.path == "/workers":
            listed = [{"url": f"{fleet.url}/{n}", "model_id": "m"} for n in fleet.workers]
            self.reply(200, {"workers": listed})
        elif facts := fleet.workers.get(name):
            self.reply(200, {"mm_resident": status.nested(facts)})
        else:
            self.reply(503, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        (field,) = (name for name in REFUSALS if name in body)
        self.reply(*self.server.instead.get(field, (400, {"message": REFUSALS[field]})))

    def reply(self, code, body):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def check(capsys):
    def run(workers, **instead):
        with HTTPServer(("127.0.0.1", 0), Handler) as fleet, contextlib.ExitStack() as stack:
            fleet.url = f"http://127.0.0.1:{fleet.server_port}"
            fleet.workers, fleet.instead = workers, instead
            threading.Thread(target=fleet.serve_forever, args=(0.01,)).start()
            stack.callback(fleet.shutdown)
            return cli.main("check", ["--url", fleet.url + "/"]), *capsys.readouterr()

    return run


def test_every_worker_is_checked_though_some_fail(check):
    code, out, err = check({"a": None, "b": SOUND | off("tower", "a flag"), "c": SOUND})
    assert code == 1 and out.count("Feature") == 2 and err.count("FAILED") == 2
    assert "/a is not a working SGLang server" in err and "/b: tower should serve" in err


def test_the_ranks_of_one_worker_are_checked_once(check):
    code, out, _ = check({"a": SOUND, "a@0": None, "a@1": None})
    assert code == 0 and out.count("Feature") == 1


@pytest.mark.parametrize("field", REFUSALS)
def test_a_dropped_field_fails_and_is_named(check, field):
    code, out, err = check({"a": SOUND}, **{field: (200, {})})
    assert code == 1 and "Passed" not in out
    assert all(f"the router drops {field} from" in line for line in err.splitlines())


def test_a_routers_own_refusal_proves_nothing(check):
    code, _, err = check({"a": SOUND}, cache_salt=(400, {"error": "cache_salt: invalid type"}))
    assert code == 1 and "cannot tell" in err and "invalid type" in err


def test_a_text_model_needs_no_media_options(check):
    assert check({"a": SOUND | TEXT_MODEL}, preprocess_kwargs=(200, {}))[0] == 0


def test_a_router_without_workers_fails(check):
    code, _, err = check({})
    assert code == 1 and "has no workers" in err
