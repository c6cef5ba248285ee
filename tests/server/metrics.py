"""Reads /metrics as Prometheus does, and holds it to /server_info."""

import time
from collections import Counter

import requests
from prometheus_client.parser import text_string_to_metric_families

PREFIX = "sglang:mm_resident_"
NOT_COUNTS = ("version", "switches", "decode_steps", "stock_steps")  # the last two repeat others


def samples(server):
    families = text_string_to_metric_families(requests.get(server.url + "/metrics").text)
    return [sample for family in families for sample in family.samples]


def _exported(server):
    """Summed over ranks, by the path that /server_info would give."""
    sums = Counter()
    for name, labels, value, *_ in samples(server):
        if name.startswith(PREFIX) and name not in (PREFIX + "info", PREFIX + "enabled"):
            own = [labels[label] for label in ("reason", "mode") if label in labels]
            sums["_".join([name.removeprefix(PREFIX).removesuffix("_total"), *own])] += value
    return dict(+sums)


def _reported(section, path=()):
    for name, value in section.items():
        if not path and name in NOT_COUNTS:
            continue
        if isinstance(value, dict):
            yield from _reported(value, (*path, name))
        elif type(value) is int and value:
            yield "_".join((*path, name)), value


def check(server):
    """On an idle server every count is in both, once, under the labels of SGLang's own series."""
    deadline = time.monotonic() + 20
    while (exported := _exported(server)) != (reported := dict(_reported(server.counters()))):
        assert time.monotonic() < deadline, (exported, reported)
        time.sleep(0.3)
    assert exported["steps_by_mode_decode"] > 0

    found = samples(server)
    theirs = [s.labels for s in found if s.name == "sglang:max_total_num_tokens"]
    ours = [s.labels for s in found if s.name == PREFIX + "deltas_uploaded_total"]
    assert ours and all(labels in theirs for labels in ours)
    return ours
