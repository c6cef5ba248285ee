"""One request among many: what it may take of the threads and the memory, and what it leaves."""

import asyncio
import contextlib
import dataclasses
import gc
import hashlib
import io
import os
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
from PIL import Image as pil
from sglang.srt.multimodal import media_io
from sglang.srt.multimodal.media_budget import media_budget
from sglang.srt.server_args import ServerArgs
from transformers import AutoConfig, AutoProcessor

from bench.harness import checkpoint
from bench.harness.prompts import Image, Video
from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import media, status
from sglang_mm_resident._srt.media import check, downloads, intake, sources
from sglang_mm_resident._vision import budget, clips, files, tasks
from tests.media.origin import origin, until

PIXELS = 56 * 56 * 3


def png(seed=0, size=(56, 56)):
    Image(*size, seed).pixels().save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    path = checkpoint.build(tmp_path_factory.mktemp("model"))
    processor, config = AutoProcessor.from_pretrained(path), AutoConfig.from_pretrained(path)
    return check.recipes(processor, {"image": {}, "video": {}}, config)


@pytest.fixture
def front(recipes):
    """Makes a front process's intake, and returns the function that sends it a request."""

    def make(quick=False, **settings):
        usual = {"max_tokens": 9999, "cache_bytes": 1 << 24, "threads": 8, "trusts_hashes": False}
        own = intake.Intake(recipes, **usual | settings)
        stack.callback(own.close)

        async def send(*images, prompt=dict, watch=lambda: asyncio.sleep(0), **fields):
            request = SimpleNamespace(**fields)
            given = sources.of_request(images, request)
            own_prompt = SimpleNamespace(length=0 if quick else 10**6, read=prompt, lay_out=list)
            return await own.load(given, request, own_prompt, watch)

        return send

    status.counts.clear()
    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def site():
    media_io.configure_media_url_security(allow_private_media_hosts=True, timeout=60)
    with origin(png()) as running:
        yield running
    media_io.configure_media_url_security()


@pytest.fixture
def decodings(monkeypatch):
    """Each decoding claims `peak` bytes, and waits for `gate` or for its request to end."""
    seen = SimpleNamespace(peak=1, gate=threading.Event(), started=[], stopped=[], headers=[])
    real = files.open_image

    def open_image(*args):
        header = real(*args)

        def decode(stop):
            seen.started.append(peak)
            while peak > 1 and not seen.gate.wait(0.002):
                if stop.is_set():
                    seen.stopped.append(peak)
                    raise InterruptedError
            return header.decode(stop)

        peak = seen.peak
        seen.headers.append(weakref.ref(decode))
        return dataclasses.replace(header, peak_bytes=peak, decode=decode)

    monkeypatch.setattr(files, "open_image", open_image)
    yield seen
    seen.gate.set()


def decoded():
    return status.counts["media.decoded"]


@pytest.mark.parametrize("quick", [False, True])
def test_a_file_is_decoded_once_for_as_long_as_the_cache_has_room(front, quick):
    send = front(quick, cache_bytes=2 * PIXELS)

    async def scenario():
        (first, again), (second,) = await asyncio.gather(send(png(), png()), send(png()))
        assert first is again is second and decoded() == 1
        for seed, total in ((1, 2), (2, 3), (2, 3), (0, 4)):
            await send(png(seed))
            assert decoded() == total

    asyncio.run(scenario())


def test_a_small_request_takes_one_trip_and_shares_its_decoding(front, decodings):
    send = front(quick=True)

    async def scenario():
        decodings.peak = 2
        with mock.patch.object(tasks, "in_thread", wraps=tasks.in_thread) as trips:
            waiting = [asyncio.create_task(send(png())) for _ in range(3)]
            await until(lambda: len(decodings.headers) == 3)
            decodings.gate.set()
            await asyncio.gather(*waiting)
        assert trips.call_count == 3 and decodings.started == [2]

    asyncio.run(scenario())


