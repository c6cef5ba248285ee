"""SGLang's real Scheduler inside the test process, on the GPU if there is one."""

import gc
import os
from importlib.metadata import version

import pytest
import torch
import zmq

from sglang_mm_resident import _plugin, _switches
from tests.versions import NEWEST_VERSION

DEVICE_FLAGS = [] if torch.cuda.is_available() else ["--device", "cpu"]
os.environ[_switches.PLUGIN.variable] = "1"
os.environ[_switches.MIXED.variable] = os.environ[_switches.RUNS.variable] = "1"
os.environ[_switches.ATTENTION.variable] = "1"
os.environ[_switches.ROTARY.variable] = "0"  # slow to interpret, and not under test here
_plugin.choose_platform(DEVICE_FLAGS)

# A process holds one scheduler, so the tests in linear/ get their own, with RIG=linear.
LINEAR = """qwen3.5 --page-size 16 --mamba-track-interval 64 --max-mamba-cache-size 64
    --chunked-prefill-size 512 --cuda-graph-max-bs-prefill 200"""
collect_ignore = [] if os.environ.get("RIG") == "linear" else ["linear"]
if version("sglang") != NEWEST_VERSION:
    collect_ignore.append("steps")  # tests/check shows that those features are off there


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    from bench.harness import checkpoint
    from sglang_mm_resident._srt.front import launch
    from tests.scheduler.rig import Rig

    launch.require_worker_seams()
    try:
        family, *flags = LINEAR.split() if os.environ.get("RIG") == "linear" else ["qwen2.5-vl"]
        model = checkpoint.build(tmp_path_factory.mktemp("model"), family)
        yield Rig(model, [*DEVICE_FLAGS, *flags])
    finally:
        gc.unfreeze()  # or `get_objects` would skip the sockets
        # After a failed start, ZeroMQ would wait at exit for sockets that nobody closes.
        for socket in [each for each in gc.get_objects() if issubclass(type(each), zmq.Socket)]:
            socket.close(linger=0)


@pytest.fixture(autouse=True)
def cheap_collections():
    """On CPU each flush and retraction collects garbage, which would walk all of SGLang."""
    gc.freeze()


@pytest.fixture(params=["triton", "torch"])
def rig(started, request):
    started.reset(request.param)
    with torch.no_grad():
        yield started


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Tested on SGLang {version('sglang')}")
