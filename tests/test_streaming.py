"""Data that is on disk or sparse, results by block, several devices, and what stops a run."""

import os
import signal
import subprocess
import sys
import threading

import h5py
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from support import ROOT, assert_same, draw, exhaustive

import jaxglm as jg
from jaxglm.runtime.sources import Source
from jaxglm.runtime.streamed import blocks
from jaxglm.runtime.streamed.basis import factorise

X, Y = draw("counts", n=40, models=101)
Y[7], Y[50, :20] = 0, 0
Y = Y.astype(np.int16)


@pytest.fixture
def stored(tmp_path):
    def store(kind, array):
        if kind == "memmap":
            np.save(tmp_path / "a.npy", array)
            return np.load(tmp_path / "a.npy", mmap_mode="r")
        if kind == "h5py":
            return h5py.File(tmp_path / "a.h5", "w").create_dataset("a", data=array)
        if kind == "zarr":
            return pytest.importorskip("zarr").create_array(
                tmp_path / "a.zarr", data=array, overwrite=True
            )
        return getattr(scipy.sparse, kind)(array)

    return store


KINDS = ["memmap", "h5py", "zarr", "csr_array", "coo_matrix"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", [0, 1])
def test_responses_from_anything_sliceable(stored, kind, axis):
    source = stored(kind, Y.T if axis else Y)
    fits = jg.fit_many(X, source, jg.Poisson(), in_axes={"y": axis}, chunk_size=16)
    assert_same(fits, jg.fit_many(X, Y, jg.Poisson(), chunk_size=16), 0)
    assert fits.status[7] == jg.Status.SEPARATED


@pytest.mark.parametrize("kind", KINDS)
def test_candidates_from_anything_sliceable_and_by_block(stored, kind):
    G = (Y > 7).astype(np.int8)
    want = jg.scan(X, G, Y[0], jg.Poisson(), chunk_size=16)
    parts = list(jg.scan_blocks(X, stored(kind, G), Y[0], jg.Poisson(), block=40, chunk_size=16))
    assert [span.stop for span, _ in parts] == [40, 80, 101]
    np.testing.assert_allclose(np.concatenate([part.pvalues for _, part in parts]), want.pvalues)


class Failing:
    def __init__(self, array, bad, action=None):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.bad, self.action, self.furthest = bad, action, 0

    def __getitem__(self, index):
        self.furthest = max(self.furthest, index.stop)
        if index.start <= self.bad < index.stop:
            if self.action is None:
                raise OSError("bad sector")
            self.action()
        return self.array[index]


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxglm")]


def test_a_failed_read_names_its_chunk_and_keeps_the_blocks_before():
    want, kept = jg.fit_many(X, Y, jg.Poisson(), chunk_size=16), []
    with pytest.raises(OSError, match=r"chunk 80:96 of y.*bad sector"):
        kept.extend(jg.fit_blocks(X, Failing(Y, 90), jg.Poisson(), block=32, chunk_size=16))
    assert not workers()
    kept.extend(jg.fit_blocks(X, Y, jg.Poisson(), first=kept[-1][0].stop, block=64, chunk_size=16))
    assert [span.stop for span, _ in kept] == [32, 64, 101]
    for span, fits in kept:
        assert_same(fits, want[span])


def test_an_interrupt_stops_a_long_batch():
    source = Failing(
        np.broadcast_to(Y[0], (10**6, 40)), 400, lambda: os.kill(os.getpid(), signal.SIGINT)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            jg.fit_many(X, source, jg.Poisson(), chunk_size=16)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert source.furthest < 20_000
    assert not workers()


def test_what_cannot_fit_in_memory_is_refused_at_once():
    wide, many = np.broadcast_to(0.0, (6000, 5000)), np.broadcast_to(0.0, (10_000, 6000))
    with pytest.raises(MemoryError, match=r"4,00\d GB .* cov=None"):
        jg.fit_many(wide, many, jg.Poisson())
    with pytest.raises(MemoryError, match="Optax"):
        jg.fit(np.broadcast_to(0.0, (10, 10**6)), np.ones(10), jg.Poisson(), cov=None)


TALL, COUNTS = draw("counts", n=500, p=6)
TALL = np.c_[TALL * (np.abs(TALL) > 0.5), np.eye(3)[np.arange(500) % 3]]
W = np.arange(500) % 5 * 1.0


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_READ", 600)
    monkeypatch.setattr(blocks, "_CACHED", 200)


@pytest.mark.parametrize(
    ("kind", "family", "options"),
    [
        ("csr_array", jg.Poisson(), {}),
        ("memmap", jg.Poisson(), {}),
        exhaustive("h5py", jg.NegativeBinomial(), {}),
        exhaustive("csr_array", jg.Poisson(), {"penalty": jg.Ridge(0.1), "cov": "HC1"}),
        exhaustive("memmap", jg.Poisson(), {"link": "identity", "cov": "observed"}),
        exhaustive("memmap", jg.Poisson(), {"dtype": "float32"}),
        exhaustive("h5py", jg.Poisson(), {"cov": "HC3"}),
    ],
)
def test_a_streamed_fit_equals_one_in_memory(stored, small_blocks, kind, family, options):
    """The last column is aliased, and a removed row holds NaN."""
    design = np.where(np.arange(500)[:, None] == 5, np.nan, TALL)
    fit = jg.fit(stored(kind, design), COUNTS, family, weights=W, **options)
    want = jg.fit(design, COUNTS, family, weights=W, **options)
    assert_same(fit, want, 1e-3 if "dtype" in options else 1e-7)
    np.testing.assert_array_equal(fit.aliased, want.aliased)
    np.testing.assert_allclose(fit.predict(scipy.sparse.csr_array(TALL)), fit.predict(TALL))


@pytest.mark.parametrize(
    ("kind", "clusters", "options"),
    [
        ("csr_array", 12, {}),
        exhaustive("csr_array", 700, {}),
        exhaustive("memmap", 700, {"dtype": "float32"}),
        exhaustive("memmap", 12, {"cov": "cluster"}),
    ],
)
def test_a_streamed_fit_has_the_clustered_errors_of_one_in_memory(stored, kind, clusters, options):
    """One column is the dummy of a cluster, and the last is aliased."""
    ids, w, y = np.arange(2000) % clusters, np.tile(W, 4), np.tile(COUNTS, 4)
    design = np.c_[ids == 1, np.tile(TALL, (4, 1))]
    source = stored(kind, design)
    fit = jg.fit(source, y, jg.Poisson(), weights=w, cluster=ids, **options)
    want = jg.fit(design, y, jg.Poisson(), weights=w, cluster=ids, **options)
    rtol = 1e-2 if "dtype" in options else 1e-6
    assert np.isfinite(want.stderr[2:7]).all()
    assert_allclose(fit.stderr, want.stderr, rtol)
    assert_allclose(fit.conf_int(), want.conf_int(), rtol, rtol / 10)
    assert_allclose(*(a.wald(np.eye(10)[2:5]).pvalues for a in (fit, want)), rtol * 100)
    missing = np.where(np.arange(2000) == 3, np.nan, ids)
    with pytest.raises(ValueError, match="cluster must not be missing, but row 3"):
        jg.fit(source, y, jg.Poisson(), weights=w, cluster=missing, **options)


def test_a_streamed_fit_with_years_and_with_faults(stored, small_blocks):
    design = np.c_[TALL[:, :7], 2000 + TALL[:, 1] ** 2, (2000 + TALL[:, 2] ** 2) ** 2]
    assert_same(
        *(jg.fit(a, COUNTS, jg.Poisson(), weights=W) for a in (stored("memmap", design), design)),
        1e-7,
    )
    with pytest.raises(ValueError, match="X must be finite, but row 301"):
        jg.fit(
            scipy.sparse.csr_array(np.where(np.arange(500)[:, None] == 301, np.inf, TALL)),
            COUNTS,
            jg.Poisson(),
            weights=W,
        )
    with pytest.raises(ValueError, match="row 2 is -1"):
        jg.fit(
            scipy.sparse.csr_array(TALL),
            np.where(np.arange(500) == 2, -1, COUNTS),
            jg.Poisson(),
            weights=W,
        )
    with pytest.raises(OSError, match=r"chunk \d+:\d+ of X"):
        jg.fit(Failing(TALL, 400), COUNTS, jg.Poisson(), weights=W)
    assert not workers()


@pytest.mark.parametrize("degree", [2, 3])
def test_the_powers_of_a_year_are_not_dropped_from_a_sparse_design(degree):
    rng = np.random.default_rng(0)
    year = rng.integers(2016, 2024, 4000).astype(float)
    y = rng.poisson(np.exp(1 - 0.3 * (year - 2019.5) ** 2))
    right = sm.GLM(y, np.vander(year - 2019.5, degree + 1, True), sm.families.Poisson()).fit()
    powers = np.vander(year, degree + 1, True)
    design = np.c_[powers, np.zeros((4000, 3 - degree)), powers[:, 2] - 3 * year]
    fit = jg.fit(scipy.sparse.csr_array(design), y, jg.Poisson())
    assert fit.converged
    assert fit.aliased.tolist() == [False, False, False, degree == 2, True]
    assert_allclose(fit.deviance, right.deviance, rtol=1e-7)
    assert_allclose(fit.predict(design), right.fittedvalues, rtol=1e-4)


@pytest.mark.exhaustive
def test_a_ridge_on_a_large_repeated_column_has_the_errors_of_one_in_memory():
    square = (2015.0 + np.arange(500) % 7) ** 2
    design = np.c_[TALL[:, :3], square, square]
    fit, want = (
        jg.fit(a, COUNTS, jg.Poisson(), penalty=jg.Ridge(0.1))
        for a in (scipy.sparse.csr_array(design), design)
    )
    assert_allclose([fit.df_model, *fit.stderr], [want.df_model, *want.stderr], rtol=1e-6)


@pytest.mark.exhaustive
def test_a_float32_sparse_fit_is_refined_where_its_coefficients_would_round_away():
    rng = np.random.default_rng(0)
    year = rng.integers(2018, 2022, 4000).astype(float)
    y, design = rng.poisson(np.exp(1 - 0.3 * (year - 2019.5) ** 2)), np.vander(year, 3, True)
    right = sm.GLM(y, np.vander(year - 2019.5, 3, True), sm.families.Poisson()).fit()
    fit = jg.fit(scipy.sparse.csr_array(design), y, jg.Poisson(), dtype="float32")
    assert fit.converged
    assert_allclose(np.exp(design @ fit.coef), right.fittedvalues, rtol=1e-4)


def test_a_year_within_each_level_stays_sparse():
    rng = np.random.default_rng(0)
    levels, year = np.eye(30)[rng.integers(30, size=3000)], rng.integers(2016, 2024, 3000)
    design = np.c_[rng.normal(size=3000), levels, levels * year[:, None]]
    rows = blocks.RowBlocks(Source("X", scipy.sparse.csr_array(design)), np.ones(3000, bool), 1)
    found = factorise(rows, None)
    assert sum(block.nnz for _, block in found.rows.blocks()) <= 3 * 3000
    R = np.linalg.qr(design, "r")
    assert_allclose(np.abs(np.diag(found.R)), np.abs(np.diag(R)), rtol=1e-9)


def awkward(seed, family):
    """Dummies, years, repeated columns and rare events, of which about half are separated."""
    rng, n = np.random.default_rng(seed), 40
    level, year = rng.integers(4, size=n), rng.integers(2015, 2022, n)
    kinds = [rng.normal(size=n), level == 1, level == 2, level != 2, year, year * (level == 1)]
    kinds += [rng.random(n) < 0.1, 100 + (rng.random(n) < 0.1)]
    design = np.c_[np.ones(n), np.transpose(kinds)[:, rng.permutation(8)[:6]]]
    eta = np.linalg.qr(design)[0] @ rng.normal(size=7) * rng.choice([1, 3, 8])
    y = rng.poisson(np.exp(np.minimum(eta, 4))) * ((level != 1) | (rng.random() < 0.7))
    return design, np.minimum(y, 1) if isinstance(family, jg.Bernoulli) else y


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (jg.Poisson(), {}),
        exhaustive(jg.Bernoulli(), {}),
        exhaustive(jg.NegativeBinomial(), {"cov": "HC1"}),
        exhaustive(jg.Poisson(), {"penalty": jg.Ridge(0.1, np.arange(7) > 3)}),
    ],
)
def test_a_streamed_diagnosis_equals_one_in_memory(family, options):
    statuses = set()
    for seed in range(20):
        design, y = awkward(seed, family)
        fit, want = (
            jg.fit(a, y, family, **options) for a in (scipy.sparse.csr_array(design), design)
        )
        statuses.add(int(fit.status))
        assert fit.status == want.status != jg.Status.NOT_CONVERGED
        assert_array_equal([fit.aliased, fit.diverging], [want.aliased, want.diverging])
        assert_allclose(fit.stderr, want.stderr, rtol=1e-5)
        assert_allclose(fit.deviance, want.deviance, 1e-6, 1e-9)
        assert_allclose(fit.predict(design), want.predict(design), 1e-4, 1e-4)
    assert statuses > {jg.Status.CONVERGED}


