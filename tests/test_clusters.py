"""Cluster sandwiches: CR2 against clubSandwich and its definition, and the level of its tests."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import ROOT, OwnPoisson, exhaustive, slope_of

import jaxglm as jg
from jaxglm.inference import clusters

R = json.loads((ROOT / "tests/cases/clusters.json").read_text())
X, GROUP, L = (np.array(R[name]) for name in ("X", "group", "L"))
COUNTS, N = np.array(R["poisson"]["y"], float), len(GROUP)


@pytest.fixture(params=["matrices", "products"])
def small(request, monkeypatch):
    """Each of the two ways in which CR2 is computed."""
    if request.param == "products":
        monkeypatch.setattr(clusters, "_MOST_CELLS", 0)
    return request.param == "matrices"


def by_definition(Z, e, group, L):
    """CR2 and the degrees of freedom of T², from the whitened design and residuals."""
    bread = np.linalg.inv(Z.T @ Z)
    maker, parts = np.eye(len(e)) - Z @ bread @ Z.T, []
    for g in np.unique(group):
        rows = group == g
        values, vectors = np.linalg.eigh(maker[np.ix_(rows, rows)])
        root = vectors * np.where(values > 1e-10, np.abs(values), np.inf) ** -0.5 @ vectors.T
        parts.append(L @ bread @ Z[rows].T @ root @ maker[rows])
    P = np.einsum("gan,hbn->ghab", parts, parts)
    P = np.linalg.inv(np.einsum("ggab->ab", P)) @ P
    variance = np.einsum("ghab,ghba", P, P) + np.einsum("ghaa,ghbb", P, P)
    terms = np.array(parts) @ e
    return terms.T @ terms, len(L) * (len(L) + 1) / variance


def check_definition(fit, Z, e, group, columns=slice(None), rtol=1e-6):
    units = np.eye(Z.shape[1])[columns]
    want = np.array([[a.item() for a in by_definition(Z, e, group, u[None])] for u in units])
    assert_allclose(np.ravel(fit.stderr)[columns], want[:, 0] ** 0.5, rtol=rtol)
    assert_allclose(np.ravel(fit.df_coef)[columns], want[:, 1], rtol=30 * rtol)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("normal", jg.Normal()),
        ("poisson", jg.Poisson()),
        exhaustive("poisson", OwnPoisson()),
        exhaustive("gamma", jg.Gamma()),
    ],
)
def test_cr2_matches_club_sandwich(name, family, small):
    want = R[name]
    fit = jg.fit(X, want["y"], family, cluster=GROUP)
    assert_allclose(fit.cov, want["cov"], rtol=1e-6)
    assert_allclose(fit.df_coef, want["df"], rtol=1e-5)
    assert_allclose(fit.pvalues, want["p"], rtol=1e-4)
    assert_allclose(fit.wald(np.eye(4)[1]).pvalues, fit.pvalues[1], rtol=1e-8)
    half = stats.t.ppf(0.975, fit.df_coef) * fit.stderr
    assert_allclose(np.ptp(fit.conf_int(), axis=1), 2 * half)
    if small:
        for test, right in [(fit.wald(L), want["joint"]), (fit.wald(L[0]), want["contrast"])]:
            assert_allclose([test.statistic, test.df_denominator, test.pvalues], right, rtol=1e-6)


def test_the_other_cluster_sandwiches():
    plain, scaled = (
        jg.fit(X, COUNTS, jg.Poisson(), cluster=GROUP, cov=cov) for cov in ("CR0", "cluster")
    )
    assert_allclose([plain.cov, scaled.cov * 8 / 9], [R["poisson"]["CR0"]] * 2, rtol=1e-6)
    assert np.isinf(plain.df_coef).all()
    with pytest.raises(ValueError, match="cov='CR2' needs cluster="):
        jg.fit(X, COUNTS, jg.Poisson(), cov="CR2")
    with pytest.raises(ValueError, match="groups= asks for a clustered covariance"):
        jg.gee(X, COUNTS, jg.Poisson(), groups=GROUP, cov="HC0")


def test_predictions_and_marginal_effects_have_their_own_df():
    d = pd.DataFrame(X[:, 1:], columns=list("abc")).assign(y=COUNTS, g=GROUP)
    model = jg.glm("y ~ a + b + c", d, jg.Poisson(), cluster="g")
    mean = model.predict().to_numpy()
    Z, e = X * mean[:, None] ** 0.5, (COUNTS - mean) / mean**0.5

    def half_width(gradient):
        variance, df = by_definition(Z, e, GROUP, gradient[None])
        return stats.t.ppf(0.975, df) * variance.item() ** 0.5

    ends = np.log(model.predict_interval()[["low", "high"]].to_numpy()[::9])
    assert_allclose(np.ptp(ends, axis=1) / 2, [half_width(x) for x in X[::9]], rtol=1e-6)
    slope = model.marginal_effects().loc["a"]
    gradient = model.coef["a"] * mean @ X / N + mean.mean() * np.eye(4)[1]
    assert_allclose(slope.high - slope.effect, half_width(gradient), rtol=1e-6)
    assert f" {model.df_coef[2]:.1f} " in str(model.summary())


def test_fixed_effects_of_the_clusters_leave_the_slope(small):
    design = np.c_[X[:, :2], np.eye(9)[GROUP][:, 1:]]
    fit = jg.fit(design, COUNTS, jg.Poisson(), cluster=GROUP)
    mean = fit.predict(design)
    check_definition(fit, design * mean[:, None] ** 0.5, (COUNTS - mean) / mean**0.5, GROUP, [1])
    assert np.flatnonzero(np.isfinite(fit.stderr)).tolist() == [1]
    assert np.isnan(fit.wald(np.eye(10)[2] - np.eye(10)[3]).pvalues)


def test_raw_years_beside_fixed_effects_keep_their_errors(small):
    year = np.arange(N) % 7
    fits = [
        jg.fit(np.c_[X[:, 0], t, t**2, np.eye(9)[GROUP][:, 1:]], COUNTS, jg.Normal(), cluster=GROUP)
        for t in (year + 2000, year)
    ]
    assert np.flatnonzero(np.isfinite(fits[0].stderr)).tolist() == [1, 2]
    assert_allclose(fits[0].pvalues[2], fits[1].pvalues[2], rtol=1e-5)


def test_a_frequency_is_a_repeated_row():
    f = np.arange(N) % 3
    fit = jg.fit(X, COUNTS, jg.Poisson(), cluster=GROUP, frequency=f)
    rows = np.repeat(np.arange(N), f)
    want = jg.fit(X[rows], COUNTS[rows], jg.Poisson(), cluster=GROUP[rows])
    assert_allclose([fit.stderr, fit.df_coef], [want.stderr, want.df_coef], rtol=1e-7)


@pytest.mark.parametrize("kind", ["exchangeable", exhaustive("ar1")])
def test_a_gee_is_whitened_by_its_working_correlation(kind, small):
    fit = jg.gee(X, COUNTS, jg.Poisson(), groups=GROUP, correlation=kind)
    mean, lag = fit.predict(X), np.abs(np.arange(N) - np.arange(N)[:, None])
    working = fit.correlation ** (lag if kind == "ar1" else lag > 0) * (GROUP[:, None] == GROUP)
    white = np.linalg.inv(np.linalg.cholesky(working))
    Z, e = white @ (X * mean[:, None] ** 0.5), white @ ((COUNTS - mean) / mean**0.5)
    check_definition(fit, Z, e, GROUP)


@pytest.mark.exhaustive
def test_a_vector_family_is_whitened_by_its_covariance(small):
    labels = COUNTS.astype(int) % 3
    fit = jg.fit(X[:, :2], labels, jg.Multinomial(), cluster=GROUP)
    shares = fit.predict(X[:, :2])[:, 1:]
    roots = np.linalg.cholesky(shares[..., None] * (np.eye(2) - shares[:, None]))
    Z = np.einsum("nab,nj->nbja", roots, X[:, :2]).reshape(2 * N, 4)
    e = np.linalg.solve(roots, (np.eye(3)[labels, 1:] - shares)[..., None]).ravel()
    check_definition(fit, Z, e, np.repeat(GROUP, 2))


@pytest.mark.exhaustive
def test_cr2_is_batched_jitted_and_differentiable(small, x64):
    def numbers(X, y):
        fit = jg.fit(X, y, jg.Poisson(), cluster=GROUP + 0 * y)
        return jnp.sum(fit.log_pvalues) + fit.wald(L).log_pvalues, fit.df_coef

    both = jax.vmap(jax.value_and_grad(numbers, has_aux=True), (None, 0))
    run = jax.jit(lambda X: both(X, np.stack([COUNTS, -COUNTS])))
    (_, df), gradients = run(X)
    assert_allclose(df, [R["poisson"]["df"], [np.nan] * 4], rtol=1e-5)
    direction = np.random.default_rng(0).normal(size=X.shape)
    want = slope_of(lambda t: run(X + t * direction)[0][0][0], 1e-3)
    assert_allclose(np.sum(gradients[0] * direction), want, rtol=1e-3)
    assert not gradients[1].any()


@pytest.mark.exhaustive
def test_cr2_in_single_precision(small):
    design = np.c_[X[:, :2], np.eye(9)[GROUP][:, 1:]]
    for columns in (X, design):
        got, want = (
            jg.fit(columns, COUNTS, jg.Poisson(), cluster=GROUP, dtype=dtype)
            for dtype in ("float32", "float64")
        )
        assert_allclose([got.stderr, got.df_coef], [want.stderr, want.df_coef], rtol=5e-3)


def test_an_elastic_net_without_its_l1_part_keeps_a_sandwich():
    fits = [
        jg.fit(X, COUNTS, jg.Poisson(), cluster=GROUP, penalty=penalty)
        for penalty in (jg.ElasticNet(0.1, l1_ratio=0.0), jg.Ridge(0.1))
    ]
    assert_allclose(fits[0].stderr, fits[1].stderr, rtol=1e-6)


def null_between_groups(count, replicates):
    """Counts with a level for each group, and a column that splits the groups to no effect."""
    rng, group = np.random.default_rng(0), np.arange(160) * count // 160
    Y = rng.poisson(np.exp(1 + rng.normal(0, 0.3, (replicates, count))[:, group]))
    return np.column_stack([np.ones(160), group % 2]), Y, group


def clustered(X, Y, group):
    return jg.fit_many(X, Y, jg.Poisson(), cluster=group).pvalues[:, 1]


def gee(X, Y, group):
    fits = (jg.gee(X, y, jg.Poisson(), groups=group, correlation="exchangeable") for y in Y)
    return np.array([fit.pvalues[1] for fit in fits])


@pytest.mark.parametrize("pvalues", [clustered, exhaustive(gee)])
def test_eight_groups_hold_the_level(pvalues):
    assert 0.025 <= np.mean(pvalues(*null_between_groups(8, 2000)) < 0.05) <= 0.075


@pytest.mark.parametrize("pvalues", [exhaustive(clustered), gee])
def test_two_groups_give_no_pvalue_for_their_difference(pvalues):
    assert np.isnan(pvalues(*null_between_groups(2, 10))).all()


@pytest.mark.exhaustive
def test_four_clusters_hold_the_level_of_a_t_test_within_them():
    rng = np.random.default_rng(0)
    X, Y = np.c_[np.ones(400), rng.normal(size=400)], rng.normal(size=(4000, 400))
    p = jg.fit_many(X, Y, jg.Normal(), cluster=np.arange(400) // 100).pvalues[:, 1]
    assert 0.025 <= np.mean(p < 0.05) <= 0.075
