import pytest

from bench.host_cost.__main__ import targets


def rows(step, device="cuda", **microseconds):
    labels = {"sglang": "v", "device": device, "step": step}
    return [
        labels | {"batch": int(size[1:]), "stock_us": stock, "ours_us": ours}
        for size, (stock, ours) in microseconds.items()
    ]


@pytest.mark.parametrize(
    ("timed", "missed"),
    [
        (rows("decode", b1=(20, 5), b32=(110, 5), b1024=(4000, 9)), None),
        (rows("prefill", b1=(20, 160), b1024=(3000, 3300)), None),
        (rows("decode", b1=(20, 71)), "batch 1, time / stock's: 3.55"),
        (rows("prefill", b1024=(3000, 3900)), "batch 1024, time / stock's: 1.3"),
        (rows("speculative", b1=(20, 5), b1024=(900, 11)), "its time at batch 1: 2.2"),
        (rows("speculative", "cpu", b1=(20, 5), b1024=(900, 11)), None),
    ],
)
def test_check_passes_a_tie_and_names_a_miss(timed, missed):
    misses = [str(target) for target in targets(timed) if not target.met]
    assert [missed in text for text in misses] == [True] * (missed is not None)
