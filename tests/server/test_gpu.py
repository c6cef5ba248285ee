"""Whole servers in the modes that only a GPU can run. They all start at once."""

import contextlib
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.harness import checkpoint
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt
from bench.harness.server import serve
from tests.server import client
from tests.server.gpu_modes import MODES, SLOTS

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("servers")]
PIXELS_A_TOKEN = {"qwen2.5-vl": 28, "qwen3-vl": 32}
RESIZED = [Prompt("Look:", Image(150, 100, 5), "What?"), Prompt(Image(90, 201, 6), "And this?")]


def modes(*prefixes):
    names = [name for name in MODES if name.startswith(prefixes or "")]
    return pytest.mark.parametrize("name", names)


def prompts(family, seed):
    """No image needs resizing. With a seed of its own, a test finds nothing cached."""

    def image(width, height):
        return Image(width * PIXELS_A_TOKEN[family], height * PIXELS_A_TOKEN[family], seed)

    return [
        Prompt("Look:", image(4, 4), "What is it?"),
        Prompt(f"What is {seed} squared?"),
        Prompt(image(2, 5), " or ", image(6, 3), "Which?"),
        Prompt(image(8, 7), "Why?"),
        Prompt(f"Count: {seed}, {seed + 1},"),
        Prompt("Tall", image(3, 6)),
        Prompt(image(5, 5), image(4, 6), image(2, 2), "Three"),
    ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    build = functools.partial(checkpoint.build, head_size=128)
    return {family: build(tmp_path_factory.mktemp(family), family) for family in PIXELS_A_TOKEN}


@pytest.fixture(scope="module")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def starting(request, models, kernel_cache):
    """A future for each server that a selected test needs, so a failed start fails only its own."""
    items = (item for item in request.session.items if item.module is request.module)
    names = {item.callspec.params["name"] for item in items}

    def start(name):
        model = models[(mode := MODES[name]).family]
        env = mode.env | ({"TRITON_CACHE_DIR": str(kernel_cache)} if name == "default" else {})
        started = serve(model, mode.flags_for(model), env=env, stock=mode.stock, timeout=400)
        return running.enter_context(started)

    with contextlib.ExitStack() as running, ThreadPoolExecutor(len(names)) as threads:
        yield {name: threads.submit(start, name) for name in names}


@pytest.fixture
def server(starting, name):
    return starting[name].result()


@pytest.fixture
def judge(models, name):
    return Judge(models[MODES[name].family], MODES[name].dtype)


def check(server, judge, prompts, **body):
    with client.another_stream(server):
        return client.judge_together(server, judge, prompts, new_tokens=24, **body)


@modes("default")
def test_nothing_compiles_once_the_server_is_ready(server, judge, name, kernel_cache):
    """It comes first, since log-probs bring kernels of their own."""
    compiled = set(kernel_cache.rglob("*.cubin"))
    many = [each for seed in (7, 8, 9) for each in prompts(MODES[name].family, seed)]
    check(server, judge, many, return_logprob=False)
    assert compiled and set(kernel_cache.rglob("*.cubin")) == compiled


@modes()
def test_every_token_agrees_with_transformers(server, judge, name):
    mode = MODES[name]
    replies = check(server, judge, prompts(mode.family, seed=1))
    assert server.info()["dtype"] == mode.dtype
    padded = re.findall(rf"Decode batch.*running-req: [1-{SLOTS - 1}],.*graph: True", server.log())
    assert padded
    if "SGLANG_TEST_RETRACT" in mode.env:
        assert sum(reply["meta_info"]["num_retractions"] > 0 for reply in replies) >= 2
    if not mode.stock:
        client.assert_nothing_left_to_stock(server)
        counters = server.counters()
        assert counters["backend"] == "triton"
        assert counters["rotary"]["fused_kv"] == (name != "compile")


@modes("prefill-graphs")
def test_prompts_replay_from_graphs(server, judge, name):
    """One at a time, so that each fits a graph, and text follows an image in the same buffers."""
    start = len(server.log())
    sent = prompts(MODES[name].family, seed=2)
    for prompt in sent:
        client.check(server, judge, prompt)
    assert len(re.findall("Prefill batch.*graph: True", server.log()[start:])) >= len(sent) - 1


@modes("mixed")
def test_mixed_steps_replay_and_agree_with_transformers(server, judge, name):
    """SGLang mixes no request that wants log-probs, so the tokens themselves are judged."""
    before = server.counters()["mixed"]
    replies = check(server, judge, prompts(MODES[name].family, seed=3), return_logprob=False)
    after = server.counters()["mixed"]
    assert after["replayed_steps"] - before["replayed_steps"] >= len(replies)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)


@modes("default")
def test_a_launch_with_no_switch_mixes(server, judge, name):
    before = server.counters()["mixed"]["replayed_steps"]
    check(server, judge, prompts(MODES[name].family, seed=4), return_logprob=False)
    assert server.counters()["mixed"]["replayed_steps"] > before


@modes("draft")
def test_speculation_takes_its_positions_from_the_pool(server, judge, name):
    """The second prompt finds the start of the first cached, so its prefill begins at its image."""
    for seed in (5, 6):
        client.check(server, judge, Prompt("Again:", Image(112, 112, seed), "What is it?"))
    counters = server.counters()
    assert {"decode", "target_verify", "draft_extend_v2"} <= counters["steps_by_mode"].keys()
    assert not counters["mixed"]["enabled"]


@modes("mixed")
def test_resized_images_agree_with_transformers(server, judge):
    check(server, judge, RESIZED)
