"""A seeded random walk through admit, evict, retract, abort and flush, judged by Transformers."""

import random
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.srt.managers import io_struct, mm_schedule
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.runtime_context import get_device
from sglang.srt.sampling.sampling_params import SamplingParams

from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt, Video
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.fixes import embedding_flush
from sglang_mm_resident._srt.media import check, scheduler
from sglang_mm_resident._srt.media.processor import describe
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision import files
from sglang_mm_resident._vision.library import Media
from sglang_mm_resident._vision.prompt import Composer
from sglang_mm_resident._vision.runner import VisionRunner
from sglang_mm_resident.kernels import _patchify

MEDIA = [Image(56, 84, 1), Image(84, 56, 1), Image(112, 84, 2), Image(56, 56, 3), Video(84, 56, 6)]


@pytest.fixture(scope="module")
def front(started):
    path, dtype = started.runner.model_config.model_path, str(started.runner.dtype)
    judge = Judge(path) if dtype == "torch.float32" else Judge(path, dtype.removeprefix("torch."))
    recipes = check.recipes(judge.processor, {"image": {}, "video": {}}, judge.model.config)
    composer = Composer(judge.model.config, judge.processor.tokenizer)

    def media_of(part):
        video = isinstance(part, Video)
        frames = torch.from_numpy(np.stack(part.pixels() if video else [part.pixels()]))
        timing = files.Timing(tuple(range(part.frames)), part.frames, part.fps) if video else None
        key = bytes([MEDIA.index(part)]) * 32
        return Media(key, recipes["video" if video else "image"], frames, 0, timing)

    def output(prompt):
        ids = judge.processor.tokenizer.encode(prompt.text())
        runs = composer.find_runs(ids, len(prompt.images), len(prompt.videos))
        media = [media_of(part) for part in (*prompt.images, *prompt.videos)]
        return describe(composer.compose(ids, runs, media), composer.token_ids)

    return SimpleNamespace(judge=judge, output=output)


@pytest.fixture
def vision(started):
    return STATE.get(VisionRunner)


@pytest.fixture
def rig(started, vision, monkeypatch):
    started.reset("torch")
    vision.clear()
    room = 20 * started.runner.model_config.hidden_size * started.runner.dtype.itemsize
    monkeypatch.setattr(vision.store, "budget", room)
    with torch.no_grad():
        yield started


def submit(rig, name, output):
    sampling = SamplingParams(max_new_tokens=4, temperature=0, ignore_eos=True)
    sampling.normalize(None)
    req = Req(name, "", array("q", output.padded_input_ids), sampling, vocab_size=256 + 8)
    req.multimodal_inputs = compat.MultimodalInputs.from_processor_output(output)
    req.logprob_start_len = -1
    return rig.submit(req)


def assert_right(front, prompt, req):
    found = front.judge.verdict(
        [front.judge.encode(prompt, frame_floor=1)], list(req.output_ids), None
    )
    assert found.right and len(req.output_ids) == 4, (prompt, found)


def test_every_answer_is_right_through_any_schedule(rig, front, vision):
    draw, sent, aborted, retracted = random.Random(0), {}, set(), 0
    for turn in range(120):
        live = [req for req in sent if not req.finished() and req not in aborted]
        action = draw.choices(["admit", "step", "retract", "abort", "flush"], [7, 14, 1, 1, 1])[0]
        if action == "admit":
            parts = draw.choices(MEDIA, k=draw.randint(1, 3))
            prompt = Prompt("xyz"[: draw.randint(0, 3)], *parts, "?")
            sent[submit(rig, f"media-{turn}", front.output(prompt))] = prompt
        elif action == "retract" and rig.scheduler.chunked_req is None:
            rig.retract_all()
            retracted += any(req.is_retracted for req in live)
        elif action == "abort" and live:
            aborted.add(victim := draw.choice(live))
            rig.abort(victim)
        elif action == "flush":
            rig.scheduler.flush_cache(empty_cache=False)
        rig.step()
        assert vision.store.bytes <= vision.store.budget
    rig.drain()
    for req in sent.keys() - aborted:
        assert_right(front, sent[req], req)
    assert retracted and aborted and len(sent) > 25
    assert status.counts["media.store_hits"] and status.counts["media.store_evictions"]


def encoded_around_forwards(rig, monkeypatch):
    """For each prefill from now on: the tokens encoded before its forward, and during it."""
    found, forward, counted = [], rig._forward, [status.counts["media.encoded_tokens"]]

    def since():
        counted.append(status.counts["media.encoded_tokens"])
        return counted[-1] - counted[-2]

    def watched(batch, *args, **kwargs):
        before, result = since(), forward(batch, *args, **kwargs)
        if batch.forward_mode.is_extend():
            found.append((before, since()))
        return result

    monkeypatch.setattr(rig, "_forward", watched)
    return found