def test_a_small_file_of_a_large_picture_waits_for_room(front, decodings):
    send = front(quick=True)

    async def scenario():
        decodings.peak = budget.LARGE_BYTES
        waiting = [asyncio.create_task(send(png(seed))) for seed in range(2)]
        await until(lambda: len(decodings.headers) == 2 and decodings.started)
        await asyncio.sleep(0.05)
        assert len(decodings.started) == 1
        decodings.gate.set()
        assert [len(found) for found in await asyncio.gather(*waiting)] == [1, 1]

    asyncio.run(scenario())


def test_a_request_carries_few_pixels_and_shares_more_once(front):
    send, pages = front(quick=True), [png(seed, (616, 616)) for seed in range(2)]
    assert [asyncio.run(send(page))[0].pixels.file for page in pages] == [None, None]
    first, again = ([m.pixels.file for m in asyncio.run(send(*pages, png()))] for _ in range(2))
    assert first == again and first[0].exists() and first[1].exists() and first[2] is None


def test_a_clip_is_scanned_once_whoever_asks_and_holds_up_nobody(front, monkeypatch):
    send, clip, gate, real = (
        front(threads=2),
        Video(56, 56, 8).url(),
        threading.Event(),
        clips.open_clip,
    )
    monkeypatch.setattr(clips, "open_clip", scan := mock.Mock())
    scan.side_effect = lambda data: gate.wait(20) and real(data)

    def ask(frames, **tenant):
        return send(video_data=[{"url": clip, "nframes": frames}], **tenant)

    async def scenario():
        asking = [asyncio.create_task(ask(frames)) for frames in (2, 4) * 24]
        await until(lambda: scan.called)
        await asyncio.wait_for(send(png()), 10)
        asking.pop(0).cancel()
        gate.set()
        await asyncio.gather(*asking)
        assert (await ask(6))[0].shape[0] == 3
        assert scan.call_count == 1 and decoded() == 4
        await ask(6, cache_salt="another")
        assert scan.call_count == 2

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"image_data": [{"detail": "low"}]}, r"image_data\[0\] must be one file"),
        ({"image_data": ["a", ["b", "c"]]}, r"image_data\[1\] must be one file"),
        *[({"video_data": [clip]}, "or a list of frames") for clip in ([], [None], [["a"]], {})],
    ],
)
def test_an_item_of_no_known_form_is_named(fields, name):
    with pytest.raises(Refusal, match=name):
        sources.of_request(fields.get("image_data"), SimpleNamespace(**fields))


def test_tenants_share_nothing(front):
    send = front()
    tenants = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    tenants.append({"cache_salt": "a", "extra_key": "a"})
    keys = [asyncio.run(send(png(), **tenant))[0].key for tenant in tenants * 2]
    assert keys[:5] == keys[5:] and len(set(keys)) == decoded() == 5


def test_a_pillow_image_is_known_with_its_orientation(front):
    send, plain, turned = front(), Image(112, 56).pixels(), io.BytesIO()
    exif = pil.Exif()
    exif[0x0112] = 6
    plain.save(turned, "PNG", exif=exif)
    shapes = [asyncio.run(send(image))[0].shape for image in (plain, pil.open(turned))]
    assert shapes == [(1, 2, 4), (1, 4, 2)]


def test_decoding_keeps_to_its_budget_and_large_files_hold_up_no_small_one(front, decodings):
    send, large = front(), budget.LARGE_BYTES // 2 + 1

    async def scenario():
        decodings.peak = large
        waiting = [asyncio.create_task(send(png(seed))) for seed in range(4)]
        await until(lambda: len(decodings.headers) == 4 and decodings.started)
        decodings.peak = 1
        await send(png(9))
        assert decodings.started == [large, 1]
        waiting.pop().cancel()
        decodings.gate.set()
        await asyncio.gather(*waiting)
        decodings.peak = budget.LARGEST_JOB
        await send(png(10))
        decodings.peak += 1 << 20
        with pytest.raises(Refusal, match=r"image_data\[0\].* the limit is 8,192"):
            await send(png(11))

    asyncio.run(scenario())


