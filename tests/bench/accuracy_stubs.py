"""Scripted HTTP servers on 127.0.0.1, and a way to call the command."""

import json
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from types import SimpleNamespace

from bench.accuracy.cli import main

HANG_UP = object()


def accuracy(*args):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        code = main([str(arg) for arg in args])
    lines = out.getvalue().splitlines() or [""]
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue(), last=lines[-1])


def saved(path):
    return [line for line in map(json.loads, path.read_text().splitlines()) if "id" in line]


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


@contextmanager
def serve(respond):
    """`respond(request)` returns (status, body[, headers]) or HANG_UP. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (reply := respond(self)) is HANG_UP:
                return
            status, body, *headers = reply
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in dict(*headers, **{"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = handle_any

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Chat:
    """An OpenAI-style server whose `answer(prompt)` a test sets."""

    def __init__(self):
        self.answer = lambda prompt: completion("Answer: B")
        self.models = ["tiny"]
        self.server_info = None
        self.key = None
        self.dead = False
        self.bodies = []

    def __call__(self, request):
        if self.dead:
            return HANG_UP
        if self.key and request.headers["Authorization"] != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if request.path == "/v1/models":
            return 200, {"data": [{"id": model} for model in self.models]}
        if request.path == "/server_info" and self.server_info:
            return 200, self.server_info
        if request.path != "/v1/chat/completions":
            return 404, b"Not Found"
        self.bodies.append(body := json.loads(request.body))
        content = body["messages"][0]["content"]
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        return self.answer(content)