def test_the_tower_runs_ahead_of_each_chunk_and_no_further(rig, front, vision, monkeypatch):
    vision.store.budget = 0
    assert rig.scheduler.flush_cache()
    found = encoded_around_forwards(rig, monkeypatch)
    prompt = Prompt(MEDIA[2], "x" * 14, MEDIA[4], "y" * 20, MEDIA[3], "?")
    req = submit(rig, "ahead", front.output(prompt))
    rig.drain()
    assert_right(front, prompt, req)
    # The first chunk ends in the clip's first step.
    assert found == [(12 + 6, 0), (6 + 6, 0), (4, 0)]
    assert status.counts["media.ahead.tokens"] == 34


def test_an_image_that_the_prefix_cache_covers_is_not_encoded(rig, front, vision, monkeypatch):
    vision.store.budget = 0
    assert rig.scheduler.flush_cache()
    found = encoded_around_forwards(rig, monkeypatch)
    for name, later in (("first", ()), ("second", (MEDIA[3],))):
        prompt = Prompt(MEDIA[2], "!", *later, "?")
        req = submit(rig, name, front.output(prompt))
        rig.drain()
        assert_right(front, prompt, req)
    assert found == [(12, 0), (4, 0)]


def pieces_in(vision, front, prompt):
    return vision.pieces(front.output(prompt).mm_items, 0, 999)


def test_only_what_is_not_stored_has_a_cost(rig, front, vision):
    pieces = pieces_in(vision, front, Prompt(MEDIA[2], MEDIA[3], MEDIA[3], MEDIA[4], "?"))
    assert [piece.tokens for piece in vision.missing(pieces)] == [12, 4, 6, 6, 6]
    submit(rig, "stores", front.output(Prompt("s", MEDIA[3], "?")))
    rig.drain()
    assert [piece.tokens for piece in vision.missing(pieces)] == [12, 6, 6, 6]


@pytest.mark.parametrize("stock", [False, True], ids=["our tower", "SGLang's"])
def test_pieces_may_be_encoded_bit_by_bit_between_other_steps(
    rig, front, vision, stock, monkeypatch
):
    blocks = 1 if stock else len(vision.tower.forward.parts.blocks)
    monkeypatch.setattr(vision, "tower", None if stock else vision.tower)
    vision.store.budget = 0
    assert rig.scheduler.flush_cache()
    prompt, calls = Prompt(MEDIA[2], MEDIA[0], "?"), 1
    while not vision.advance(pieces_in(vision, front, prompt), 0.1):
        other = Prompt("o" * calls, MEDIA[3], "?")
        req = submit(rig, f"between-{calls}", front.output(other))
        rig.drain()
        assert_right(front, other, req)
        calls += 1
    assert calls == 2 * blocks
    found = encoded_around_forwards(rig, monkeypatch)
    req = submit(rig, "spread", front.output(prompt))
    rig.drain()
    assert_right(front, prompt, req)
    assert found == [(0, 0)]


def test_a_paused_piece_is_finished_by_its_step_and_dropped_by_a_flush(rig, front, vision):
    prompt = Prompt("paused", MEDIA[2], "?")
    pieces = pieces_in(vision, front, prompt)
    for flush, calls in ((False, 1), (True, 2)):
        assert rig.scheduler.flush_cache()
        status.counts.clear()
        assert not vision.advance(pieces, 0.1)
        assert not flush or rig.scheduler.flush_cache()
        req = submit(rig, f"paused-{flush}", front.output(prompt))
        rig.drain()
        assert_right(front, prompt, req)
        assert status.counts["tower.calls"] == calls


def test_encoding_what_was_evicted_is_counted(rig, front, vision):
    vision.store.budget //= 2  # room for one of these
    first, second = (pieces_in(vision, front, Prompt(image, "?")) for image in MEDIA[:2])
    for pieces, again in ((first, 0), (second, 0), (first, 1)):
        vision.encode(pieces)
        assert status.counts["media.encoded_again"] == again


def test_pieces_that_fit_the_budget_share_one_call(rig, front, vision):
    pieces = pieces_in(vision, front, Prompt(MEDIA[4], "?"))
    assert not vision.advance(pieces, 2.5 * vision.work(pieces[0]))
    assert (vision.missing(pieces), status.counts["tower.calls"]) == (pieces[2:], 1)