@pytest.mark.exhaustive
def test_a_streamed_fit_finds_an_optimum_on_the_boundary():
    level = np.arange(500) % 3
    y = COUNTS * (level != 0)
    fit = jg.fit(scipy.sparse.csr_array(np.eye(3)[level]), y, jg.Poisson(), link="identity")
    assert fit.status == jg.Status.BOUNDARY
    assert_allclose(fit.coef, np.bincount(level, y) / np.bincount(level), atol=1e-7)


@pytest.mark.exhaustive
def test_a_large_sparse_fit_with_one_empty_level_keeps_its_other_errors():
    rng, n = np.random.default_rng(0), 230_000
    level, x = rng.integers(300, size=n), rng.normal(size=n)
    X = scipy.sparse.hstack(
        [
            scipy.sparse.csr_array(x[:, None]),
            scipy.sparse.csr_array((np.ones(n), (np.arange(n), level))),
        ]
    )
    y = rng.poisson(np.exp(0.2 * x)) * (level != 0)
    total = np.bincount(level, y)

    def moment(slope, k):  # of x within each level, whose own coefficient is profiled out
        return np.bincount(level, x**k * np.exp(slope * x)) / np.bincount(level, np.exp(slope * x))

    slope = optimize.brentq(lambda slope: x @ y - total @ moment(slope, 1), 0, 1)
    stderr = (total @ (moment(slope, 2) - moment(slope, 1) ** 2)) ** -0.5
    fit = jg.fit(X.tocsr(), y, jg.Poisson())
    assert fit.status == jg.Status.SEPARATED
    assert_allclose([fit.coef[0], fit.stderr[0]], [slope, stderr], rtol=1e-4)
    assert fit.predict(X.tocsr()[level == 0]).max() < 1e-12


