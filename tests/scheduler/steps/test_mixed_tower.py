"""A large image goes through the tower between decode steps, and Transformers judges the reply."""

import pytest

from bench.harness.prompts import Prompt
from sglang_mm_resident._srt import status
from tests.scheduler import test_media_schedules as media
from tests.scheduler.test_media_schedules import front, rig, vision  # noqa: F401

LARGE, OTHER = media.MEDIA[2], media.MEDIA[0]


@pytest.fixture
def streaming(rig, vision, monkeypatch):  # noqa: F811
    """Every image is too large for a step, and the store keeps none."""
    assert rig.scheduler.flush_cache()
    monkeypatch.setattr(rig.ours.pace, "tower_work", 1)
    vision.store.budget = 0
    rig.decoding((5,))
    yield rig
    rig.clear()


@pytest.mark.parametrize(
    "prompt",
    [Prompt("a", LARGE, "?"), Prompt("b" * 40, LARGE, "?"), Prompt("c", LARGE, OTHER, "?")],
    ids=["at the start", "in a later chunk", "two in a row"],
)
def test_streams_get_a_token_after_each_block(streaming, front, vision, prompt):  # noqa: F811
    req, modes = media.submit(streaming, repr(prompt), front.output(prompt)), []
    while req not in streaming.scheduler.prefill_launched_reqs:
        encoded = status.counts["media.encoded_tokens"]
        modes.append(mode := streaming.step().forward_mode.name)
        assert mode == "DECODE" or (mode, status.counts["media.encoded_tokens"]) == (
            "MIXED",
            encoded,
        )
    blocks = len(vision.tower.forward.parts.blocks) * len(prompt.images)
    assert modes.count("DECODE") == status.counts["mixed.tower_steps"] == blocks
    while not req.finished():
        streaming.step()
    media.assert_right(front, prompt, req)


def test_an_aborted_image_holds_nobody_up_for_good(streaming, front):  # noqa: F811
    doomed = media.submit(streaming, "doomed", front.output(Prompt("d", LARGE, "?")))
    assert streaming.step().forward_mode.is_decode()
    streaming.abort(doomed)
    prompt = Prompt("e", OTHER, "?")
    req = media.submit(streaming, "after", front.output(prompt))
    for _ in range(10):
        streaming.step()
    media.assert_right(front, prompt, req)
