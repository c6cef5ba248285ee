"""Media through a real server with a 1 MB store and chunks of 64, judged by Transformers."""

import asyncio
import base64
import hashlib
import http.client
import io
import json
import math
import re
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image as pil
from transformers.image_utils import load_image

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt, Video
from tests.media.origin import origin, until
from tests.server import client, ffmpeg
from tests.server.client import check, generate
from tests.server.ffmpeg import Clip
from tests.server.launching import TORCH
from tests.soak import with_another_tower
from tests.versions import OLDEST_ENV

STORE = 1 << 20
ROOMY = {"size": {"shortest_edge": 1, "longest_edge": 10**7}}
ADMIN = {"headers": {"Authorization": "Bearer test"}}
PLACEHOLDER = Prompt(Image(1, 1)).text()


@dataclass(frozen=True)
class File(Image):
    """An image given by its bytes, which the judge loads as Transformers does."""

    data: bytes = b""

    @classmethod
    def of(cls, picture, kind="PNG", **options):
        picture.save(file := io.BytesIO(), kind, **options)
        return cls(*picture.size, data=file.getvalue())

    def url(self):
        return "data:image/png;base64," + base64.b64encode(self.data).decode()

    def pixels(self):
        return load_image(self.url())


@pytest.fixture(
    scope="module",
    params=[("qwen2.5-vl", OLDEST_ENV), ("qwen3-vl", {})],
    ids=["qwen2.5-vl on the oldest", "qwen3-vl"],
)
def setup(request, servers, judges):
    family, version = request.param
    env = TORCH | version | ffmpeg.library_env() | {"SGLANG_MM_RESIDENT_STORE_MB": "1"}
    flags = ("--chunked-prefill-size", "64", "--max-total-tokens", "16384")
    # SGLang 1.0.1 updates no weights without a key.
    flags += ("--trust-mm-content-hashes", "--admin-api-key", "test")
    flags += () if version else ("--allow-private-media-hosts",)
    flags += ("--mm-process-config", json.dumps({"video": ROOMY}))
    env |= {"REQUEST_TIMEOUT": "60"}
    return servers(*flags, family=family, env=env), judges(family)


@pytest.fixture
def server(setup):
    assert setup[0].post("/flush_cache?timeout=10", **ADMIN).ok
    return setup[0]


@pytest.fixture
def judge(setup):
    return setup[1]


def side(judge):
    return 2 * judge.processor.image_processor.patch_size


class Spent:
    """What the media counters gain from here on."""

    def __init__(self, server):
        self._server, self._before = server, server.counters()["media"]

    def __call__(self, *names):
        now = self._server.counters()["media"]
        return [now[name] - self._before[name] for name in names]


def assert_right(judge, encoded, reply):
    found = judge.verdict([encoded], *generated(reply))
    assert found.right, found


def test_an_image_is_decoded_uploaded_and_encoded_once(server, judge):
    image, spent = Image(6 * side(judge), 5 * side(judge), 20), Spent(server)
    prompts = [Prompt(letter, image, "What?") for letter in "abcd"]
    client.check_together(server, judge, prompts, 2)
    check(server, judge, Prompt("Twice:", image, image, "?"), 2)
    work = spent("decoded", "uploaded_bytes", "encoded_tokens")
    assert work == [1, image.width * image.height * 3, 30]
    assert spent("store_hits")[0] >= 1
    media = server.counters()["media"]
    assert media["ahead"] == {"enabled": True, "tokens": media["encoded_tokens"]}
    assert 0 < server.counters()["media"]["store_bytes"] <= STORE


def test_several_samples_each_get_the_pixels(server, judge):
    prompt = Prompt("n", Image(200, 160, 21), "?")
    for reply in generate(server, prompt, 2, sampling={"n": 3}):
        assert_right(judge, judge.encode(prompt), reply)


def test_equal_pixels_in_another_shape_are_another_image(server, judge):
    for size in ((3, 6), (6, 3)):
        grey = pil.new("RGB", [n * side(judge) for n in size], "grey")
        check(server, judge, Prompt("Grey", File.of(grey), "?"), 2)


def test_an_image_beside_a_clip_of_itself(server, judge):
    class Still(Clip):
        def pixels(self):
            return super().pixels()[:1] * 2

    clip = Still(4 * side(judge), 2 * side(judge), 2)
    check(server, judge, Prompt(File.of(clip.pixels()[0]), "and", clip, "?"), 2)


