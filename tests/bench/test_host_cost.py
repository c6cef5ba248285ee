import pytest

from bench.host_cost.__main__ import targets


def rows(step, **microseconds):
    return [
        {"sglang": "v", "step": step, "batch": int(size[1:]), "stock_us": stock, "ours_us": ours}
        for size, (stock, ours) in microseconds.items()
    ]


@pytest.mark.parametrize(
    ("timed", "missed"),
    [
        (rows("decode", b1=(20, 5), b32=(110, 5), b1024=(4000, 9)), None),
        (rows("decode", b1=(20, 21)), "batch 1: 0.95x stock's speed (target 1x)"),
        (rows("decode", b1=(20, 5), b32=(30, 5)), "(target 7x)"),
        (rows("decode", b1=(20, 5), b1024=(900, 5)), "(target 200x)"),
        (rows("speculative", b1=(20, 5), b1024=(900, 11)), "2.20x its time at batch 1"),
        (rows("prefill", b1=(7, 5), b1024=(3000, 2500)), None),
    ],
)
def test_check_names_the_missed_target(timed, missed):
    misses = [target.text for target in targets(timed) if target.margin < 1]
    assert [missed in text for text in misses] == [True] * (missed is not None)
