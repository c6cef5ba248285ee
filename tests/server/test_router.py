"""The manual's recipe, on the real router. One worker has two ranks, on the oldest SGLang."""

import contextlib
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from bench.harness import ports
from bench.harness import server as harness
from bench.harness.prompts import Image, Prompt
from tests.check import command
from tests.server.launching import CPU, TORCH, TWO_RANKS
from tests.versions import OLDEST_ENV

MANUAL = (Path(__file__).parents[2] / "docs/scaling.md").read_text()
RECIPE = re.search(r"^smg launch (.+) --worker-urls", MANUAL, re.MULTILINE)[1].split()
KEY = re.search(r'extra_headers={"(.+?)"', MANUAL)[1]
PAGE_TOKENS = 16


@pytest.fixture(scope="module")
def workers(servers, checkpoints):
    servers.stop()
    model, flags = checkpoints(), (*CPU, "--served-model-name", "tiny")
    with (
        harness.launch(model, flags, env=TORCH) as one,
        harness.launch(model, (*flags, "--dp", "2"), env=TORCH | TWO_RANKS | OLDEST_ENV) as other,
    ):
        for worker in (one, other):
            harness.wait_until_ready(worker, 600)
        yield one, other


@contextlib.contextmanager
def routing(workers, flags):
    words = [sys.executable, "-m", "smg", "launch", *flags, "--log-level", "warn"]
    words += ["--host", ports.HOST, "--prometheus-host", ports.HOST]
    words += ["--worker-urls", *(one.url for one in workers)]
    with (
        ports.reserved() as port,
        subprocess.Popen([*words, f"--port={port}", f"--prometheus-port={port + 1}"]) as process,
    ):
        url, deadline = f"http://{ports.HOST}:{port}", time.monotonic() + 120
        try:
            while healthy(url) < len(workers):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def healthy(url):
    try:
        return requests.get(url + "/readiness", timeout=10).json().get("healthy_workers", 0)
    except requests.ConnectionError:
        return 0


@pytest.fixture(scope="module")
def router(workers):
    with routing(workers, RECIPE) as url:
        yield url


def ask(router, page, question="What?", *, own=None, **fields):
    messages = Prompt(Image(112, 112, page), question).messages()
    messages[0]["content"][0]["image_url"] |= own or {}
    body = {"model": "tiny", "messages": messages, "max_tokens": 1, **fields}
    url, headers = router + "/v1/chat/completions", {KEY: f"page {page}"}
    return requests.post(url, json=body, headers=headers, timeout=300)


def served_by(response):
    assert response.ok, response.text
    return response.headers["x-smg-routed-worker-id"]


def pages_encoded(workers):
    return [one.counters()["media"]["encoded_tokens"] / PAGE_TOKENS for one in workers]


def test_questions_follow_their_page_and_pages_are_shared_out(router, workers):
    """The hash depends on the ports, so it takes many pages to be sure of a fifth on each."""
    before, placed = pages_encoded(workers), workers[1].counters()["replicas"]
    with ThreadPoolExecutor(3) as threads:
        for page in range(48):
            replies = threads.map(ask, [router] * 3, [page] * 3, ("Who?", "What?", "When?"))
            assert len(set(map(served_by, replies))) == 1
    encoded = [now - then for now, then in zip(pages_encoded(workers), before, strict=True)]
    assert sum(encoded) == 48 and min(encoded) >= 48 / 5
    assert workers[1].counters()["replicas"]["hits"] - placed["hits"] == 2 * encoded[1]


def test_salts_arrive(router, workers):
    before = sum(pages_encoded(workers))
    assert len({served_by(ask(router, 100, cache_salt=salt)) for salt in "abab"}) == 1
    assert sum(pages_encoded(workers)) == before + 2


def test_media_options_arrive(router):
    def tokens(**fields):
        return ask(router, 101, **fields).json()["usage"]["prompt_tokens"]

    quarter = {"max_pixels": 56 * 56}
    smaller = tokens() - PAGE_TOKENS + PAGE_TOKENS // 4
    assert tokens(mm_processor_kwargs=quarter) == smaller
    assert tokens(own={"preprocess_kwargs": quarter}) == smaller


def test_check_passes_the_recipe(router, workers):
    done = command.run("--url", router)
    assert done.returncode == 0, done.stderr
    assert all(f" at {worker.url}\n" in done.stdout for worker in workers)
    states = re.findall(r"^replicas +(on|off)", done.stdout, re.MULTILINE)
    assert sorted(states) == ["off", "on"]


def test_check_fails_the_routers_defaults(workers):
    with routing(workers, []) as router:
        done = command.run("--url", router)
    assert done.returncode == 1 and "the router drops preprocess_kwargs" in done.stderr


def test_a_dead_workers_pages_are_served_by_the_other(router, workers):
    """It comes last, as it ends a worker."""
    survivor, victim = workers
    pages = [page for page in range(200, 224) if served_by(ask(router, page)) == victim.url]
    harness.stop(victim)
    assert pages and any(ask(router, pages[0]).ok for _ in range(11))
    assert {served_by(ask(router, page)) for page in pages} == {survivor.url}
    done = command.run("--url", router)
    assert done.returncode == 1 and f"no server answers at {victim.url}" in done.stderr
