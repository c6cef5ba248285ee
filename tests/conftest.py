import os

import pytest
import torch
from hypothesis import settings

from tests import warm_start

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Must be set before any kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    warm_start.install()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """The scheduler's tests run in their own process, so -k must keep the test that starts it."""
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker(pytest.mark.on_device)
    starters = [item for item in items if item.path.name == "test_scheduler.py"]
    yield
    if config.option.keyword:
        items += [item for item in starters if item not in items]
