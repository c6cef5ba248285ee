"""Copies a process's counts to SGLang's /metrics, from a thread, so that no step pays for it."""

import threading
import time
from collections.abc import Callable
from typing import Any

from sglang_mm_resident import __version__
from sglang_mm_resident._srt import status

PREFIX = "sglang:mm_resident_"
PERIOD = 1.0  # seconds


class Exporter:
    """`collector` is SGLang's own for this process. We take its labels and its backend."""

    def __init__(self, collector: Any, read: Callable[[], dict[str, int]]) -> None:
        # On import it looks for a variable that SGLang sets while launching.
        from prometheus_client import Counter, Gauge

        self._counter = collector._counter_cls or Counter
        self._gauge = collector._gauge_cls or Gauge
        self._labels, self._read = dict(collector.labels), read
        self._metrics: dict[str, Any] = {}
        self._exported: dict[str, int] = {}

    def start(self) -> None:
        # Prometheus sees no increase in a series that first appears at 1.
        for series in list(status.declared.values()):
            if isinstance(series, status.Reasons):
                for reason in series.explanations:
                    self._export(f"{series.name}.{reason}", 0)
        self.update()
        threading.Thread(target=self._run, name="mm_resident metrics", daemon=True).start()

    def export_identity(self) -> None:
        self._child("info", "The version, as a label", level=True, version=__version__).set(1)
        for feature, on in status.states().items():
            self._child("enabled", "Whether a feature is on", level=True, feature=feature).set(on)

    def update(self) -> None:
        for name, value in self._read().items():
            if value != self._exported.get(name):
                self._export(name, value)

    def _run(self) -> None:
        while True:
            time.sleep(PERIOD)
            self.update()

    def _export(self, name: str, value: int) -> None:
        series, labels = status.declared.get(name), {}
        if series is None:
            parent, _, label = name.rpartition(".")
            series = status.declared[parent]
            labels = {parent.partition("_by_")[2] or "reason": label}
        if isinstance(series, status.Level):
            self._child(series.name, series.meaning, level=True).set(value)
        else:
            counter = self._child(f"{series.name}_total", series.meaning, level=False, **labels)
            counter.inc(value - self._exported.get(name, 0))
        self._exported[name] = value

    def _child(self, name: str, meaning: str, *, level: bool, **own: str) -> Any:
        labels = self._labels | own
        if name not in self._metrics:
            # Tokenizer workers have the same labels, so their levels are added up.
            options: dict[str, Any] = {"multiprocess_mode": "livesum"} if level else {}
            self._metrics[name] = (self._gauge if level else self._counter)(
                name=PREFIX + name.replace(".", "_"),
                documentation=meaning,
                labelnames=list(labels),
                **options,
            )
        return self._metrics[name].labels(**labels)
