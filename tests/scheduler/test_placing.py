"""A step's embeddings go straight to their rows, and Transformers judges the replies."""

from sglang.srt.managers import mm_utils

from bench.harness.prompts import Prompt
from tests.scheduler import test_media_schedules as media
from tests.scheduler.test_media_schedules import MEDIA, front, rig, vision  # noqa: F401


def test_media_behind_a_text_request_and_across_steps(rig, front, monkeypatch):  # noqa: F811
    assert rig.scheduler.flush_cache()
    monkeypatch.setattr(mm_utils, "embed_mm_inputs", None)  # SGLang's search by masks
    rig.admit(7)
    prompts = Prompt("p", MEDIA[3], "?"), Prompt("q", MEDIA[4], MEDIA[2], "?")
    reqs = [media.submit(rig, repr(prompt), front.output(prompt)) for prompt in prompts]
    assert len(rig.step().reqs) == 3 and rig.scheduler.chunked_req is reqs[1]
    rig.drain()
    for prompt, req in zip(prompts, reqs, strict=True):
        media.assert_right(front, prompt, req)
