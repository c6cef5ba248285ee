"""Counts on their way to /metrics, and from one tokenizer worker to another."""

import functools
import os
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

from sglang_mm_resident._srt import metrics, status
from sglang_mm_resident._srt.front import shared_counts


@pytest.fixture(autouse=True)
def own_status(monkeypatch):
    for name, empty in {"counts": defaultdict(int), "facts": {}, "declared": {}}.items():
        monkeypatch.setattr(status, name, empty)
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_each_kind_of_series_is_exported(monkeypatch):
    monkeypatch.setattr(metrics.Exporter, "_run", lambda self: None)
    registry = CollectorRegistry()
    collector = SimpleNamespace(
        labels={"model_name": "m"},
        _counter_cls=functools.partial(Counter, registry=registry),
        _gauge_cls=functools.partial(Gauge, registry=registry),
    )
    hits, size = status.Counter("a.hits", "Hits"), status.Level("a.bytes", "Size")
    reasons = status.Reasons("a", "work", odd="it is odd", big="it is big")
    steps = status.Labelled("a.steps_by_mode", "Steps")
    hits.add(2)
    exporter = metrics.Exporter(collector, lambda: dict(status.counts))
    exporter.start()
    for level in (700, 30):
        hits.add(3)
        size.set(level)
        reasons.add("odd")
        steps.add("decode")
        exporter.update()
        exporter.update()

    def value(name, **labels):
        return registry.get_sample_value(metrics.PREFIX + name, collector.labels | labels)

    assert (value("a_hits_total"), value("a_bytes")) == (8, 30)
    assert value("a_steps_by_mode_total", mode="decode") == 2
    assert [value("a_stock_reasons_total", reason=reason) for reason in ("odd", "big")] == [2, 0]


WORKER = """
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.front import shared_counts
shared_counts.start(shared=True)
status.Counter("a.hits", "").add(2**40)
status.Labelled("a.refused", "").add("empty")
"""


def test_a_worker_reports_the_counts_of_others_even_once_they_are_gone():
    with shared_counts.make_folder():
        shared_counts.start(shared=True)
        status.Counter("a.hits", "").add(5)
        for _ in range(2):
            subprocess.run([sys.executable, "-c", WORKER], env=os.environ, check=True)
        total = status.total([*map(status.nested, shared_counts.of_every_worker())])
        assert total == {"a": {"hits": 2**41 + 5, "refused": {"empty": 2}}}

        shared_counts.start(shared=False)
        assert shared_counts.of_every_worker() == [{}]
