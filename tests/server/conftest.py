"""Real servers. Tests share them, and each xdist worker runs one at a time."""

import contextlib
import functools

import pytest

from bench.harness import checkpoint
from bench.harness.judge import Judge
from bench.harness.server import serve
from tests.server.launching import CPU, TORCH


class Servers:
    """Keeps the last server alive until a test asks for a different one."""

    def __init__(self, checkpoints):
        self._checkpoints = checkpoints
        self._running = contextlib.ExitStack()
        self._key = self._server = None

    def __call__(self, *flags, family="qwen2.5-vl", env=TORCH, device=CPU, **options):
        key = (flags, family, env, device, options)
        if key != self._key or self._server.process.poll() is not None:
            self.stop()
            model = self._checkpoints(family)
            started = serve(model, [*device, *flags], env=env, timeout=400, **options)
            self._server, self._key = self._running.enter_context(started), key
        return self._server

    def stop(self):
        self._running.close()
        self._key = self._server = None


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    @functools.cache
    def build(family="qwen2.5-vl"):
        return checkpoint.build(tmp_path_factory.mktemp(family), family)

    return build


@pytest.fixture(scope="session")
def judges(checkpoints):
    return functools.cache(lambda family="qwen2.5-vl": Judge(checkpoints(family)))


@pytest.fixture(scope="session")
def judge(judges):
    return judges("qwen2.5-vl")


@pytest.fixture(scope="package")
def servers(checkpoints):
    """Call `servers.stop()` before starting a server by any other means."""
    running = Servers(checkpoints)
    yield running
    running.stop()


@pytest.fixture
def default_server(servers):
    """`--device cpu` and no other flag, on the torch twins."""
    return servers()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give the shared servers to one xdist worker, and run the default server's users in a row."""
    for item in items:
        if "servers" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("servers"))
    shared = [item for item in items if "default_server" in getattr(item, "fixturenames", ())]
    if shared:
        first = items.index(shared[0])
        items[first:] = shared + [item for item in items[first:] if item not in shared]
