"""Random lives of requests. The rig checks every position of every forward as it runs."""

import random
from collections import Counter

from sglang_mm_resident._srt import status
from tests.scheduler import drafts
from tests.scheduler.formula import Grid


def random_prompt(draw):
    parts = [draw.randint(1, 30)]
    for _ in range(draw.choice((0, 1, 1, 2))):
        parts += [Grid(draw.choice((1, 1, 7)), draw.randint(1, 4), draw.randint(1, 4))]
        parts += [draw.choice((0, 1, 12))]
    return parts


def speculate(rig, batch, draw):
    widths = [draw.randint(1, 5) for _ in batch.reqs]
    drafts.draft_decode(rig, batch, draw.randint(1, 3))
    drafts.verify(rig, batch)
    drafts.ragged_verify(rig, batch, widths, padding=draw.randint(0, 4))
    drafts.draft_extend(rig, batch, draw.randint(1, 4))


def test_random_schedules_follow_the_formula(rig):
    draw = random.Random(rig.backend)
    address = rig.pool.deltas.data_ptr()
    seen, requests, history = Counter(), [], []
    for _ in range(500):
        live = [req for req in requests if not req.finished()]
        (action,) = draw.choices(("admit", "repeat", "retract", "abort", "step"), (8, 2, 1, 2, 40))
        if action == "admit":
            parts = random_prompt(draw)
            requests.append(rig.admit(*parts, new_tokens=draw.randint(1, 25)))
            history.append((parts, list(requests[-1].origin_input_ids)))
        elif action == "repeat" and history:
            parts, tokens = draw.choice(history)
            requests.append(rig.admit(*parts, tokens=tokens))
        elif action == "retract":
            rig.retract_all()
            seen["retract"] += sum(req.is_retracted for req in live)
        elif action == "abort" and live:
            rig.abort(victim := draw.choice(live))
            requests.remove(victim)
            seen["abort"] += 1
        elif batch := rig.step():
            seen["chunk"] += rig.scheduler.chunked_req is not None
            if batch.forward_mode.is_decode() and draw.random() < 0.1:
                batch.filter_batch()
                if batch.reqs:
                    speculate(rig, batch, draw)
    rig.drain()

    assert all(req.finished() for req in requests)
    assert min(seen[event] for event in ("retract", "abort", "chunk")) >= 5, seen
    assert any(req.cached_tokens for req in requests)
    report = status.snapshot(0)
    modes = {"extend", "mixed", "decode", "target_verify", "draft_extend_v2"}
    assert report["steps_by_mode"].keys() == modes
    assert report["stock_steps_by_mode"] == {}
    assert rig.pool.deltas.data_ptr() == address
    assert rig.pool.deltas[0] == 0