@pytest.mark.parametrize(("kind", "orientation"), [("JPEG", 6), ("JPEG", 3), ("PNG", 8)])
def test_a_photograph_is_turned_upright(server, judge, kind, orientation):
    exif = pil.Exif()
    exif[0x0112] = orientation
    check(server, judge, Prompt(File.of(Image(150, 70).pixels(), kind, exif=exif), "?"), 2)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK"])
def test_other_colour_modes(server, judge, mode):
    picture = Image(90, 70).pixels().convert(mode)
    check(server, judge, Prompt(File.of(picture, "JPEG" if mode == "CMYK" else "PNG"), "?"), 2)


def test_max_pixels_is_honoured_and_part_of_the_identity(server, judge):
    prompt, least = Prompt("Big", Image(300, 220, 22), "?"), side(judge) ** 2
    check(server, judge, prompt, 2)
    for most, options in (
        (12 * least, {"max_pixels": 12 * least}),
        (6 * least, {"images_kwargs": {"size": {"longest_edge": 6 * least}}}),
    ):
        encoded = judge.encode(prompt, size={"shortest_edge": least, "longest_edge": most})
        assert_right(judge, encoded, generate(server, prompt, 2, mm_processor_kwargs=options))


def test_the_same_frames_at_two_rates(server, judge):
    for fps in (3, 1):
        clip = Clip(4 * side(judge), 2 * side(judge), 6, fps)
        check(server, judge, Prompt(clip, "?"), 2, mm_processor_kwargs={"nframes": 6})


@pytest.mark.parametrize("size", [(192, 96), (150, 70)])
def test_a_clip_is_resized_once(server, judge, size):
    check(server, judge, Prompt("Clip", Video(*size), "?"), 2)


def test_a_clip_larger_than_the_store_is_encoded_once_and_spares_the_images(server, judge):
    """Its steps have 35 tokens, so chunks cut through them. Its time also outruns the text."""
    image = Image(112, 112, 23)
    check(server, judge, Prompt("a", image, "?"), 1)
    spent = Spent(server)
    prompt = Prompt("Long", Clip(7 * side(judge), 5 * side(judge), 64), "So?")
    reply = generate(server, prompt, 3, mm_processor_kwargs={"min_pixels": 1})
    assert_right(judge, judge.encode(prompt, frame_floor=1, **ROOMY), reply)
    check(server, judge, Prompt("b", image, "?"), 1)
    assert spent("encoded_tokens", "store_hits") == [32 * 35, 1]
    assert spent("store_evictions")[0] > 0 and STORE < 32 * 35 * 256 * 4


def test_an_image_larger_than_the_store_is_encoded_once(server, judge):
    spent = Spent(server)
    check(server, judge, Prompt(Image(35 * side(judge), 30 * side(judge)), "?"), 1)
    assert spent("encoded_tokens") == [35 * 30]
    assert server.counters()["media"]["store_bytes"] == 0


def test_placeholders_may_come_expanded(server, judge):
    encoded = judge.encode(prompt := Prompt("See", Image(112, 84, 24), Video(128, 64), "?"))
    bare = judge.processor.tokenizer.encode(prompt.text())
    for ids in (encoded["input_ids"][0].tolist(), bare):
        assert_right(judge, encoded, generate(server, prompt, 2, text=None, input_ids=ids))


def test_a_path_is_known_by_what_it_holds_now(server, judge, tmp_path):
    for seed in (25, 26):
        (image := Image(84, 84, seed)).pixels().save(path := tmp_path / "image.png")
        check(server, judge, Prompt("File", image, "?"), 2, image_data=[str(path)])


def test_a_clients_hash_cannot_fetch_another_image(server, judge):
    for seed in (27, 28):
        check(server, judge, Prompt("Hash", Image(84, 84, seed), "?"), 2, mm_hashes=["abcd"])


