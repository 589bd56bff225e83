"""A status does not depend on how a column is coded, on the dtype, or on the rest of the batch."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support import OwnPoisson, exhaustive, separated_rows

import jaxglm as jg
from jaxglm.numerics.basis import orthogonalise


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_null_vectors_of_a_few_badly_scaled_rows_are_null(dtype):
    rng, shape = np.random.default_rng(0), (500, 12, 8)
    rank = rng.integers(1, 9, 500)
    Z = np.where(rng.random((500, 1, 8)) < 0.4, rng.random(shape) < 0.4, rng.normal(size=shape))
    Z[..., 0] = 1
    Z *= (np.arange(12) < rank[:, None])[..., None]
    shift = rng.choice([0, 0, 100], (500, 1, 8)) * (np.arange(8) > 0)
    X = (Z + shift * Z[..., :1]) * rng.choice([1, 1e-3, 1e4], (500, 1, 8))
    with jax.enable_x64(dtype == "float64"):
        basis = jax.tree.map(np.asarray, jax.vmap(orthogonalise)(jnp.asarray(X)))
    assert basis.sound.all()
    np.testing.assert_array_equal(np.sum(~basis.aliased, axis=1), np.linalg.matrix_rank(Z))
    sizes = (np.abs(X) @ np.abs(basis.null)).max(axis=1, keepdims=True)
    assert np.all(np.abs(X @ basis.null) <= (1e-9 if dtype == "float64" else 1e-3) * sizes)


def test_a_finite_optimum_is_not_called_separated_among_easy_models():
    X = np.array(
        [
            [1, 100.52189307333401, 0.02867281290394597, -25619.564478314805],
            [1, 100.38506830541974, 3.3150518038652343, -32068.582196197334],
            [1, 100.63494445756847, 1.2860450660834744, 7818.809900161076],
            [1, 100.71491945663558, 9.873741292027173, -3985.7395567070357],
            [1, 100.50931503301355, 0.8122160453937491, -182193.03958962133],
            [1, 101.696362917276, 2.274770430017506, 2507.535682577993],
            [1, 100.13791898288197, 0.38718233300703986, -13876.432471200635],
        ]
    )
    y, trials = np.array([18 / 54, 1, 0, 0, 36 / 37, 0, 0]), np.array([54.0, 1, 2, 1, 37, 1, 1])
    assert not separated_rows(X, 1.0 * (y == 1) - (y == 0)).any()
    Y = np.vstack([y, np.full((63, 7), 0.5)])
    fit = jg.fit_many(X, Y, jg.Binomial(), link="cauchit", weights=trials)[0]
    assert fit.status == jg.Status.CONVERGED
    mu = stats.cauchy.cdf(X @ fit.coef)
    deviance = 2 * trials @ (special.rel_entr(y, mu) + special.rel_entr(1 - y, 1 - mu))
    assert_allclose(fit.deviance, deviance, rtol=1e-6)


@pytest.mark.parametrize("wide", [True, exhaustive(False)], ids=["float64", "float32"])
def test_a_separated_fit_is_never_converged_under_jit_however_its_column_is_coded(wide):
    rng, later = np.random.default_rng(0), np.arange(24) < 3
    first = np.repeat([0, 1, 100, 2019], 500)[:, None]
    X = np.stack([np.ones((2000, 24)), rng.normal(size=(2000, 24)), first + later], axis=-1)
    Y = rng.poisson(2, (2000, 24)) * ~later * 1.0  # the later rows have only zeros
    with jax.enable_x64(wide):
        converged = jax.jit(jax.vmap(lambda X, y: jg.fit(X, y, jg.Poisson()).converged))(X, Y)
    assert np.sum(np.asarray(converged)) == 0


def test_a_separated_fit_predicts_its_limit():
    X = np.array(
        [
            [1, 0.1, 1, 0.9731989458266525],
            [1, 0.1, 0, 0.20153575123740455],
            [1, 0.101, 0, 1.7212313837629682],
            [1, 0.101, 0, 0.06292109841632129],
            [1, 0.1, 0, 0.7602074247633632],
        ]
    )
    y = np.array([3.0, 0, 1, 0, 0])  # every zero can be reached, so the limit is y itself
    fit = jg.fit(X, y, jg.Poisson(), weights=[0.764, 0.996, 0.722, 4.015, 0.172])
    assert fit.status == jg.Status.SEPARATED
    assert_allclose(fit.predict(X), y, atol=1e-4)


@pytest.mark.parametrize("family", [jg.Poisson(), exhaustive(OwnPoisson())])
def test_float32_keeps_the_square_of_a_year(family):
    rng = np.random.default_rng(0)
    year = rng.integers(2018, 2022, 4000).astype(float)
    y = rng.poisson(np.exp(1 - 0.3 * (year - 2019.5) ** 2))
    right = sm.GLM(y, np.vander(year - 2019.5, 3, True), sm.families.Poisson()).fit()
    X = np.vander(year, 3, True)  # all exact in float32
    on_host = jg.fit(X, y, family, dtype="float32")
    for fit in (jg.fit(jnp.asarray(X), y, family), on_host):
        assert fit.converged
        assert_allclose(fit.deviance, right.deviance, rtol=1e-3)
        assert abs(fit.coef[2] - right.params[2]) < 0.02 * right.bse[2]
    assert_allclose(on_host.predict(X), right.mu, rtol=1e-4)


def test_a_column_that_is_aliased_but_for_float32s_rounding_stays_so_in_a_careful_fit():
    rng = np.random.default_rng(0)
    z, group = rng.normal(size=(40, 2)), np.arange(40) < 5
    X = np.column_stack([np.ones(40), z, z.sum(axis=1), group])
    y = rng.poisson(3, 40) * ~group
    got, want = jg.fit(jnp.asarray(X), y, jg.Poisson()), jg.fit(X, y, jg.Poisson())
    assert got.status == jg.Status.SEPARATED
    assert got.aliased.tolist() == [False, False, False, True, False]
    assert got.coef.dtype == got.stderr.dtype == jnp.float32
    assert_allclose(got.stderr, want.stderr, rtol=1e-5)


def test_converged_in_float32_is_within_a_fiftieth_of_a_standard_error():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), 100 + rng.normal(size=200)]).astype("float32")
    noise = np.geomspace(1e-4, 1, 60)[:, None] * rng.normal(size=(60, 200))
    Y = (X @ [-90.1, 1.003] + noise).astype("float32")
    best, squares = np.linalg.lstsq(X.astype(float), Y.T.astype(float))[:2]
    on_host = jg.fit_many(X, Y, jg.Normal(), dtype="float32")
    traced = jax.jit(jg.fit_many)(X, Y, jg.Normal())
    assert on_host.converged.all()
    assert traced.converged[-15:].all()
    for fits in (on_host, traced):
        gaps = X.astype(float) @ (np.asarray(fits.coef, float).T - best)
        distance = np.sqrt(np.sum(gaps**2, axis=0) / (squares / 198))
        assert np.all(distance[np.isfinite(np.asarray(fits.pvalues)[:, 0])] < 0.02)


def test_the_information_of_a_probit_holds_where_its_mean_rounds_to_one():
    eta = np.array([-9.0, 9.0])
    fit = jg.fit(np.ones((2, 1)), [0, 1], jg.Bernoulli(), link="probit", offset=eta)
    each = mpmath.npdf(9) ** 2 / mpmath.ncdf(-9)
    assert fit.converged
    assert_allclose(fit.stderr, float(2 * each) ** -0.5, rtol=1e-8)


def test_a_saddle_is_not_converged():
    # Two rows pull a cauchit equally hard in opposite directions, from far out in its tails.
    y, offset = np.array([0.0, 1.0]), np.array([6.0, -6.0])

    def loss(b):
        return -stats.cauchy.logcdf((2 * y - 1) * (offset + b)).sum()

    assert loss(0.1) == pytest.approx(loss(-0.1)) and loss(0.1) < loss(0)
    fit = jg.fit(np.ones((2, 1)), y, jg.Bernoulli(), link="cauchit", offset=offset)
    least = optimize.minimize_scalar(loss, (1, 7, 30)).fun
    assert not fit.converged or loss(fit.coef[0]) == pytest.approx(least)


@pytest.mark.parametrize(("degree", "dtype"), [(3, "float64"), (2, "float32")])
def test_intervals_and_joint_tests_hold_on_the_raw_powers_of_a_year(degree, dtype):
    rng = np.random.default_rng(0)
    year = rng.integers(2010, 2021, 500).astype(float)
    y = 5 + 0.02 * (year - 2015) ** 2 + rng.normal(size=500)
    X, centred = (np.vander(a, degree + 1, True) for a in (year, year - 2015))
    fit, right = jg.fit(X, y, jg.Normal(), dtype=dtype), sm.OLS(y, centred).fit()
    want = right.get_prediction(centred).conf_int()
    assert_allclose(np.diff(fit.predict_interval(X)), np.diff(want), rtol=1e-4)
    assert_allclose(fit.wald(np.eye(degree + 1)[1:]).statistic, right.fvalue, rtol=1e-4)
    assert_allclose(fit.conf_int()[-1], right.conf_int()[-1], rtol=1e-4)


class OwnNormal(jg.Family):
    has_dispersion = True

    def log_partition(self, theta):
        return theta**2 / 2


@pytest.mark.parametrize("family", [jg.Normal(), OwnNormal()], ids=["built in", "own"])
def test_a_row_whose_weight_has_underflowed_counts_in_the_dispersion(family):
    x = np.r_[np.linspace(0, 2, 30), 500, 900]
    X, y = np.c_[np.ones(32), x], 5 * np.exp(-x) + np.random.default_rng(0).normal(0, 0.2, 32)
    fit = jg.fit(X, y, family, link="log")
    gaps = y - np.exp(X @ fit.coef)
    assert fit.converged
    np.testing.assert_allclose(fit.dispersion, gaps @ gaps / 30, rtol=1e-8)
    np.testing.assert_allclose(jg.residuals(fit, X, y, "pearson"), gaps, atol=1e-8)


def test_a_mean_at_the_end_of_float32_keeps_its_information():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=40), 5.0]
    X, y = np.c_[np.ones(41), x], rng.exponential(np.exp(x))
    offset = np.zeros(41)
    for _ in range(5):  # until the last η is 88, where exp(−η) underflows and exp(η) is finite
        offset[-1] = 88 - X[-1] @ jg.fit(X, y, jg.Exponential(), offset=offset).coef
    fit = jg.fit(X, y, jg.Exponential(), offset=offset, dtype="float32")
    assert abs(X[-1] @ fit.coef + offset[-1] - 88) < 0.5
    np.testing.assert_allclose(fit.stderr, np.diag(np.linalg.inv(X.T @ X)) ** 0.5, rtol=1e-3)


def test_a_row_whose_variance_is_vast_adds_nothing_to_the_dispersion():
    y, offset = np.random.default_rng(0).wald(1, 5, 30), np.r_[np.zeros(29), 60]
    fit = jg.fit(np.ones((30, 1)), y, jg.InverseGaussian(), offset=offset, dtype="float32")
    mean = np.exp(fit.coef[0] + offset)
    np.testing.assert_allclose(fit.dispersion, np.sum((y - mean) ** 2 / mean**3) / 29, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("weight", [1e13, 1e15])
def test_a_coefficient_that_one_heavy_row_fixes_has_its_own_tiny_error(weight):
    x, weights = np.r_[0, np.linspace(1, 2, 11)], np.r_[weight, np.ones(11)]
    design, y = np.c_[np.ones(12), x], np.sin(np.arange(12.0))
    total, first, second = (np.sum(weights * x**k) for k in range(3))
    want = np.sqrt(np.array([second, total]) / (total * second - first**2))
    options = {"weights": weights, "dispersion": 1.0}
    fit = jg.fit(design[:, ::-1], y, jg.Normal(), **options)
    assert_allclose([fit.stderr, np.diag(fit.cov) ** 0.5], [want[::-1]] * 2, 1e-6)
    with jax.enable_x64(True):
        traced = jax.jit(lambda y: jg.fit(design[:, ::-1], y, jg.Normal(), **options).stderr)(y)
    assert np.isnan(traced).all() or np.allclose(traced, want[::-1], 1e-4, 0)
