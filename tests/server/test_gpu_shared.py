"""Shared prefixes under CUDA graphs and the overlap scheduler."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.harness import checkpoint
from bench.harness.judge import Judge, generated
from bench.harness.prompts import Prompt
from bench.harness.server import serve
from sglang_mm_resident._switches import RUN_STEPS
from tests.server.client import check
from tests.server.sharing import about_a_page, ask_together, questions

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("shared")]
FLAGS = (
    *("--dtype", "bfloat16", "--mem-fraction-static", "0.97"),
    *("--max-running-requests", "40", "--cuda-graph-bs-decode", "4", "32", "36", "40"),
    *("--max-total-tokens", "65536"),
)
MODES = {
    "qwen3-vl": ("--page-size", "4"),
    "qwen3.5": ("--max-mamba-cache-size", "256"),
}
# Or a tiny model would finish each reply before the next question had been read.
SHORT_RUNS = {RUN_STEPS.variable: "2"}
# So many keys that sharing pays even on a tiny model.
ROWS, WORDS = 34, 300
PREAMBLE, IMAGE, QUESTION = 18 * WORDS, 16 * 16, 20


class GpuJudge(Judge):
    """Prompts this long would take the CPU minutes."""

    def positions(self, inputs):
        return super().positions(inputs).cuda()

    def logprobs(self, history, model=None):
        items = [item if isinstance(item, dict) else self._as_inputs(item) for item in history]
        moved = [{name: value.cuda() for name, value in item.items()} for item in items]
        return super().logprobs(moved, (model or self.model).cuda()).cpu()


@pytest.fixture(scope="module")
def starting(request, tmp_path_factory):
    """The selected tests' servers start side by side."""

    def start(family):
        flags = (*FLAGS, *MODES[family])
        return running.enter_context(serve(models[family], flags, env=SHORT_RUNS, timeout=400))

    tests = (item for item in request.session.items if "starting" in item.fixturenames)
    families = {item.callspec.params["family"] for item in tests if item.module is request.module}
    models = {name: checkpoint.build(tmp_path_factory.mktemp(name), name, 128) for name in families}
    with contextlib.ExitStack() as running, ThreadPoolExecutor(len(MODES)) as threads:
        yield {family: (threads.submit(start, family), models[family]) for family in models}


@pytest.mark.parametrize("family", MODES)
def test_groups_agree_with_transformers_and_share(starting, family):
    started, model = starting[family]
    server, judge = started.result(), GpuJudge(model, "bfloat16")
    try:
        prefilled = [
            ask_together(server, judge, questions(ROWS, 512, WORDS, seed), 48, return_logprob=asked)
            for seed, asked in ((0, True), (3, False))
        ]
        counters = server.counters()["shared"]
        print(family, prefilled, counters)
    except Exception:
        print(server.log()[-6000:])
        raise
    assert counters["decode"]["steps"] > 20
    if family == "qwen3.5":
        # It keeps one state on a path, and a leader saves it only for those already waiting.
        assert max(prefilled) < 4 * PREAMBLE
    else:
        assert max(prefilled) <= PREAMBLE + 3 * IMAGE + ROWS * QUESTION


@pytest.mark.parametrize("family", MODES)
def test_mixed_steps_agree_with_transformers_and_share(starting, family):
    """More requests than slots, so later questions, then a new page, join rows that decode."""
    started, model = starting[family]
    server, judge = started.result(), GpuJudge(model, "bfloat16")
    prompts = questions(2 * ROWS, 512, WORDS, seed=6) + questions(4, 512, WORDS, seed=9)
    try:
        before = server.counters()
        ask_together(server, judge, prompts, 96, return_logprob=False)
        after = server.counters()
        print(family, after["shared"], after["mixed"])
    except Exception:
        print(server.log()[-6000:])
        raise
    replayed = [each["shared"]["mixed"]["replayed_steps"] for each in (before, after)]
    assert replayed[1] >= replayed[0] + 3
    others = [
        each["mixed"]["eager_steps"] - each["attention"]["long_steps"] for each in (before, after)
    ]
    assert others[1] <= others[0], "a step with no long prompt had no graph"


@pytest.mark.parametrize("family", ["qwen3.5"])
def test_a_later_question_resumes_from_the_state_at_the_image(starting, family):
    started, model = starting[family]
    server, judge = started.result(), GpuJudge(model, "bfloat16")
    replies = [check(server, judge, prompt) for prompt in about_a_page(seed=12, count=2)]
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [0, 1024]


@pytest.mark.parametrize("family", MODES)
def test_short_prompts_fill_a_graph_that_was_captured_on_a_long_one(starting, family):
    started, model = starting[family]
    server, judge = started.result(), GpuJudge(model, "bfloat16")
    prompts = [Prompt(f"{seed}: " + "short, " * 40) for seed in range(12)]
    ids = [judge.encode(prompt)["input_ids"][0].tolist() for prompt in prompts]
    sampling, start = prompts[0].generate_body(4)["sampling_params"], len(server.log())
    body = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True}
    for prompt, reply in zip(prompts, server.post("/generate", body).json(), strict=True):
        assert judge.verdict([judge.encode(prompt)], *generated(reply)).right, prompt
    assert re.search(r"#new-seq: 12, .*graph: True", server.log()[start:])
