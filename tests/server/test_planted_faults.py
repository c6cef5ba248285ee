"""The README's accuracy recipe, on real language in bf16: rounding passes, and each fault fails."""

import pytest

from bench.harness import language
from bench.harness.server import serve
from tests.bench.accuracy_stubs import accuracy
from tests.server import faults, plugins
from tests.server.launching import AS_ON_A_GPU, CPU, TORCH

pytestmark = pytest.mark.xdist_group("comparisons")
FLAGS = (*CPU, "--dtype", "bfloat16")


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    model, fault = language.build(folder / "model"), folder / "fault"

    def replay(server, name, concurrency):
        fault.write_text(name)
        server.post("/flush_cache?timeout=30").raise_for_status()
        flags = "--port", server.port, "--concurrency", concurrency, "--output", folder / name
        assert accuracy("replay", "--probes", *flags).code == 0, server.log()[-3000:]
        return folder / name

    def compare_with_stock(name):
        result = accuracy("compare", stock, replay(server, name, 16), "--floor", again, "--check")
        print(result.out)
        return result

    env = plugins.installed(faults.register, folder, TORCH | {faults.FILE: str(fault)})
    with serve(model, FLAGS, env=env, stock=True) as server:
        stock, again = replay(server, "stock", 16), replay(server, "again", 3)
    with serve(model, FLAGS, env=env | AS_ON_A_GPU) as server:
        yield compare_with_stock


def test_rounding_passes_and_the_report_says_what_ran(compare):
    result = compare("none")
    assert result.code == 0
    (exercised,) = (line for line in result.out.splitlines() if line.startswith("exercised"))
    for path in ("5 files decoded", "mixed steps", "within runs", "a prefill", "a prefix once"):
        assert path in exercised


@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_fault_fails(compare, fault):
    result = compare(fault)
    assert result.code == 1
    assert ("end differently" if fault == "token_past_a_stop" else "than rounding") in result.out
