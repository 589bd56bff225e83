import os
import warnings

import jax
import pytest

import jaxglm as jg


def pytest_collection_modifyitems(items):
    """Compiling is most of the suite's time, so tests that share programs go to one worker."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


pytest_collection_modifyitems = pytest.hookimpl(tryfirst=True)(pytest_collection_modifyitems)


@pytest.fixture(autouse=True)
def strict_warnings():
    """A NumPy warning is a fault. A FitWarning is checked where it is the subject."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="jaxglm")
        warnings.simplefilter("ignore", jg.FitWarning)
        yield


@pytest.fixture(autouse=True)
def few_mappings():
    """Each compiled program maps hundreds of regions, and Linux allows a process 65,530."""
    yield
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as regions:
            if sum(1 for _ in regions) > 40_000:
                jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
