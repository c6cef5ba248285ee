"""The requests that the servers get."""

import base64
import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image

from bench import replay
from bench.errors import BenchError
from bench.harness import checkpoint, shapes
from bench.serving import generator, media
from bench.serving.measure import WARM_UP_SEED, warm_up_of
from bench.serving.presets import PRESETS
from bench.serving.traffic import Traffic

HELLO = {"messages": [{"role": "user", "content": "Héllo\u2028there"}], "max_tokens": 5}


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    return Traffic(str(checkpoint.build_weightless(tmp_path_factory.mktemp("7b"), "qwen2.5-vl-7b")))


def small(name, **changes):
    return PRESETS[name].but(prompts=2, size=(56, 56), largest=None, **changes)


def body(turn):
    return turn[0].body


def images(turn):
    parts = [part for message in body(turn)["messages"] for part in message["content"]]
    return [part["image_url"]["url"] for part in parts if "image_url" in part]


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_requests_repeat_for_a_seed_and_no_image_comes_twice(traffic, tmp_path):
    Image.new("RGB", (90, 70), "red").save(tmp_path / "only.PNG")
    (tmp_path / "._only.PNG").write_text("macOS leaves these")
    workloads = [small("short"), small("single", images=2), small("cpu", image_dir=str(tmp_path))]
    workloads.append(small("crops"))
    loads = [(each, seed) for each in workloads for seed in (1, 2)]
    loads.append((warm_up_of(workloads[0]), WARM_UP_SEED))
    made = [traffic.of(*each) for each in loads]
    urls = [url for load in made for (turn,) in load for url in images(turn)]
    assert len({opened(url).tobytes() for url in urls}) == len(urls) == 22
    photograph = opened(images(made[4][0][0])[0])
    assert photograph.size == (56, 56)
    assert photograph.getpixel((50, 50)) == pytest.approx((255, 0, 0), abs=3)
    traffic.forget(*loads[0])
    assert traffic.of(*loads[0]) == made[0] != made[1]


@pytest.mark.parametrize(("preset", "count"), [("chat", 6), ("agent", 8)])
def test_each_turn_extends_the_last_by_one_image(traffic, preset, count):
    turns, _ = traffic.of(small(preset), 1)
    for earlier, later in itertools.pairwise(turns):
        assert body(later)["messages"][:-2] == body(earlier)["messages"]
        assert images(later)[:-1] == images(earlier)
    assert len(turns) == len({*images(turns[-1])}) == count


def test_crops_span_their_ranges_and_every_form_asks_for_the_same_work(traffic):
    def work(form, seed):
        turns = [turn for (turn,) in traffic.of(crops.but(name=form, form=form), seed)]
        return [(*opened(*images(t)).size, body(t)["max_completion_tokens"]) for t in turns]

    crops = PRESETS["crops"].but(prompts=12)
    first, second = work("greedy", 1), work("greedy", 2)
    assert work("json", 1) == first != second
    assert np.array_equal(np.sort(first, 0), np.sort(second, 0))
    assert np.sort(first, 0)[[0, -1]].tolist() == [[300, 40, 16], [1400, 400, 192]]


def test_the_questions_of_an_album_share_its_images_and_nothing_after_them(traffic):
    (first,), (second,) = traffic.of(small("album"), 1)
    bodies = [body([request]) for request in first]
    assert len({each["text"] for each in bodies}) == 32
    assert all(each["image_data"] == bodies[0]["image_data"] for each in bodies)
    assert len({*bodies[0]["image_data"], *body(second)["image_data"]}) == 24
    prompts = [tuple(traffic.tokenizer.encode(each["text"])) for each in bodies]
    prefixes = {tokens[: end + 1] for tokens in prompts for end in range(len(tokens))}
    assert sum(request.own_tokens for request in first) == len(prefixes)


def test_the_default_clip_is_long_on_every_shape():
    video = PRESETS["video"]
    for shape in shapes.SHAPES.values():
        side = 2 * shape.vision["patch_size"]
        assert video.size[0] % side == video.size[1] % side == 0
        assert video.frames // 2 * np.prod(video.size) // side**2 >= 40_000
    clip = opened(media.clip((64, 32), (1,), frames=6))
    assert (clip.n_frames, clip.size, clip.info["duration"]) == (6, (64, 32), 500)


def test_images_that_cannot_be_read_are_named(tmp_path, capsys):
    (tmp_path / "scan.pdf").write_bytes(b"%PDF-1.4")
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-900])
    with pytest.raises(BenchError, match=r"cannot read the image .*cut\.jpg"):
        media.image((56, 56), (1,), str(tmp_path))
    assert "cannot read: scan.pdf" in capsys.readouterr().err


def test_arrivals_keep_the_rate_and_repeat():
    starts = generator.arrivals(400, rate=8, seed=3)
    assert starts == sorted(starts) == generator.arrivals(400, rate=8, seed=3)
    assert starts[-1] == pytest.approx(50, rel=0.02)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")]
)
def test_a_replay_file_opens_however_it_was_saved(tmp_path, encoding, newline):
    lines = [HELLO, {"custom_id": "1", "body": HELLO}, HELLO | {"max_tokens": 5.0, "seed": None}]
    text = "".join(json.dumps(line, ensure_ascii=False) + newline for line in lines)
    (tmp_path / "r.jsonl").write_bytes(text.encode(encoding))
    (tmp_path / "r.json").write_bytes(json.dumps(lines, indent=2).encode(encoding))
    for name in ("r.jsonl", "r.json"):
        entries = replay.read(tmp_path / name)
        assert [(each.name, each.body) for each in entries] == [
            (n, HELLO) for n in (None, "1", None)
        ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "holds no request"),
        (json.dumps(HELLO).encode() + b'\n{"messages": [', "line 2: .* one JSON object"),
        (json.dumps(HELLO, indent=1).encode(), "line 1: .* one JSON object"),
        (b'{"prompt": "Hi"}', 'line 1: it has no list of "messages"'),
        (json.dumps(HELLO | {"max_tokens": "5"}).encode(), '"max_tokens" must be a whole number'),
        (b'{"messages": "caf\xe9"}', "line 1: not UTF-8"),
        (b"[" * 100_000, "begins as a JSON list"),
        (b'{"custom_id": "page-7", "body": {}}', r"line 1 \(page-7\)"),
    ],
    ids=range(8),
)
def test_a_faulty_replay_file_names_its_fault(tmp_path, content, cause):
    (tmp_path / "r.jsonl").write_bytes(content)
    with pytest.raises(BenchError, match=rf"r\.jsonl.*{cause}"):
        replay.read(tmp_path / "r.jsonl")
