import gc
import os
import tempfile
import warnings

import jax
import pytest
from jax.interpreters import mlir

import jaxglm as jg
from jaxglm.numerics import platforms

# The suite's time is nearly all tracing and compiling, and these halve it. XLA's own rewrites still
# run. Set XLA_FLAGS, even to nothing, to test optimised machine code.
FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
FLAGS += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
os.environ.setdefault("XLA_FLAGS", FLAGS)
os.environ.setdefault("MPLBACKEND", "agg")
# The workers of one run, and the processes that they start, share a new cache of programs.
if "JAXGLM_CACHE_DIR" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="jaxglm-tests-")
    os.environ["JAXGLM_CACHE_DIR"] = CACHE.name
gc.set_threshold(100_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption(
        "--as-gpu", action="store_true", help="run a GPU's formulas and choices on the CPU"
    )


def pytest_configure(config):
    if config.getoption("--as-gpu"):
        platforms._platform = lambda _: "gpu"
        mlir.register_lowering(platforms._choice, mlir.lower_fun(platforms._on_gpu), "cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling is most of the suite's time, so tests that share programs go to one worker."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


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