def test_clips_leave_room_and_threads_for_images():
    async def scenario():
        own = budget.Budget()
        async with contextlib.AsyncExitStack() as held:
            for size, clip in [(1, True)] * 16 + [(budget.LARGE_JOB, False)] * 4:
                await asyncio.wait_for(held.enter_async_context(own.holding(size, clip)), 20)
            late = [own.holding(1, clip) for clip in (True, False)]
            waiting = [asyncio.create_task(turn.__aenter__()) for turn in late]
            await asyncio.sleep(0)
            assert not any(task.done() for task in waiting)
        await asyncio.wait_for(asyncio.gather(*waiting), 20)

    asyncio.run(scenario())


def test_a_request_of_many_files_leaves_threads_for_others(front, decodings):
    send = front(threads=2)

    async def scenario():
        decodings.peak = 2
        many = asyncio.create_task(send(*map(png, range(20))))
        await until(lambda: decodings.started)
        decodings.peak = 1
        await asyncio.wait_for(send(png(99)), 20)
        assert decodings.started == [2, 1]
        many.cancel()

    asyncio.run(scenario())


def test_a_shared_decoding_stops_only_when_its_last_request_leaves(front, decodings):
    send = front()

    async def scenario():
        decodings.peak = budget.LARGE_BYTES
        first, second = (asyncio.create_task(send(png())) for _ in range(2))
        await until(lambda: len(decodings.headers) == 2 and decodings.started)
        for leaving, stopped in ((first, 0), (second, 1)):
            await asyncio.sleep(0.05)
            assert not decodings.stopped
            leaving.cancel()
            await until(lambda: len(decodings.stopped) == stopped)  # noqa: B023
        decodings.gate.set()
        await asyncio.wait_for(send(png()), 20)  # the budget came back

    asyncio.run(scenario())


@pytest.mark.parametrize("last", [png(99)[:-2000], png(99)], ids=["cut short", "whole"])
def test_nothing_but_the_pixels_outlives_a_request(front, decodings, last):
    send = front()

    async def scenario():
        with contextlib.suppress(Refusal):
            await send(*map(png, range(5)), last, *map(png, range(5, 10)))
            assert last == png(99)
        assert len(decodings.headers) == 11
        await until(lambda: not any(header() for header in decodings.headers))

    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()


@pytest.mark.parametrize("path", ["/silent", "/stalling"])
@pytest.mark.parametrize("end", ["refused", "client left"])
def test_slow_urls_hold_up_nobody_and_stop_with_their_request(front, site, path, end):
    send, left = front(threads=2), False

    async def watch():
        if left:
            raise Refusal("disconnected", "left")

    async def scenario():
        nonlocal left
        urls = [site.url + "/fails-later", *[site.url + path] * 63]
        slow = asyncio.create_task(send(*urls, watch=watch))
        await until(lambda: len(site.open) == downloads.PER_REQUEST)
        await asyncio.wait_for(send(png(1), site.url + "/file"), 20)
        left = end == "client left"
        if not left:
            site.fail.set()
        with pytest.raises(Refusal, match="left" if left else r"image_data\[0\].*404"):
            await slow
        await until(lambda: not site.open)
        assert len(site.asked) == downloads.PER_REQUEST + 1
        await send(*[site.url + "/file"] * 20)  # on the same threads

    asyncio.run(scenario())


def test_a_bad_prompt_is_refused_before_any_download(front, site):
    def prompt():
        threading.Event().wait(0.1)
        raise Refusal("placeholders", "no placeholder")

    with pytest.raises(Refusal, match="no placeholder"):
        asyncio.run(front()(*[site.url + "/file"] * 64, prompt=prompt))
    assert site.asked == []


