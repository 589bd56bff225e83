"""What must not change a fit: the order, the scale and the storage of its data."""

import numpy as np
import pytest
from support import OwnGamma, assert_same, draw

import jaxglm as jg

# With the power of the response's scale that multiplies η; None where the response has no scale.
MODELS = [
    (jg.Normal(), "identity", "positive", 1),
    (jg.Normal(), "log", "positive", 0),
    (jg.Bernoulli(), "probit", "binary", None),
    (jg.Bernoulli(), "cauchit", "binary", None),
    (jg.Binomial(), "log", "binary", None),
    (jg.Poisson(), "log", "counts", 0),
    (jg.Poisson(), "sqrt", "counts", 0.5),
    (jg.Poisson(), "softplus", "counts", None),
    (jg.NegativeBinomial(0.3), "log", "counts", None),
    (jg.Gamma(), "inverse", "positive", -1),
    (jg.Gamma(), "identity", "positive", 1),
    (jg.InverseGaussian(), "log", "positive", 0),
    (jg.Tweedie(1.5), "log", "counts", 0),
    (OwnGamma(), "canonical", "positive", -1),
]


def _parameter(family, *rest):
    name = type(family).__name__
    return pytest.param(
        family, *rest, id=f"{name}-{rest[0]}", marks=pytest.mark.xdist_group(f"cases-{name}")
    )


every_model = pytest.mark.parametrize(
    ("family", "link", "kind", "power"), [_parameter(*m) for m in MODELS]
)


@every_model
def test_rows(family, link, kind, power):
    def fit(X, y, **options):
        return jg.fit(X, y, family, link=link, **options)

    for seed in range(5):
        rng = np.random.default_rng(seed)
        X, y = draw(kind, seed=seed)
        w, offset = rng.uniform(0.5, 2, 60), rng.normal(0, 0.01, 60)
        order, counts = rng.permutation(60), rng.integers(0, 3, 60)
        repeated, kept = np.repeat(np.arange(60), counts), counts > 0

        def on(rows, X=X, y=y, w=w, offset=offset):
            return fit(X[rows], y[rows], weights=w[rows], offset=offset[rows])

        assert on(order).converged
        assert_same(on(order), on(slice(None)), 1e-8)
        assert_same(fit(X, y, weights=w, offset=offset, frequency=counts), on(repeated), 1e-8)
        spoilt = np.where(kept, 0, rng.choice([np.nan, np.inf, -1e300], 60))
        assert_same(
            fit(X + spoilt[:, None], y + spoilt, weights=w * kept, offset=offset + spoilt),
            on(kept),
            1e-8,
        )


@every_model
def test_scales(family, link, kind, power):
    def fit(X, y, **options):
        found = jg.fit(X, y, family, link=link, dispersion="pearson", **options)
        assert found.converged
        return np.array([found.coef, found.stderr])

    for seed, scale in enumerate([1e-12, 1e-5, 1e7, 1e12]):
        X, y = draw(kind, seed=seed)
        want, columns = fit(X, y), np.array([1 / scale, scale, 1])
        np.testing.assert_allclose(fit(X * columns, y) * columns, want, rtol=1e-7)
        np.testing.assert_allclose(fit(X, y, weights=np.full(60, scale)), want, rtol=1e-7)
        if power is not None:
            got = fit(X, y * scale) / scale**power
            got[0, 0] -= np.log(scale) * (power == 0)
            np.testing.assert_allclose(got, want, rtol=1e-7)


@pytest.mark.xdist_group("cases-Poisson")
def test_integers_do_not_overflow():
    X, y = np.array([[1, 100], [1, 110], [1, 120], [1, 127]]), np.array([3e9, 3.1e9, 3.5e9, 4e9])
    small = np.full(4, 200, np.uint8)
    got = jg.fit(
        X.astype(np.int8), y.astype(np.uint32), jg.Poisson(), weights=small, frequency=small
    )
    assert_same(
        got, jg.fit(X * 1.0, y, jg.Poisson(), weights=small * 1.0, frequency=small * 1.0), 0
    )
    assert got.df_resid == 798


@pytest.mark.xdist_group("cases-Poisson")
@pytest.mark.parametrize("ratio", [1e3, 1e7, 1e11])
def test_a_small_group_beside_a_vast_one(ratio):
    """Each group's estimate is its mean, and its variance the reciprocal of its total."""
    y = np.r_[ratio * np.array([0.5, 1, 2.5]), 1, 0, 4]
    fit = jg.fit(np.column_stack([np.ones(6), np.arange(6) >= 3]), y, jg.Poisson())
    big, small = y[:3].sum(), y[3:].sum()
    assert fit.converged
    np.testing.assert_allclose(fit.coef, np.log([big / 3, small / big]), rtol=1e-8)
    np.testing.assert_allclose(fit.stderr**2, [1 / big, 1 / big + 1 / small], rtol=1e-7)


@pytest.mark.parametrize(("n", "p"), [(200, 6), (200, 70), (20, 70)])
def test_rank_is_decided_after_scaling(n, p):
    rng = np.random.default_rng(p)
    X, y = rng.normal(size=(n, p)), rng.normal(size=n)
    X[:, 0], X[:, 1] = 1, 2000 + X[:, 1]
    X[:, 2], X[:, 4], X[:, -1] = X[:, 1] - 1990, 0, X[:, 3] - 3 * X[:, 1]
    kept = np.setdiff1d(np.arange(p - 1), [2, 4])[:n]
    scales = 10.0 ** rng.uniform(-12, 12, p)
    fit = jg.fit(X * scales, y, jg.Normal())
    assert fit.converged
    np.testing.assert_array_equal(np.flatnonzero(~fit.aliased), kept)
    np.testing.assert_array_equal(fit.coef[fit.aliased], 0)
    np.testing.assert_allclose(
        (fit.coef * scales)[kept], np.linalg.lstsq(X[:, kept], y)[0], rtol=1e-6
    )
    assert np.isnan(fit.dispersion) == (n < p)


@pytest.mark.parametrize(
    "family", [jg.Poisson(), jg.Bernoulli(), jg.Gamma()], ids=lambda f: type(f).__name__
)
def test_float32_with_raw_years_and_incomes(family):
    rng, n = np.random.default_rng(0), 50_000
    year, income = rng.integers(2005, 2025, n), np.round(rng.lognormal(10.5, 0.6, n))
    X = np.column_stack([np.ones(n), year, income, rng.random(n) < 0.3])
    mean = np.exp(X @ [-60.4, 0.03, 4e-6, 0.3])
    y = {
        "Poisson": rng.poisson(20 * mean),
        "Bernoulli": rng.random(n) < mean / (1 + mean),
        "Gamma": rng.gamma(2, mean),
    }
    y = y[type(family).__name__]
    got, want = jg.fit(X, y, family, dtype="float32"), jg.fit(X, y, family)
    assert got.converged
    assert got.coef.dtype == np.float32
    assert np.max(np.abs(got.coef - want.coef) / want.stderr) < 0.01
    np.testing.assert_allclose(got.stderr, want.stderr, rtol=1e-3)
    np.testing.assert_allclose(got.log_likelihood, want.log_likelihood, rtol=1e-5)