def test_tenants_share_neither_pixels_nor_embeddings(server, judge):
    prompt, spent = Prompt(Image(2 * side(judge), 2 * side(judge), 34), "?"), Spent(server)
    for tenant in ({"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}) * 2:
        check(server, judge, prompt, 2, **tenant)
    assert spent("decoded", "encoded_tokens") == [3, 3 * 4]


def chat(server, *parts):
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": p} for p in parts]}]
    body = {"model": "m", "messages": messages, "max_tokens": 1}
    return server.post("/v1/chat/completions", body)


def test_a_chats_images_each_take_their_own_options(server, judge):
    plain = {"url": Image(8 * side(judge), 8 * side(judge), 35).url()}
    small = plain | {"preprocess_kwargs": {"max_pixels": 16 * side(judge) ** 2}}
    pairs = (plain, plain), (plain, small), (small, small), (plain, plain | {"detail": "low"})
    tokens = [chat(server, *pair).json()["usage"]["prompt_tokens"] for pair in pairs]
    assert [tokens[0] - count for count in tokens] == [0, 48, 96, 0]


def test_the_manuals_requests(server, judge):
    manual = (Path(__file__).parents[2] / "docs/media.md").read_text()
    token, found = side(judge) ** 2, []
    # SGLang 0.5.23 takes several images for a batch when asked for several samples.
    samples = 1 if judge.model.config.model_type == "qwen2_5_vl" else 2
    image, clip = Image(448, 448).url(), Video(448, 448, 8).url()
    for example in re.findall("```json(.*?)```", manual, re.DOTALL):
        body = json.loads(example.replace("IMAGE", image).replace("CLIP", clip))
        assert server.post("/flush_cache?timeout=10", **ADMIN).ok
        spent = Spent(server)
        if "messages" in body:
            reply = server.post("/v1/chat/completions", body | {"max_tokens": 1, "n": samples})
        else:
            reply = server.post("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
        assert reply.ok, reply.text
        found += spent("encoded_tokens")
    small, usual = (math.isqrt(pixels // token) ** 2 for pixels in (12544, 50176))
    assert found == [usual + small, 2 * 16, small + 2 * 4, 3 * 448**2 // token]


def test_a_checkpoints_limit_on_pixels_may_be_raised(server, judge):
    prompt = Prompt(Image(37 * side(judge), 36 * side(judge)), "?")
    reply = generate(server, prompt, 1, mm_processor_kwargs={"max_pixels": 10**7})
    assert_right(judge, judge.encode(prompt, **ROOMY), reply)


def test_downloads_stop_when_their_client_leaves(server, judge):
    file = File.of(Image(56, 56, 36).pixels())
    with origin(file.data) as site:
        body = json.dumps({"text": PLACEHOLDER * 64, "image_data": [site.url + "/silent"] * 64})
        leaving = http.client.HTTPConnection("127.0.0.1", server.port)
        leaving.request("POST", "/generate", body, {"Content-Type": "application/json"})
        asyncio.run(until(lambda: len(site.open) == 16))
        check(server, judge, Prompt(file, "?"), 2, image_data=[site.url + "/file"])
        leaving.close()
        asyncio.run(until(lambda: not site.open))
        reply = server.post("/generate", json.loads(body) | {"text": "no placeholder"})
        assert reply.status_code == 400 and len(site.asked) == 17


def test_many_images_arrive_whole(server, judge):
    images = [Image(*[2 * side(judge)] * 2, seed % 7) for seed in range(70)]
    images += [Image(616, 616, seed) for seed in range(2)]  # too many pixels to carry
    prompt = Prompt(*images, "?")
    batch = {"text": [prompt.text()], "image_data": [[image.url() for image in images]]}
    for reply in generate(server, prompt, 2, sampling={"n": 2}, **batch):
        assert_right(judge, judge.encode(prompt), reply)


def header_only_png(width, height):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return File(width, height, data=b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"")).url()


def bad_requests(judge):
    image, start = Image(56, 56).url(), judge.model.config.vision_start_token_id
    one, pad = {"image_data": [image]}, judge.model.config.image_token_id
    yield {"text": ""}, "empty"
    yield {"input_ids": [65, 999999, 66]}, "input_ids[1] is 999999"
    yield {"input_ids": [-1]}, "input_ids[0] is -1"
    yield {"text": "a", "return_logprob": True, "top_logprobs_num": 9999}, "top_logprobs_num"
    yield {"text": "a", "input_embeds": [[0.0] * 256]}, "input_embeds alone"
    yield {"text": "a", "audio_data": [image]}, "takes no audio, but the request has audio_data"
    yield {"text": PLACEHOLDER, "image_data": [[image, image]]}, "image_data[0] must be one file"
    yield one | {"input_ids": [start, pad, 999999]}, "input_ids[2]"
    yield one | {"input_ids": [65, start]}, "ends in <|vision_start|>"
    yield one | {"input_ids": [start, pad, pad, pad, 65]}, "takes 1 or 4"
    yield one | {"text": "no placeholder"}, "1 image(s), but its prompt has 0"
    yield one | {"text": PLACEHOLDER + "<|video_pad|>"}, "0 video(s)"
    yield one | {"text": PLACEHOLDER, "mm_processor_kwargs": {"max_pixels": -1}}, "max_pixels"
    for data, cause in (
        ([header_only_png(14000, 14000)], "178,956,970 pixels"),
        ([header_only_png(2000, 2000)] * 9, "context length"),
        ([header_only_png(100, 100)], "image_data[0]: it could not be decoded"),
        ([header_only_png(9000, 20)], "aspect ratio"),
        ([image, File(1, 1, data=b"text").url()], "image_data[1]: it is not an image"),
        (["/no/such/file.png"], "Could not load image_data[0]"),
        (["x"] * 4097, "the limit is 4096"),
    ):
        yield {"text": PLACEHOLDER * len(data), "image_data": data}, cause
    yield {"text": Prompt(Video(1, 1)).text(), "video_data": [image[:40]]}, "video_data[0]"


def test_bad_requests_are_refused_with_their_cause_and_harm_no_other(server, judge):
    before = sum(server.counters().get("requests", {}).get("refused", {}).values())
    cases = list(bad_requests(judge))
    with ThreadPoolExecutor(1) as thread:
        bystander = thread.submit(generate, server, client.TWO_IMAGES, 40)
        for body, cause in cases:
            reply = server.post("/generate", body, timeout=30)
            assert reply.status_code == 400 and cause in reply.text, (cause, reply.text)
        messages = Prompt(Image(56, 56), "what is <|image_pad|>").messages()
        reply = server.post("/v1/chat/completions", {"model": "m", "messages": messages})
        assert reply.status_code == 400 and "2 image placeholder(s)" in reply.text
    assert client.verdict(judge, client.TWO_IMAGES, bystander.result()).right
    assert sum(server.counters()["requests"]["refused"].values()) == before + len(cases) + 1


@pytest.mark.parametrize("flush", [True, False])
def test_new_weights_give_new_embeddings(server, judge, tmp_path, flush):
    old, image = judge.model.name_or_path, Image(112, 112, 30)
    changed = with_another_tower(old, tmp_path)
    check(server, judge, Prompt("Old", image, "?"), 2)
    try:
        update = {"model_path": str(tmp_path), "flush_cache": flush}
        assert server.post("/update_weights_from_disk", update, **ADMIN).json()["success"]
        assert server.counters()["media"]["store_bytes"] == 0
        check(server, changed, Prompt("New", image, "?"), 2)
    finally:
        assert server.post("/update_weights_from_disk", {"model_path": old}, **ADMIN).ok


def test_sessions_keep_their_pixels(server, judge):
    client.check_session(server, judge, streaming=False)
    assert server.counters()["media"]["enabled"]


# This leaves a request to stock, which `check_together` would hold against any later test.
def test_a_trusted_hash_stands_for_its_file_or_keeps_stocks_path(server, judge):
    files = [File.of(Image(56, 56, seed).pixels()) for seed in (31, 32, 33)]
    prompts, spent = [Prompt(file, "?") for file in files], Spent(server)
    known = "sha256:" + hashlib.sha256(files[1].data).hexdigest()
    with ThreadPoolExecutor(3) as threads:
        sent = [
            threads.submit(generate, server, prompt, 2, mm_content_hashes=claimed)
            for prompt, claimed in zip(prompts, (None, [known], None), strict=True)
        ]
    for prompt, reply in zip(prompts, sent, strict=True):
        assert_right(judge, judge.encode(prompt), reply.result())
    if judge.model.config.model_type == "qwen2_5_vl":  # on the oldest SGLang
        assert spent("decoded") == [2]
        assert server.counters()["media"]["stock_reasons"] == {"trusted_hashes": 1}
        assert "runs on stock code: --trust-mm-content-hashes" in server.log()
        with pytest.raises(AssertionError):
            client.assert_nothing_left_to_stock(server)
        return
    check(server, judge, Prompt("Again", files[1], "?"), 2, image_data=[known])
    assert chat(server, {"url": known}, {"url": "", "content_hash": known}).ok
    check(server, judge, Prompt(files[1]), 2, image_data=[{"url": "/gone", "content_hash": known}])
    assert spent("decoded", "found_by_hash") == [3, 4]
    reply = chat(server, {"url": "sha256:" + 64 * "0"})
    assert reply.status_code == 400 and "Send the file" in reply.text
    client.assert_nothing_left_to_stock(server)
