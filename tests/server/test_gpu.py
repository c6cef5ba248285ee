"""Whole servers in the modes that only a GPU can run. Choose modes or checks with -k.

All start at once. Each runs its checks as soon as it is ready, and a failure is printed there and
then, since the run may be cut short.
"""

import contextlib
import functools
import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests
import torch

from bench.errors import tail
from bench.harness import checkpoint
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt
from bench.harness.server import launch, stop, wait_until_ready
from tests.server import adapter, client
from tests.server.conversations import Conversations
from tests.server.fp8_judge import Fp8Judge
from tests.server.gpu_modes import COMMON_ENV, FP8_KV, LORA, MIXING, MODES, SLOTS, Mode

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("modes")]
OURS = [name for name, mode in MODES.items() if not mode.stock]
MIXED = [name for name, mode in MODES.items() if mode.env.items() >= MIXING.items()]
CASES = []


@dataclass(frozen=True)
class Run(Conversations):
    mode: Mode
    kernel_cache: Path

    @contextlib.contextmanager
    def growth(self, feature):
        """After the block, it holds how much each of the feature's counters grew."""
        before, grown = self.server.counters()[feature], {}
        yield grown
        after = self.server.counters()[feature]
        assert after["enabled"], after
        grown |= {k: v - before.get(k, 0) for k, v in after.items() if type(v) is int}


def on(*names):
    def register(check):
        CASES.extend(pytest.param(name, check, id=f"{name}-{check.__name__}") for name in names)

    return register


@on("default")
def nothing_compiles_once_the_server_is_ready(run):
    """It comes first, since log-probs bring kernels of their own."""
    compiled = set(run.kernel_cache.rglob("*.cubin"))
    run.together([each for seed in (7, 8, 9) for each in run.prompts(seed)], return_logprob=False)
    assert compiled
    assert {path.name for path in set(run.kernel_cache.rglob("*.cubin")) - compiled} == set()


@on(*MODES)
def every_token_agrees_with_transformers(run):
    # SGLang may retract the same request of a crowd every time, so another follows.
    replies = run.together(run.prompts(seed=1), 40) + run.together(run.prompts(seed=10)[:1], 40)
    assert run.server.info()["dtype"] == run.mode.dtype
    padded = rf"Decode batch.*running-req: [1-{SLOTS - 1}],.*graph: True"
    assert re.findall(padded, run.server.log())[:1]
    if "SGLANG_TEST_RETRACT" in run.mode.env:
        assert sum(reply["meta_info"]["num_retractions"] > 0 for reply in replies) >= 2
    if not run.mode.stock:
        client.assert_nothing_left_to_stock(run.server)
        assert run.server.counters()["backend"] == "triton"


@on(*(name for name in OURS if "fp8_kv" not in name and not name.startswith("qwen35")))
def the_rotation_writes_the_kv_cache_unless_compiled(run):
    rotary = run.server.counters()["rotary"]
    assert rotary["fused_kv"] == ("--enable-torch-compile" not in run.mode.flags), rotary


@on("default", "no_flash", "qwen35_mixed")
def long_prompts_take_sglangs_attention(run):
    with run.growth("attention") as attention:
        run.alone(Prompt("A long story. " * 210))
    assert attention["long_steps"] == 1


@on("lora")
def an_adapter_reaches_only_its_rows_of_a_mixed_step(run):
    folder = Path(run.server.info()["model_path"]) / "adapter"
    adapted = Conversations(run.server, adapter.merged(run.judge, folder))
    with run.growth("mixed") as mixed:
        adapted.together(run.prompts(seed=11), lora_path="a")
    assert mixed["replayed_steps"] > 0


@on("flashinfer")
def prompts_replay_from_graphs(run):
    """One at a time, so that each fits a graph, and text follows an image in the same buffers."""
    start, sent = len(run.server.log()), run.prompts(seed=2)
    for prompt in sent:
        run.alone(prompt)
    replayed = re.findall("Prefill batch.*graph: True", run.server.log()[start:])
    assert len(replayed) >= len(sent) - 1


@on("default", *MIXED)
def mixed_steps_replay_and_agree_with_transformers(run):
    with run.growth("mixed") as mixed:
        replies = run.together(run.prompts(seed=3), 64)
    retracts = "SGLANG_TEST_RETRACT" in run.mode.env
    assert mixed["replayed_steps"] >= (len(replies) if retracts else 1), mixed
    assert any(reply["meta_info"]["num_retractions"] for reply in replies) == retracts


@on(*(name for name in OURS if not {"--speculative-algorithm", LORA[0]} & {*MODES[name].flags}))
def runs_agree_with_transformers(run):
    with run.growth("runs") as runs:
        run.alone(Prompt("Long:", run.image(4, 3, seed=6), "Tell all."), 80)
    assert runs["steps"] >= 80 and runs["steps"] > 1.5 * runs["visits"], runs


@on("default", "split_backends", "qwen35_mixed")
def runs_follow_grammars_and_sample_within_top_k(run):
    words, prompt = "the quick brown fox jumps", Prompt("Spell:")
    for stops, right in ((None, words), (["jumps", "own"], "the quick br")):
        sampling = {"regex": words, "stop": stops, "ignore_eos": False}
        assert client.generate(run.server, prompt, 60, sampling=sampling)["text"] == right
    sampling = {"temperature": 5, "top_k": 3, "presence_penalty": 1}
    reply = client.generate(run.server, prompt, 99, sampling=sampling, top_logprobs_num=3)
    meta = reply["meta_info"]
    ranked = zip(meta["output_top_logprobs"], meta["output_token_logprobs"], strict=True)
    assert {[each[0] for each in top].index(drawn[0]) for top, drawn in ranked} == {0, 1, 2}


