"""The requests that the servers get."""

import base64
import io
import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from bench.errors import BenchError
from bench.harness import checkpoint, shapes
from bench.serving import generator, media, replay
from bench.serving.measure import WARM_UP_SEED, warm_up_of
from bench.serving.presets import PRESETS
from bench.serving.traffic import Traffic

HELLO = {"messages": [{"role": "user", "content": "Héllo\u2028there"}], "max_tokens": 5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(checkpoint.build_weightless(tmp_path_factory.mktemp("7b"), "qwen2.5-vl-7b"))


def small(name, **changes):
    return PRESETS[name].but(prompts=2, size=(56, 56), **changes)


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.parametrize(
    ("name", "billions"), [("qwen2.5-vl-7b", 8.29), ("qwen3-vl-8b", 8.77)]
)  # the released checkpoints
def test_a_weightless_checkpoint_has_the_real_models_size(tmp_path, name, billions):
    config = transformers.AutoConfig.from_pretrained(checkpoint.build_weightless(tmp_path, name))
    with torch.device("meta"):
        built = transformers.AutoModelForImageTextToText.from_config(config)
    assert round(built.num_parameters() / 1e9, 2) == billions
    assert shapes.name_of(config) == name
    config.text_config.hidden_size //= 2
    assert shapes.name_of(config) is None


def test_requests_repeat_for_a_seed_and_no_image_comes_twice(model, tmp_path):
    Image.new("RGB", (90, 70), "red").save(tmp_path / "only.PNG")
    (tmp_path / "._only.PNG").write_text("macOS leaves these")
    workloads = [small("short"), small("single", images=2), small("cpu", image_dir=str(tmp_path))]
    loads = [(each, seed) for each in workloads for seed in (1, 2)]
    loads.append((warm_up_of(workloads[0]), WARM_UP_SEED))
    traffic = Traffic(model)
    made = [traffic.of(*each) for each in loads]
    urls = [url for load in made for (request,) in load for url in request.body["image_data"]]
    assert len({opened(url).tobytes() for url in urls}) == len(urls) == 18
    photograph = opened(made[4][0][0].body["image_data"][0])
    assert photograph.size == (56, 56)
    assert photograph.getpixel((50, 50)) == pytest.approx((255, 0, 0), abs=3)
    traffic.forget(*loads[0])
    assert traffic.of(*loads[0]) == made[0] != made[1]


def test_each_turn_of_a_chat_extends_the_last_by_one_image(model):
    turns, _ = Traffic(model).of(small("chat"), 1)
    for number, (earlier, later) in enumerate(itertools.pairwise(turns), start=2):
        assert later.prompt.startswith(earlier.prompt)
        assert later.body["image_data"][:-1] == earlier.body["image_data"]
        assert later.prompt.count("<|image_pad|>") == later.files == number
    assert len(turns) == 6


def test_the_default_clip_is_long_on_both_shapes():
    video = PRESETS["video"]
    for shape in shapes.SHAPES.values():
        side = 2 * shape.vision["patch_size"]
        assert video.size[0] % side == video.size[1] % side == 0
        assert video.frames // 2 * np.prod(video.size) // side**2 >= 40_000
    clip = opened(media.clip((64, 32), (1,), frames=6))
    assert (clip.n_frames, clip.size, clip.info["duration"]) == (6, (64, 32), 500)


def test_a_broken_image_is_named(tmp_path):
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(BenchError, match=r"cannot read the image .*cut\.jpg"):
        media.image((56, 56), (1,), str(tmp_path))


def test_arrivals_keep_the_rate_and_repeat():
    starts = generator.arrivals(400, rate=8, seed=3)
    assert starts == sorted(starts) == generator.arrivals(400, rate=8, seed=3)
    assert starts[-1] == pytest.approx(50, rel=0.02)


def test_tokens_that_arrive_together_do_not_hide_the_wait_before_them():
    assert generator.longest_gap([0.011, 0.25, 0.25, 0.25, 0.25, 0.3]) == 1


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")]
)
def test_a_replay_file_opens_however_it_was_saved(tmp_path, encoding, newline):
    lines = [HELLO, {"custom_id": "1", "body": HELLO}, HELLO | {"max_tokens": 5.0, "seed": None}]
    text = "".join(json.dumps(line, ensure_ascii=False) + newline for line in lines)
    (tmp_path / "r.jsonl").write_bytes(text.encode(encoding))
    assert replay.read(tmp_path / "r.jsonl") == [HELLO] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "holds no request"),
        (json.dumps(HELLO).encode() + b'\n{"messages": [', "line 2: .* one JSON object a line"),
        (json.dumps(HELLO, indent=1).encode(), "line 1: .* one JSON object a line"),
        (b'{"prompt": "Hi"}', 'line 1: it has no list of "messages"'),
        (json.dumps(HELLO | {"max_tokens": "5"}).encode(), '"max_tokens" must be a whole number'),
        (b'{"messages": "caf\xe9"}', "is not text in UTF-8"),
        (b"[" * 100_000, "line 1: "),
    ],
    ids=range(7),
)
def test_a_faulty_replay_file_names_its_fault(tmp_path, content, cause):
    (tmp_path / "r.jsonl").write_bytes(content)
    with pytest.raises(BenchError, match=rf"r\.jsonl.*{cause}"):
        replay.read(tmp_path / "r.jsonl")