@pytest.mark.parametrize(
    ("policy", "path", "cause", "asked"),
    [
        ({"allow_private_media_hosts": False}, "/file", "non-public", 0),
        ({"allowed_media_domains": ["localhost"]}, "/file", "not allowed", 0),
        ({"max_file_size_mb": 1}, "/huge", "download limit", 1),
        ({"timeout": 0.2}, "/stalling", "timed out", 1),
        ({}, "/loop", "redirects", 6),
    ],
)
def test_sglangs_guards_on_urls_hold(front, site, policy, path, cause, asked):
    media_io.configure_media_url_security(**{"allow_private_media_hosts": True} | policy)
    for given in ({}, {"video_data": [site.url + path]}):
        with pytest.raises(Refusal, match=cause):
            asyncio.run(front()(*[site.url + path] * (not given), **given))
    assert len(site.asked) == 2 * asked


def test_sglangs_guard_on_paths_holds(front, site, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    asyncio.run(front()(str(path)))
    media_io.configure_media_url_security(allow_local_files=False)
    with pytest.raises(Refusal, match="not allowed"):
        asyncio.run(front()(str(path)))


def test_files_count_once_against_a_requests_bytes(front, site, monkeypatch):
    clip = media_io.get_video_bytes(Video(56, 56).url())
    with media_budget(10**6) as allowance:
        asyncio.run(front()(site.url + "/file", video_data=[clip]))
    assert 10**6 - allowance.remaining == len(clip) + len(png())
    monkeypatch.setattr(intake, "MAX_FILE_BYTES", 2 * len(png()))
    with pytest.raises(Refusal, match="files exceed"):
        asyncio.run(front()(*[png()] * 3))


def test_a_trusted_hash_stands_for_a_known_file_of_the_same_tenant(front, site):
    send, clip = front(trusts_hashes=True), media_io.get_video_bytes(Video(56, 56).url())
    known, named = digest(png()), {"video_data": [digest(clip)]}
    with pytest.raises(Refusal, match=r"image_data\[0\].*Send the file"):
        asyncio.run(send(known))
    with pytest.raises(Refusal, match="its hash is sha256:"):
        asyncio.run(send(png(1), mm_content_hashes=[known]))
    image, video = asyncio.run(send(png(), mm_content_hashes=[known], video_data=[clip]))
    forms = known, {"content_hash": known}, {"url": site.url + "/file", "content_hash": known}
    found = asyncio.run(send(*forms, **named))
    assert [id(one) for one in found] == [id(image)] * 3 + [id(video)]
    assert site.asked == [] and status.counts["media.found_by_hash"] == 4
    with pytest.raises(Refusal, match=r"video_data\[0\].*Send the file"):
        asyncio.run(send(**named, cache_salt="another"))


def test_an_untrusted_hash_reaches_nothing(front):
    send = front()
    asyncio.run(send(png(), mm_content_hashes=[known := digest(png())]))
    with pytest.raises(Refusal, match="--trust-mm-content-hashes"):
        asyncio.run(send(known))
    with pytest.raises(Refusal, match="its hash is sha256:"):
        asyncio.run(send(png(1), mm_content_hashes=[known]))


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ({}, {}),
        ({"mm_enable_dp_encoder": True}, {}),
        ({"encoder_only": True}, {}),
        ({"model_impl": "transformers"}, {}),
        ({"mm_process_config": {"image": {"do_normalize": False}}}, {}),
        ({}, {"SGLANG_RUST_SERVER": "1"}),
        ({}, {"SGLANG_MM_RESIDENT_MEDIA": "0"}),
    ],
)
def test_stock_keeps_its_own_cache_size_where_it_serves(flags, variables):
    with mock.patch.dict(os.environ, variables):
        os.environ.pop(size := "SGLANG_VLM_CACHE_SIZE_MB", None)
        media.before_resolving(ServerArgs(model_path="model", **flags))
        assert (size in os.environ) == (not flags and not variables)
