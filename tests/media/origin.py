"""A web server on the loopback address that serves one file, well or badly."""

import asyncio
import contextlib
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


async def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


@contextlib.contextmanager
def origin(file):
    """`asked` has each path requested, and `open` the replies whose client is still waiting."""
    site = SimpleNamespace(asked=[], open=set(), fail=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            site.asked.append(self.path)
            if self.path == "/file":
                self.begin(200, len(file))
                self.wfile.write(file)
            elif self.path == "/loop":
                self.begin(302, 0, Location="/loop")
            elif self.path == "/huge":
                self.begin(200, 1 << 30)
            else:
                self.keep_waiting()

        def keep_waiting(self):
            site.open.add(self)
            if self.path == "/stalling":
                self.begin(200, len(file))
            while not select.select([self.connection], [], [], 0.02)[0]:
                if self.path == "/fails-later" and site.fail.is_set():
                    self.begin(404, 0)
                    break
            site.open.remove(self)

        def begin(self, code, length, **headers):
            self.send_response(code)
            for name, value in {"Content-Length": length, **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()
