"""Responses and candidates from "anything with a shape, a dtype and slices"."""

import time

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import jaxglm as jg

rng = np.random.default_rng(0)
GROUP = np.arange(60) % 2
X = np.column_stack([np.ones(60), GROUP])
Y = rng.poisson(3, (64, 60))
G = rng.integers(0, 3, (64, 60))
GAPS = rng.random(G.shape) < 0.05


def coef(Y):
    """A Poisson model of two groups, in closed form."""
    first, second = (np.log(Y[:, k::2].mean(1)) for k in (0, 1))
    return np.column_stack([first, second - first])


def score_statistic(G):
    """The score test for Y[0], in closed form. A gap takes its candidate's mean."""
    G, mu = np.where(np.isnan(G), np.nanmean(G, 1, keepdims=True), G), np.exp(X @ coef(Y)[0])
    G = G - G @ X @ np.linalg.pinv(X)
    return (G @ (Y[0] - mu)) ** 2 / (G**2 @ mu)


def scan(G, **options):
    return jg.scan(X, G, Y[0], jg.Poisson(), **options).statistic


class Stored:
    def __init__(self, values, read=np.array):
        self.values, self.read, self.shape, self.dtype = values, read, values.shape, values.dtype

    def __getitem__(self, index):
        return self.read(self.values[index])


def test_a_source_that_is_not_thread_safe_is_read_right():
    class File(Stored):  # seeks and then reads, as netCDF4 and PyTables do
        def __getitem__(self, index):
            self.position = index
            time.sleep(0.01)
            return self.values[self.position]

    for _ in range(3):
        assert_allclose(jg.fit_many(X, File(Y), jg.Poisson(), chunk_size=8).coef, coef(Y), 0, 1e-7)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_source_whose_slices_are_sparse_is_read(axis):  # as backed AnnData, or dask
    source = Stored(Y.T if axis else Y, sp.csr_matrix)
    fits = jg.fit_many(X, source, jg.Poisson(), in_axes={"y": axis}, chunk_size=8)
    assert_allclose(fits.coef, coef(Y), atol=1e-7)


def test_a_lazy_slice_keeps_its_mask():
    class Lazy(Stored):  # as dask: a slice is lazy too, and its mask shows once it is computed
        def __getitem__(self, index):
            return Lazy(self.values[index])

        def __array__(self, dtype=None, copy=None):
            return self.compute()

        def compute(self):
            return self.values

    got = scan(Lazy(np.ma.masked_array(np.where(GAPS, 7.0, G), GAPS)))
    assert_allclose(got, score_statistic(np.where(GAPS, np.nan, G)), atol=1e-6)


def test_a_labelled_source_is_read_a_block_at_a_time():
    read = []

    class Labelled(Stored):  # as a lazy xarray.DataArray
        ndim = 2

        def __getitem__(self, index):
            return Labelled(self.values[index])

        def __array__(self, dtype=None, copy=None):
            read.append(self.values.size)
            return np.asarray(self.values, dtype)

        def to_numpy(self):
            return np.asarray(self)

    models, fits = next(iter(jg.fit_blocks(X, Labelled(Y), jg.Poisson(), block=8)))
    assert_allclose(fits.coef, coef(Y)[models], atol=1e-7)
    assert sum(read) < Y.size


def test_two_sources_are_never_read_at_once():  # netCDF's library is unsafe even across files
    reading = []

    def read(values):
        reading.append(None)
        time.sleep(0.01)
        return values * len(reading) + bool(reading.pop())

    weights = Stored(np.ones_like(Y), read)
    fits = jg.fit_many(X, Stored(Y, read), jg.Poisson(), weights=weights, chunk_size=8)
    assert_allclose(fits.coef, coef(Y), atol=1e-7)


def test_big_endian_arrays_are_fitted_and_predicted_from():
    big = X.astype(">f8")
    fits = jg.fit_many(big, Stored(Y.astype(">i2")), jg.Poisson(), chunk_size=8)
    assert_allclose(fits.linear_predictor(big), coef(Y) @ X.T, atol=1e-7)


def test_an_argument_that_is_read_whole_keeps_its_mask():
    def masked(values):
        return np.ma.masked_array(values, np.arange(60) == 3)

    with pytest.raises(ValueError, match="row 3 is nan"):
        jg.fit(X, Stored(masked(Y[0]), np.ma.array), jg.Poisson())
    with pytest.raises(ValueError, match="cluster must not be missing, but row 3"):
        jg.fit(X, Y[0], jg.Poisson(), cluster=Stored(masked(np.arange(60) % 7), np.ma.array))
    rows = list(np.ma.masked_array(np.where(GAPS, 7, G), GAPS))
    assert_allclose(scan(rows), score_statistic(np.where(GAPS, np.nan, G)), atol=1e-6)


def test_a_short_slice_is_an_error():
    with pytest.raises(OSError, match="should have"):
        jg.fit_many(X, Stored(Y, lambda part: part[:4]), jg.Poisson(), chunk_size=8)


def test_a_scan_takes_responses_from_a_source():
    got = jg.scan(X, G, Stored(Y[:2], sp.csr_matrix), jg.Poisson()).statistic
    assert_allclose(got[0], score_statistic(G), atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
@pytest.mark.parametrize("library", ["netCDF4", "dask.array", "xarray", "anndata"])
def test_real_libraries(library, tmp_path):
    module, path = pytest.importorskip(library), tmp_path / "file"
    masked, known = np.ma.masked_array(np.where(GAPS, 7, G), GAPS), np.where(GAPS, np.nan, G)
    if library == "netCDF4":
        file = module.Dataset(path, "w")
        file.createDimension("models", 64), file.createDimension("rows", 60)
        counts, genotypes = (file.createVariable(k, "i2", ("models", "rows"), "zlib") for k in "YG")
        counts[:], genotypes[:] = Y, masked
    elif library == "dask.array":
        counts = module.from_array(Y, (10, 60)).map_blocks(sp.csr_matrix)
        genotypes = module.from_array(masked, 10, asarray=False)
    elif library == "xarray":
        counts, genotypes = module.DataArray(Y), module.DataArray(known)
    else:
        module.AnnData(sp.csr_matrix(Y * 1.0)).write_h5ad(path.with_suffix(".h5ad"))
        counts, genotypes = module.read_h5ad(path.with_suffix(".h5ad"), backed="r").X, known
    assert_allclose(jg.fit_many(X, counts, jg.Poisson(), chunk_size=8).coef, coef(Y), atol=1e-7)
    assert_allclose(scan(genotypes), score_statistic(known), atol=1e-6)