@on("default", "qwen35_mtp", *MIXED)
def second_turns_read_what_the_first_left(run):
    run.check_second_turns(seed=4)


@on(*(name for name in OURS if name != "fp8_dense"))
def an_image_is_decoded_once_and_encoded_once_from_a_graph(run):
    image = run.image(5, 4, seed=5)
    with run.growth("tower") as tower, run.growth("media") as media:
        for words in ("One:", "Another:"):
            run.alone(Prompt(words, image, "What is it?"))
    towers = 1 + ("STANDALONE" in run.mode.flags)  # such a draft has its own, with no graphs
    assert (media["decoded"], media["encoded_tokens"]) == (1, 20 * towers), media
    assert (tower["graph_replays"], tower["eager_runs"]) == (1, towers - 1), tower


@on("default", "paged", "glm4v_dense", "glm_ocr", "paddleocr")
def resized_images_agree_with_transformers(run):
    run.together([Prompt("Look:", Image(150, 100, 5), "What?"), Prompt(Image(90, 201, 6), "And?")])


@on("moe_fp8", "moe_deep_gemm", "qwen35_fp8")
def our_kernel_runs_between_the_experts_products(run):
    run.alone(Prompt("Experts"))
    moe = run.server.counters()["moe"]
    assert moe["enabled"] and moe["kernel_calls"] > 0 and moe["stock_calls"] == 0, moe


@on("draft_tree", "qwen35_mtp")
def speculation_takes_its_positions_from_the_pool(run):
    """The second prompt finds the start of the first cached, so its prefill begins at its image."""
    prompts = [Prompt("Again:", run.image(4, 4, seed), "What is it?") for seed in (5, 6)]
    steps = sum(run.alone(prompt, 48)["meta_info"]["spec_verify_ct"] for prompt in prompts)
    assert steps < 2 * 47, "no draft was accepted"
    counters = run.server.counters()
    assert {"decode", "target_verify", "draft_extend_v2"} <= counters["steps_by_mode"].keys()
    with run.growth("mixed") as mixed:
        run.together(run.prompts(seed=12))
    assert mixed["unmixed_steps"] > 0


def judge_of(mode, model):
    fp8_kv = FP8_KV[0] in mode.flags
    if fp8_kv or mode.family.endswith("-fp8"):
        return Fp8Judge(model, mode.dtype, kv_cache=fp8_kv)
    return Judge(model, mode.dtype)


def run_checks(name, run, checks):
    """What each check raised, or None."""
    began = time.monotonic()

    def attempt(title, action):
        try:
            action()
        except Exception as error:
            log = re.sub(r".*(code batch|fill batch|HTTP/1|Testing retr).*\n", "", run.server.log())
            cause = tail(traceback.format_exc(limit=-2, chain=False), 12)
            print(f"\nFAILED {name}-{title}\n{cause}\n  Its log ends:\n{tail(log, 30)}", flush=True)
            return error
        print(f"\npassed {name}-{title}, at {time.monotonic() - began:.0f} s", end="", flush=True)

    failure, outcomes = attempt("start", lambda: wait_until_ready(run.server, 400)), {}
    for check in checks:
        outcomes[check] = failure or attempt(check.__name__, functools.partial(check, run))
        if isinstance(outcomes[check], requests.RequestException):
            failure = outcomes[check]  # the server is gone, so the rest could only repeat it
    stop(run.server)  # an idle scheduler still takes a core
    return outcomes


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    checks, folder = {}, tmp_path_factory.mktemp("gpu")
    for item in request.session.items:
        if item.module is request.module:
            case = item.callspec.params
            checks.setdefault(case["name"], []).append(case["check"])

    @functools.cache
    def build(family, head_size):
        return checkpoint.build(folder / f"{family}-{head_size}", family, head_size)

    def start(name):
        model = build((mode := MODES[name]).family, mode.head_size)
        if LORA[0] in mode.flags:
            adapter.build(model / "adapter", model)
        cache = {"TRITON_CACHE_DIR": str(folder / "triton")} if name == "default" else {}
        env = COMMON_ENV | mode.env | cache
        return model, launch(model, mode.flags_for(model), env=env, stock=mode.stock)

    with contextlib.ExitStack() as stack:
        capture = request.config.pluginmanager.getplugin("capturemanager")
        stack.enter_context(capture.global_and_fixture_disabled())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        threads, runs = stack.enter_context(ThreadPoolExecutor(len(checks))), {}
        for name in checks:  # Transformers loads one model at a time
            model, starting = start(name)
            server, mode = stack.enter_context(starting), MODES[name]
            runs[name] = Run(server, judge_of(mode, model), mode, folder / "triton")
        done = threads.map(run_checks, runs, runs.values(), checks.values())
        return dict(zip(runs, done, strict=True))


@pytest.mark.parametrize(("name", "check"), CASES)
def test_server(outcomes, name, check):
    if error := outcomes[name][check]:
        pytest.fail(tail(f"{type(error).__name__}: {error}", 5), pytrace=False)
