"""What an HTTP server is spared for each request."""

import gc
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.entrypoints.http_server import app

from sglang_mm_resident._srt.requests import overhead


@pytest.mark.parametrize("asked", [None, [500]])
def test_busy_routes_come_first_and_an_operators_thresholds_stay(asked, monkeypatch):
    monkeypatch.setattr(app.router, "routes", before := list(app.routes))
    before, flags = list(before), SimpleNamespace(gc_threshold=asked)
    state = SimpleNamespace(tokenizer_manager=SimpleNamespace(server_args=flags))
    with mock.patch.object(gc, "set_threshold") as set_threshold:
        overhead._start(lambda state: None, state)
    busy = app.routes[:3]
    assert {route.path for route in busy} == set(overhead._BUSY_ROUTES)
    assert app.routes[3:] == [route for route in before if route not in busy]
    assert set_threshold.called == (asked is None)