def test_an_interrupt_stops_a_streamed_fit_inside_the_solver(small_blocks):
    passes, heard = [], threading.Event()

    def hear(*_):
        heard.set()
        raise KeyboardInterrupt

    def interrupt_the_fifth_pass():
        passes.append(None)
        if len(passes) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            heard.wait(10)

    previous = signal.signal(signal.SIGINT, hear)
    try:
        with pytest.raises(KeyboardInterrupt):
            jg.fit(Failing(TALL, 0, interrupt_the_fifth_pass), COUNTS, jg.Poisson(), weights=W)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(passes) <= 7
    assert not workers()


@pytest.mark.exhaustive
def test_a_tall_fit_starts_from_a_sample(stored):
    design, y = draw("counts", n=100_000, p=4)
    options = {"cluster": np.arange(100_000) % 40, "cov": "cluster"}
    fit = jg.fit(stored("memmap", design), y, jg.Poisson(), **options)
    assert_same(fit, jg.fit(design, y, jg.Poisson(), **options), 1e-8)
    np.testing.assert_allclose(design.T @ (y - fit.predict(design)), 0, atol=1e-6)


FOUR_DEVICES = """
import jax.numpy as jnp
from scipy.sparse import csr_array
import jax, numpy as np, pytest, jaxglm as jg
from support import assert_same, draw
X, Y = draw("counts", n=61, models=103)
Y[5], Y[9, 3] = 0, np.nan
alpha = jg.NegativeBinomial(np.linspace(0, 1, 103))
fits, want = jg.fit_many(X, Y, alpha, devices=4, chunk_size=8), jg.fit_many(X, Y, alpha)
valid = np.arange(103) != 9
assert fits.status[9] == want.status[9] == jg.Status.INVALID and np.isnan(fits.coef[9]).all()
assert_same(fits[valid], want[valid])
options = {"cluster": np.arange(61) % 7, "offset": X[:, 1] ** 2}
split = jg.fit(X, Y[0], jg.Poisson(), devices=jax.devices(), **options)
assert_same(split, jg.fit(X, Y[0], jg.Poisson(), **options))
assert jg.fit(X, Y[5], jg.Poisson(), devices=3).status == jg.Status.SEPARATED
with pytest.raises(ValueError, match="row 3 is nan"):
    jg.fit(X, Y[9], jg.Poisson(), devices=3)
with pytest.raises(ValueError, match="JAX has 4"):
    jg.fit_many(X, Y, alpha, devices=5)
with jax.enable_x64(True):
    total = lambda X, devices: jg.fit_many(X, Y[10:], jg.Poisson(), devices=devices).coef.sum()
    slope = jax.jit(jax.grad(total), static_argnums=1)
    np.testing.assert_allclose(slope(X, 4), slope(X, None))

G = np.random.default_rng(0).binomial(2, 0.2, (23, len(X))).astype(np.int8)
G[3, :2] = -9
for given, test in [(G, "score"), (jnp.asarray(G), "wald"), (csr_array(G.clip(0)), "score")]:
    whole = jg.scan(X, given, Y[10:13], jg.Poisson(), test, missing=-9)
    split = jg.scan(X, given, Y[10:13], jg.Poisson(), test, missing=-9, devices=4, chunk_size=2)
    assert np.isfinite(whole.statistic).all()
    np.testing.assert_allclose(split.statistic, whole.statistic, rtol=1e-3, atol=1e-5)
there = jax.device_put((X, Y[10:], G.clip(0), Y[10]), jax.devices()[2])
with jax.transfer_guard("disallow"):
    fits = jg.fit_many(*there[:2], jg.Poisson(), chunk_size=4)
    tests = jg.scan(there[0], *there[2:], jg.Poisson(), chunk_size=8)
assert fits.coef.devices() == tests.coef.devices() == {jax.devices()[2]}
print("equal")
"""


@pytest.mark.exhaustive
@pytest.mark.xdist_group("processes")
def test_four_devices_with_sizes_that_do_not_divide():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-W", "ignore", "-c", FOUR_DEVICES]
    ran = subprocess.run(
        command, cwd=ROOT / "tests", env=environment, capture_output=True, text=True
    )
    assert ran.stdout == "equal\n", ran.stderr[-3000:]