@pytest.mark.parametrize("kind", ["patches", "embeddings"])
def test_stocks_items_may_share_a_step_with_ours(rig, front, kind):
    prompts = [Prompt(kind[0], image, "?") for image in (MEDIA[3], MEDIA[0])]
    theirs, encoded = front.output(prompts[0]), front.judge.encode(prompts[0])
    (item,) = theirs.mm_items
    item.model_specific_data = {"image_grid_thw": encoded["image_grid_thw"]}
    item.feature = encoded["pixel_values"]
    if kind == "embeddings":
        tower = front.judge.model.model.visual
        rows = tower(item.feature, encoded["image_grid_thw"]).pooler_output
        item.feature, item.precomputed_embeddings = None, rows.to(rig.runner.dtype)
    mm_schedule.embedding_cache.clear()
    reqs = [submit(rig, "theirs", theirs), submit(rig, "ours", front.output(prompts[1]))]
    assert len(rig.step().reqs) == 2
    rig.drain()
    for prompt, req in zip(prompts, reqs, strict=True):
        assert_right(front, prompt, req)


def test_a_wrong_patchify_kernel_stops_the_launch(started, monkeypatch):
    right = _patchify.patchify
    monkeypatch.setattr(_patchify, "patchify", lambda frames, *rest: right(frames.flip(0), *rest))
    monkeypatch.setattr(STATE, "_parts", dict(STATE._parts))
    with pytest.raises(LaunchError, match="SGLANG_MM_RESIDENT_MEDIA=0"):
        scheduler.prepare(started.runner)


def test_the_kv_budget_leaves_room_for_the_store(started, monkeypatch):
    from sglang.srt.mem_cache.kv_cache_configurator import mm_runtime_reservation_gb

    def reserved(megabytes):
        monkeypatch.setenv("SGLANG_MM_RESIDENT_STORE_MB", str(megabytes))
        return mm_runtime_reservation_gb(is_multimodal=True, mm_feature_transport="cpu")

    assert reserved(3072) - reserved(0) == 3


@pytest.mark.parametrize(("device", "gib"), [("cuda", 0.5), ("cpu", 0)])
def test_the_kv_budget_leaves_room_for_a_gpus_graphs(started, monkeypatch, device, gib):
    from sglang.srt.mem_cache.kv_cache_configurator import mm_runtime_reservation_gb

    def reserved(tower):
        monkeypatch.setenv("SGLANG_MM_RESIDENT_TOWER", tower)
        with get_device().override(device=device):
            return mm_runtime_reservation_gb(is_multimodal=True, mm_feature_transport="cpu")

    assert reserved("1") - reserved("0") == pytest.approx(gib)


@pytest.mark.gpu
def test_a_miss_never_waits_for_the_gpu(rig, front, vision):
    (item,) = front.output(Prompt(MEDIA[2], "?")).mm_items
    pieces = vision.pieces([item], 0, 99)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (rows,) = vision.gather(pieces)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(rows) == 12 and item.feature.is_cpu


def stored(rig, front, vision):
    assert rig.scheduler.flush_cache()
    submit(rig, "stored", front.output(Prompt("stored", MEDIA[3], "?")))
    rig.step()
    assert vision.store.bytes
    return vision.store.bytes


def test_a_refused_flush_changes_nothing(rig, front, vision):
    held = stored(rig, front, vision)
    assert not vision.advance(pieces_in(vision, front, Prompt(MEDIA[2], "?")), 0.1)
    assert not rig.scheduler.flush_cache()
    assert vision.store.bytes == held and vision._paused


def test_the_end_of_an_update_from_a_peer_empties_the_store(rig, front, vision):
    ways = {"update_weights_from_disk", "update_weights_from_ipc", "end_weight_update"}
    assert ways < set(embedding_flush.ways_to_update())
    updater = rig.scheduler.weight_updater
    assert updater.begin_weight_update(io_struct.BeginWeightUpdateReqInput()).success
    stored(rig, front, vision)
    rig.drain()
    assert updater.end_weight_update(io_struct.EndWeightUpdateReqInput()).success
    assert vision.store.bytes == 0


def test_sleep_releases_what_we_hold(rig, front, vision):
    stored(rig, front, vision)
    rig.drain()
    assert status.counts["tower.table_bytes"]
    updater, tags = rig.scheduler.weight_updater, ["cuda_graph"]
    updater.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput(tags=tags))
    assert vision.store.bytes == status.counts["tower.table_bytes"] == 0
    updater.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput(tags=tags))
    req = submit(rig, "awake", front.output(prompt := Prompt("awake", MEDIA[3], "?")))
    rig.drain()
    assert_right(front, prompt, req)
