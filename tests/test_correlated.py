"""GLS, GEE and quasi-likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import integrate, stats
from support import assert_same, draw, exhaustive, slope_of

import jaxglm as jg

rng = np.random.default_rng(0)
SEEN = rng.random((40, 4)) < 0.75
GROUPS, TIME = np.nonzero(SEEN)
N = len(TIME)
X = np.column_stack([np.ones(N), rng.normal(size=(N, 2))])
Y = rng.poisson(np.exp(1 + 0.3 * X[:, 1] + 0.5 * rng.normal(size=40)[GROUPS])).astype(float)
V = 0.6 ** np.abs(np.arange(N) - np.arange(N)[:, None]) * np.sqrt(np.outer(1 + TIME, 1 + TIME))
KINDS = ["independence", "exchangeable", "ar1", "unstructured"]


def test_gls_matches_statsmodels():
    fit, want = jg.gls(X, Y, V), sm.GLS(Y, X, V).fit()
    got = [*fit.coef, *fit.stderr, *fit.pvalues, fit.dispersion, fit.log_likelihood]
    np.testing.assert_allclose(got, [*want.params, *want.bse, *want.pvalues, want.scale, want.llf])


def test_gls_names_what_is_wrong():
    singular = np.outer(Y + 1, Y + 1) + X @ X.T
    for matrix, message in [
        (V - np.eye(N), "positive definite"),
        (singular, "positive definite"),
        (np.triu(V), "symmetric"),
        (V[1:], "shapes"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.gls(X, Y, matrix)
    with pytest.raises(ValueError, match="row 5 is nan"):
        jg.gls(X, np.where(np.arange(N) == 5, np.nan, Y), V)


def test_gls_is_differentiable_in_a_batch(x64):
    def total(shift):
        fit = jg.gls(X, Y, V + shift * jnp.eye(N))
        return jnp.sum(fit.coef + fit.stderr) + fit.log_likelihood / N, fit.status

    slopes, status = jax.jit(jax.vmap(jax.grad(total, has_aux=True)))(jnp.array([0.0, -1.0]))
    assert status.tolist() == [0, jg.Status.INVALID]
    want = slope_of(
        lambda t: (
            (f := jg.gls(X, Y, V + t * np.eye(N))).coef.sum()
            + f.stderr.sum()
            + f.log_likelihood / N
        )
    )
    np.testing.assert_allclose(slopes, [want, 0], rtol=1e-7)


def dense(kind, fit, time=TIME):
    """The working correlation of all the rows."""
    lag = np.abs(time - time[:, None])
    if kind == "unstructured":
        R = fit.correlation[time][:, time]
    else:
        R = fit.correlation ** (lag if kind == "ar1" else lag > 0)
    return R * (GROUPS[:, None] == GROUPS)


@pytest.mark.parametrize("kind", KINDS)
def test_gee_solves_its_equations_in_any_row_order(kind):
    w, offset = 1 + TIME / 4, 0.1 * X[:, 2]
    order = np.random.default_rng(1).permutation(N)
    names = np.array([f"é{g}" for g in GROUPS])
    rows = {"groups": names, "time": TIME, "weights": w, "offset": offset}
    fit = jg.gee(
        X[order],
        Y[order],
        jg.Poisson(),
        cov="CR0",
        correlation=kind,
        **{k: v[order] for k, v in rows.items()},
    )
    assert fit.converged

    mean = fit.predict(X, offset)
    Z, e, R = X * np.sqrt(w * mean)[:, None], (Y - mean) * np.sqrt(w / mean), dense(kind, fit)
    parts = (np.arange(40)[:, None] == GROUPS) @ (Z * np.linalg.solve(R, e)[:, None])
    np.testing.assert_allclose(parts.sum(0), 0, atol=1e-7)
    bread = np.linalg.inv(Z.T @ np.linalg.solve(R, Z))
    np.testing.assert_allclose(fit.cov, bread @ parts.T @ parts @ bread, rtol=1e-8)
    np.testing.assert_allclose(fit.pvalues, 2 * stats.norm.sf(np.abs(fit.coef / fit.stderr)))

    # The moment equations: over the pairs that a correlation is read from, R has the mean of e eᵀ.
    pairs = (GROUPS[:, None] == GROUPS) & ~np.eye(N, dtype=bool)
    pairs &= {
        "ar1": np.eye(N, k=1, dtype=bool),
        "unstructured": np.outer(TIME == 0, TIME == 2),
    }.get(kind, True)
    if kind != "independence":
        np.testing.assert_allclose(R[pairs].mean(), np.outer(e, e)[pairs].mean() / np.mean(e**2))


@pytest.mark.parametrize("kind", ["ar1", exhaustive("unstructured")])
def test_a_removed_row_takes_no_place_in_its_group(kind):
    kept = np.arange(N) % 7 != 5
    fit = jg.gee(
        X, np.where(kept, Y, np.nan), jg.Poisson(), groups=GROUPS, weights=kept, correlation=kind
    )
    want = jg.gee(X[kept], Y[kept], jg.Poisson(), groups=GROUPS[kept], correlation=kind)
    assert_same(fit, want, 1e-8)


def test_ar1_takes_time_in_any_unit_and_a_negative_correlation():
    y = Y * 0 + np.where(TIME % 2, 1, -1) * rng.normal(size=40)[GROUPS] + rng.normal(size=N)
    options = {"groups": GROUPS, "correlation": "ar1"}
    days = np.datetime64("2020-01-01") + np.timedelta64(7, "D") * TIME
    weekly, dated = (
        jg.gee(X, np.exp(y / 4), jg.Poisson(), time=t, **options) for t in (TIME, days)
    )
    assert weekly.correlation < -0.2
    assert_same(dated, weekly, 1e-8)
    with pytest.raises(ValueError, match="time must be finite and differ within a group"):
        jg.gee(X, Y, jg.Poisson(), time=TIME // 2, **options)
    with pytest.raises(ValueError, match="groups must not be missing, but row 2"):
        jg.gee(
            X,
            Y,
            jg.Poisson(),
            groups=["a", "b", None, *["c"] * (N - 3)],
            time=np.arange(N),
            correlation="ar1",
        )


@pytest.mark.exhaustive
def test_a_separated_gee_keeps_its_other_coefficients():
    gone = GROUPS < 5
    options = {"groups": GROUPS, "correlation": "exchangeable"}
    fit = jg.gee(np.c_[X, gone], Y * ~gone, jg.Poisson(), **options)
    want = jg.gee(X, Y, jg.Poisson(), weights=~gone, **options)
    assert fit.status == jg.Status.SEPARATED
    np.testing.assert_allclose([fit.coef[:3], fit.stderr[:3]], [want.coef, want.stderr], rtol=1e-8)


@pytest.mark.parametrize("kind", ["exchangeable", exhaustive("ar1"), exhaustive("unstructured")])
def test_gee_is_differentiable_in_a_batch(kind, x64):
    def total(X, y):
        fit = jg.gee(X, y, jg.Poisson(), groups=GROUPS, time=TIME, correlation=kind)
        return jnp.sum(fit.coef + fit.stderr) + jnp.sum(fit.correlation)

    both = jax.jit(lambda X: jax.vmap(jax.value_and_grad(total), (None, 0))(X, np.stack([Y, -Y])))
    gradients, direction = both(X)[1], np.random.default_rng(0).normal(size=X.shape)
    want = slope_of(lambda t: both(X + t * direction)[0][0])
    np.testing.assert_allclose(np.sum(gradients[0] * direction), want, rtol=1e-6)
    assert not gradients[1].any()


POWER = jg.Quasi(lambda mu: mu**1.5)
BLOTCH = jg.Quasi(lambda mu: (mu * (1 - mu)) ** 2)


@pytest.mark.exhaustive
def test_a_quasi_family_with_zeros_is_its_tweedie():
    y = Y * (np.arange(N) % 5 > 0) * 1e4
    names = ("coef", "stderr", "dispersion", "deviance")
    fit = jg.fit(X, y, POWER, link="log")
    assert_same(fit, jg.fit(X, y, jg.Tweedie(1.5)), 1e-8, names)
    assert np.isnan([fit.log_likelihood, fit.aic]).all()


def test_a_quasi_deviance_is_its_integral_where_that_exists():
    y = np.clip(Y / 12, 1e-4, 0.97)
    fit = jg.fit(X, y, BLOTCH, link="logit")
    parts = [
        integrate.quad(lambda t, a=a: (a - t) / (t * (1 - t)) ** 2, m, a)[0]
        for a, m in zip(y, fit.predict(X), strict=True)
    ]
    np.testing.assert_allclose(fit.deviance, 2 * np.sum(parts), rtol=1e-8)
    # Wedderburn's leaf-blotch data has zeros, at which this variance gives no deviance.
    y = np.where(y > 1e-3, y, 0)
    fit = jg.fit(X, y, BLOTCH, link="logit")
    mean = fit.predict(X)
    assert fit.converged
    assert np.isnan(fit.deviance)
    np.testing.assert_allclose(X.T @ ((y - mean) / (mean * (1 - mean))), 0, atol=1e-7)
    with pytest.raises(ValueError, match="y must be finite and in the range"):
        jg.fit(X, y + 0.5, BLOTCH, link="logit")
    with pytest.raises(ValueError, match="give one"):
        jg.fit(X, y, BLOTCH)


@pytest.mark.exhaustive
def test_gradients_in_a_variance_function(x64):
    def total(family):
        fit = jg.fit(X, Y + 0.5, family, link="log")
        return jnp.sum(fit.coef + fit.stderr) + fit.deviance / N

    got = jax.jit(jax.grad(lambda power: total(jg.Quasi(lambda mu: mu**power))))(1.6)
    np.testing.assert_allclose(got, slope_of(lambda t: total(jg.Tweedie(1.6 + t))), rtol=1e-6)


def test_ml_dispersion_with_weights_and_where_there_is_none():
    design, y = draw("positive")
    w = 1 + np.arange(60) % 3
    fit = jg.fit(design, y, jg.Gamma(), weights=w, dispersion="ml")

    def likelihood(phi):
        return stats.gamma.logpdf(y, w / phi, scale=fit.predict(design) * phi / w).sum()

    assert abs(slope_of(lambda t: likelihood(fit.dispersion * (1 + t)))) < 1e-7
    np.testing.assert_allclose(fit.log_likelihood, likelihood(fit.dispersion))
    with pytest.raises(ValueError, match="Poisson has none"):
        jg.fit(design, y, jg.Poisson(), dispersion="ml")


def test_the_overdispersion_test_is_calibrated_for_small_counts():
    rng = np.random.default_rng(0)
    mean = np.exp(-0.7 + 0.5 * X[:, 1])
    null = rng.poisson(mean, (4000, N))
    fits = jg.fit_many(X, null, jg.Poisson())
    test = jg.overdispersion_test(fits, X, null)
    assert 0.035 < np.mean(test.pvalues < 0.05) < 0.065
    fitted = fits.predict(X)
    dean = np.sum(((null - fitted) ** 2 - null) / fitted, axis=1) + N
    np.testing.assert_allclose(test.statistic, dean, rtol=1e-8)
    np.testing.assert_allclose(test.pvalues, stats.chi2.sf(dean, N - 3), rtol=1e-7)


def test_dispersion_over_and_under_one():
    under = rng.binomial(6, 0.8, N)
    fits = [jg.fit(X, y, jg.Poisson(), dispersion="pearson") for y in (Y, under)]
    assert fits[0].dispersion > 1.3 > 0.4 > fits[1].dispersion
    assert jg.overdispersion_test(fits[0], X, Y).pvalues < 0.01
    assert jg.overdispersion_test(fits[1], X, under, alternative="less").pvalues < 1e-9
    with pytest.raises(ValueError, match="not those of the fit"):
        jg.overdispersion_test(fits[0], X, Y, offset=0.2 * X[:, 1])
    assert np.isnan(jg.overdispersion_test(jg.fit(X, Y > 2, jg.Bernoulli()), X, Y > 2).pvalues)
