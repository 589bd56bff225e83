"""Tests, intervals, residuals and influence on arrays."""

import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats
from statsmodels.multivariate.manova import MANOVA
from statsmodels.stats.multitest import multipletests
from support import OwnPoisson, assert_same, draw, exhaustive, slope_of

import jaxglm as jg
from jaxglm.numerics.tails import log_upper_tail

X, COUNTS = draw("counts", p=4)
_, SIZES = draw("positive", p=4)
_, BINARY = draw("binary", p=4)
W, OFFSET = 1.0 + np.arange(60) % 3, 0.2 * np.cos(np.arange(60))
ROWS = {"weights": W, "offset": OFFSET}
MODELS = {
    "poisson": (jg.Poisson(), sm.families.Poisson(), COUNTS),
    "gamma": (jg.Gamma(), sm.families.Gamma(sm.families.links.Log()), SIZES),
}
both = pytest.mark.parametrize("name", MODELS)


def fits(name, design=X):
    ours, theirs, y = MODELS[name]
    want = sm.GLM(y, design, theirs, offset=OFFSET, var_weights=W).fit(
        tol=1e-14, tol_criterion="params"
    )
    return jg.fit(design, y, ours, **ROWS), want, y


def test_chi_square_and_f_tails_match_mpmath(x64):
    grid = np.meshgrid([1e-9, 0.03, 0.9, 1.1, 7, 3e3], [1, 2, 5.5, 900], [1, 4.5, 60, 1e5])
    x, a, b = (values.ravel() for values in grid)
    with mpmath.workdps(30):
        chi = [
            mpmath.log(mpmath.gammainc(d / 2, s * d / 2, regularized=True))
            for s, d in zip(x, a, strict=True)
        ]
    np.testing.assert_allclose(
        log_upper_tail(x * a, a, None), np.array(chi, float), rtol=1e-9, atol=1e-13
    )
    want = stats.f.logsf(x, a, b)
    kept = want > -600
    np.testing.assert_allclose(log_upper_tail(x, a, b)[kept], want[kept], rtol=1e-8, atol=1e-13)


@both
def test_residuals_and_influence_match_statsmodels(name):
    fit, want, y = fits(name)
    for kind in ("response", "pearson", "deviance"):
        np.testing.assert_allclose(
            jg.residuals(fit, X, y, kind, **ROWS), getattr(want, f"resid_{kind}"), rtol=1e-7
        )
    np.testing.assert_allclose(
        jg.residuals(fit, X, y, "working", **ROWS), y / want.mu - 1, rtol=1e-7
    )
    found, hat = jg.influence(fit, X, y, **ROWS), want.get_hat_matrix_diag(observed=False)
    np.testing.assert_allclose(found.leverage, hat, rtol=1e-7)
    cook = want.resid_pearson**2 * hat / (1 - hat) ** 2 / (4 * want.scale)
    np.testing.assert_allclose(found.cooks_distance, cook, rtol=1e-6)
    with pytest.raises(ValueError, match="not those of the fit"):
        jg.residuals(fit, X, y, "response", offset=OFFSET)


def test_leverages_past_32768_rows_in_a_batch():
    design, Y = draw("counts", n=32_769, models=2)
    found = jg.fit_many(design, Y, jg.Poisson())
    want = [
        np.sum(np.linalg.qr(design * np.sqrt(m)[:, None])[0] ** 2, axis=1)
        for m in found.predict(design)
    ]
    np.testing.assert_allclose(jg.influence(found, design, Y).leverage, want, rtol=1e-9)


def test_a_row_fitted_exactly_has_no_distance_and_spoils_only_its_own_error():
    design = np.c_[X, np.arange(60) == 0]
    fit = jg.fit(design, COUNTS, jg.Poisson(), cov="HC3")
    want = jg.fit(X[1:], COUNTS[1:], jg.Poisson(), cov="HC3")
    np.testing.assert_allclose(fit.stderr, np.r_[want.stderr, np.nan])
    found = jg.influence(fit, design, COUNTS)
    assert np.isclose(found.leverage[0], 1)
    assert np.isnan(found.cooks_distance).tolist() == [True] + [False] * 59


@pytest.mark.parametrize(
    ("family", "y", "law"),
    [
        (jg.Gamma(), SIZES, lambda m, phi: stats.gamma(1 / phi, scale=m * phi)),
        exhaustive(
            jg.InverseGaussian(), SIZES**3, lambda m, phi: stats.invgauss(m * phi, scale=1 / phi)
        ),
        exhaustive(jg.Poisson(), COUNTS, lambda m, phi: stats.poisson(m)),
        (jg.NegativeBinomial(0.3), COUNTS, lambda m, phi: stats.nbinom(1 / 0.3, 1 / (1 + 0.3 * m))),
        exhaustive(jg.Bernoulli(), BINARY, lambda m, phi: stats.bernoulli(m)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_quantile_residuals_match_scipy(family, y, law):
    fit = jg.fit(X, y, family)
    u, law = (
        stats.norm.cdf(jg.residuals(fit, X, y, "quantile")),
        law(fit.predict(X), fit.dispersion),
    )
    if family.has_dispersion:
        np.testing.assert_allclose(u, law.cdf(y), rtol=1e-6)
    else:
        place = (u - law.cdf(y - 1)) / law.pmf(y)
        assert 0 < place.min() < place.max() < 1
        assert stats.kstest(place, "uniform").pvalue > 0.01


@pytest.mark.exhaustive
def test_tweedie_quantile_residuals():
    family = jg.Tweedie(1.5)
    y = family.sample(0, family.natural(1.0), 60, dispersion=1.5)
    fit = jg.fit(X, y, family, dispersion=1.5)
    mean, j = fit.predict(X), np.arange(1, 60)[:, None]
    rate, scale = np.sqrt(mean) / 0.75, 0.75 * np.sqrt(mean)
    want = np.exp(-rate) + np.sum(
        stats.poisson.pmf(j, rate) * stats.gamma.cdf(y, j, scale=scale), 0
    )
    u = stats.norm.cdf(jg.residuals(fit, X, y, "quantile"))
    np.testing.assert_allclose(u[y > 0], want[y > 0], rtol=1e-6)
    assert np.all(u[y == 0] < want[y == 0])


@both
@pytest.mark.filterwarnings("ignore:score test has not been verified")
def test_wald_score_and_lr_tests_match_statsmodels(name):
    (fit, want, y), (null, small, _) = fits(name), fits(name, X[:, :2])
    L, scaled = np.array([[0, 0, 1, 0], [0, 0, 1, -1.0]]), name == "gamma"
    wald = want.wald_test((L, [0.1, 0]), use_f=scaled, scalar=True)
    for test in (fit.wald(L, [0.1, 0]), fit.wald(np.r_[L, L[:1] * 2], [0.1, 0, 0.2])):
        np.testing.assert_allclose(
            [test.statistic, test.pvalues, test.df], [wald.statistic, wald.pvalue, 2], rtol=1e-6
        )
    assert np.isnan(fit.wald(np.r_[L, L[:1]], [0.1, 0, 0.3]).pvalues)
    one = fit.wald([0, 1, 0, 0])
    np.testing.assert_allclose(
        [one.estimate, one.stderr, one.pvalues], [fit.coef[1], fit.stderr[1], fit.pvalues[1]]
    )

    score, theirs = (
        jg.score_test(null, X[:, :2], y, X[:, 2:], **ROWS),
        small.score_test(X[:, 2:], observed=False),
    )
    np.testing.assert_allclose([score.statistic, score.pvalues], np.ravel(theirs[:2]), rtol=1e-6)
    drop = (small.deviance - want.deviance) / want.scale
    p = stats.f.sf(drop / 2, 2, 56) if scaled else stats.chi2.sf(drop, 2)
    np.testing.assert_allclose(jg.lr_test(fit, null).pvalues, p, rtol=1e-6)


def test_lr_test_of_vector_families():
    Y = np.c_[SIZES, COUNTS, BINARY]
    test = jg.lr_test(*(jg.fit(a, Y, jg.MultivariateNormal()) for a in (X, X[:, :2])))
    want = MANOVA(Y, X).mv_test([("h", np.eye(4)[2:])]).results["h"]["stat"].iloc[0]
    np.testing.assert_allclose([test.statistic, test.pvalues], [want["F Value"], want["Pr > F"]])


def test_lr_test_of_a_separated_fit_and_of_wrong_pairs():
    group = np.arange(60) < 9
    y, family = COUNTS * ~group, jg.Poisson()
    full, null = jg.fit(np.c_[X, group], y, family), jg.fit(X, y, family)
    want = null.deviance - jg.fit(X[9:], y[9:], family).deviance
    np.testing.assert_allclose(jg.lr_test(full, null).log_pvalues, stats.chi2.logsf(want, 1))
    for first, second, message in [
        (null, full, "comes first"),
        (full, jg.fit(X[1:], y[1:], family), "same rows"),
        (full, jg.fit(X, COUNTS, family), "same rows"),
        (null, jg.fit(np.c_[X[:, 0], group], y, family), "reduced one fits better"),
        (full, jg.fit(X, y, jg.NegativeBinomial(0.3)), "differ in their family"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.lr_test(first, second)


def profile_by_statsmodels(design, y, family, column, bracket, rise, **options):
    rest = np.delete(design, column, 1)
    offset = options.pop("offset", 0)

    def deviance(b):
        return (
            sm.GLM(y, rest, family, offset=offset + b * design[:, column], **options)
            .fit(tol=1e-13)
            .deviance
        )

    return optimize.brentq(lambda b: deviance(b) - rise, *bracket, xtol=1e-11)


@pytest.mark.parametrize("name", ["poisson", exhaustive("gamma")])
def test_profile_intervals(name):
    fit, want, y = fits(name)
    cut = stats.t.ppf(0.95, 56) if name == "gamma" else stats.norm.ppf(0.95)
    rise, b = want.deviance + want.scale * cut**2, fit.coef[2]
    ends = [
        profile_by_statsmodels(X, y, want.family, 2, (b, b + s), rise, offset=OFFSET, var_weights=W)
        for s in (-1, 1)
    ]
    np.testing.assert_allclose(jg.profile_interval(fit, X, y, 0.9, **ROWS)[2], ends, rtol=1e-6)


def test_a_diverging_coefficient_has_one_finite_bound():
    design = np.c_[X[:, :3], np.arange(60) < 4]
    y = COUNTS * (1 - design[:, 3])
    fit = jg.fit(design, y, jg.Poisson())
    rise = fit.deviance + stats.chi2.ppf(0.95, 1)
    want = profile_by_statsmodels(design, y, sm.families.Poisson(), 3, (-10, 0), rise)
    found = jg.profile_interval(fit, design, y)
    np.testing.assert_allclose(found[3], [-np.inf, want], rtol=1e-6)
    assert np.isfinite(found[:3]).all()


@pytest.mark.exhaustive
def test_inference_is_batched_jitted_and_differentiable(x64):
    def numbers(X, y):
        fit = jg.fit(X, y, jg.Poisson(), cluster=jnp.arange(60) % 7 + 0 * y)
        null = jg.fit(X[:, :2], y, jg.Poisson())
        tests = [
            jg.lr_test(jg.fit(X, y, jg.Poisson()), null),
            fit.wald(np.eye(4)[2:]),
            jg.score_test(null, X[:, :2], y, X[:, 2:]),
        ]
        rows = [
            jg.influence(fit, X, y).cooks_distance,
            jg.residuals(fit, X, y),
            fit.predict_interval(X)[:, 0],
        ]
        ends = jg.profile_interval(fit, X, y, columns=[1])[0]
        return jnp.array([*(t.log_pvalues for t in tests), *(r[0] for r in rows), *ends])

    direction = np.random.default_rng(0).normal(size=X.shape)
    Y = np.stack([COUNTS, COUNTS[::-1]])
    run = jax.jit(
        lambda t: jax.jvp(
            lambda t: jax.vmap(numbers, (None, 0))(X + t * direction, Y), (t,), (1.0,)
        )
    )
    np.testing.assert_allclose(run(0.0)[1], slope_of(lambda t: run(t)[0]), rtol=2e-4, atol=1e-6)


@pytest.mark.exhaustive
def test_a_batch_has_each_members_diagnostics():
    Y = np.stack([COUNTS, -COUNTS, COUNTS[::-1]])
    families, family = jg.NegativeBinomial([0.1, 0.2, 0.3]), jg.NegativeBinomial(0.3)
    full, one = jg.fit_many(X, Y, families, cluster=W), jg.fit(X, Y[2], family, cluster=W)
    batches = (jg.fit_many(a, Y, families) for a in (X, X[:, :2]))
    singles = (jg.fit(a, Y[2], family) for a in (X, X[:, :2]))
    assert_same(full[2], one)
    for many, single in [
        (jg.residuals(full, X, Y), jg.residuals(one, X, Y[2])),
        (full.wald([0, 1, 1, 0]).pvalues, one.wald([0, 1, 1, 0]).pvalues),
        (jg.lr_test(*batches).pvalues, jg.lr_test(*singles).pvalues),
        (full.predict_interval(X), one.predict_interval(X)),
    ]:
        np.testing.assert_allclose(many[2], single, rtol=1e-8)
        assert np.isnan(many[1]).all()
    # Three clusters cannot give four coefficients a covariance of full rank.
    assert np.isnan(one.wald(np.eye(4)).pvalues)


@pytest.mark.parametrize("batch", ["with an all-zero gene", "moderated"])
def test_a_batch_has_diagnostics_for_the_rows_it_was_fitted_to(batch):
    rng = np.random.default_rng(0)
    X, offset = np.c_[np.ones(4000), rng.random(4000) < 0.3], rng.normal(0, 0.5, 4000)
    Y = rng.negative_binomial(2, 2 / (2 + np.exp(offset)), (50, 4000))
    Y[0] *= batch == "moderated"
    fits = jg.fit_many(X, Y, jg.NegativeBinomial(), offset=offset)
    fits = jg.moderate(fits) if batch == "moderated" else fits
    mu, alpha = np.exp(fits.coef[1:] @ X.T + offset), fits.family.alpha[1:, None]
    got, right = jg.residuals(fits, X, Y, "pearson", offset=offset), Y[1:] - mu
    np.testing.assert_allclose(got[1:], right / np.sqrt(mu + alpha * mu**2), rtol=1e-4, atol=1e-8)
    weighted = np.sqrt(mu / (1 + alpha * mu))[..., None] * X
    got, right = jg.influence(fits, X, Y, offset=offset), np.linalg.qr(weighted)[0] ** 2
    np.testing.assert_allclose(got.leverage[1:], right.sum(axis=-1), rtol=1e-4, atol=1e-8)
    with pytest.raises(ValueError, match="not those of the fit"):
        jg.residuals(fits, X, Y, "pearson", offset=0 * offset)


@pytest.mark.parametrize("options", [{"cov": "HC0"}, exhaustive({"cluster": np.arange(400) % 8})])
def test_no_interval_or_test_falls_back_from_a_robust_covariance(options):
    rng = np.random.default_rng(0)
    design, y = np.c_[np.ones(400), rng.normal(size=400)], rng.negative_binomial(0.5, 0.05, 400)
    fit, naive = jg.fit(design, y, jg.Poisson(), **options), jg.fit(design, y, jg.Poisson())
    widths = np.ptp(jg.profile_interval(fit, design, y), axis=1)
    np.testing.assert_allclose(widths, np.ptp(fit.conf_int(), axis=1), rtol=0.01)
    assert np.all(widths > 3 * np.ptp(naive.conf_int(), axis=1))
    small = jg.fit(design[:, :1], y, jg.Poisson(), **options)
    for test in (
        lambda: jg.lr_test(fit, small),
        lambda: jg.lr_test(naive, small),
        lambda: jg.score_test(small, design[:, :1], y, design[:, 1]),
    ):
        with pytest.raises(ValueError, match="robust covariance"):
            test()


def test_a_constant_response_is_associated_with_nothing():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(100), np.arange(100) % 2, rng.normal(size=100)])
    Y = rng.uniform(1, 10, (500, 1)) * np.ones(100)  # such as a detection floor
    assert np.isnan(jg.fit_many(design, Y, jg.Normal()).pvalues).all()
    assert np.isnan([jg.fit(design, y, jg.Normal()).pvalues for y in Y[:50]]).all()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (jg.Normal(), {}),
        (jg.Gamma(), {}),
        (jg.Poisson(), {"cov": "HC0"}),
        exhaustive(jg.Normal(), {"dtype": "float32"}),
        exhaustive(jg.Normal(), {"cluster": np.arange(60) % 9}),
        exhaustive(OwnPoisson(), {"dispersion": "pearson"}),
    ],
)
def test_a_fit_that_is_exact_to_rounding_has_no_test(family, options):
    rng, design = np.random.default_rng(0), X + np.array([0, 0, 30, 0])
    noise = 1e-4 if options.get("dtype") else 1e-11
    for level, slope in zip(
        rng.uniform(1, 3, 20), rng.normal(size=20) * (np.arange(20) % 2), strict=True
    ):
        eta = level + slope * (design[:, 2] - 30) / 4
        y = eta if isinstance(family, jg.Normal) else np.exp(eta)
        fit = jg.fit(design, y, family, **options)
        tests = [fit.wald([0, 1, 0, 0]).pvalues, *fit.pvalues, *fit.conf_int().ravel()]
        assert fit.converged
        assert np.isnan(tests).all()
        noisy = jg.fit(design, y * (1 + noise * rng.normal(size=60)), family, **options)
        assert np.isfinite(noisy.pvalues).all()
    if not options:
        small = jg.fit(design[:, :3], y, family)
        assert np.isnan(jg.lr_test(fit, small).pvalues)
        assert np.isnan(jg.score_test(small, design[:, :3], y, design[:, 3]).pvalues)


@pytest.mark.exhaustive
def test_exact_fits_do_not_move_the_prior_of_a_moderated_batch():
    Y = np.random.default_rng(0).normal(size=(60, 60))
    Y[:10] = np.linspace(0.1, 1, 10)[:, None]
    whole, rest = (jg.moderate(jg.fit_many(X, a, jg.Normal()), False) for a in (Y, Y[10:]))
    np.testing.assert_allclose(whole.pvalues[10:], rest.pvalues)
    assert not np.any(whole.pvalues[:10, 1:] < 0.99)


def test_one_constant_response_among_several_has_no_errors():
    fit = jg.fit(X, np.c_[SIZES, np.full(60, 3.3), COUNTS], jg.MultivariateNormal())
    assert np.isnan(fit.pvalues[:, 1]).all()
    np.testing.assert_allclose(fit.stderr[:, 0], sm.OLS(SIZES, X).fit().bse)


def test_intervals_for_predictions():
    fit, want, _ = fits("poisson")
    np.testing.assert_allclose(
        fit.predict_interval(X, OFFSET), want.get_prediction(X, offset=OFFSET).conf_int(), rtol=1e-7
    )
    normal, ols = jg.fit(X, SIZES, jg.Normal()), sm.OLS(SIZES, X).fit().get_prediction(X)
    np.testing.assert_allclose(
        normal.predict_interval(X, kind="observation", level=0.8), ols.conf_int(True, 0.2)
    )
    # Under the inverse link the interval turns round, and far out it has no upper end.
    inverse = jg.fit(X, SIZES, jg.Gamma(), link="inverse")
    far = np.array([[1, 0, 0, 0], [1, *(-0.98 * inverse.coef[0] / inverse.coef[1],), 0, 0]])
    ends = inverse.predict_interval(far)
    assert np.all((ends[:, 0] < inverse.predict(far)) & (inverse.predict(far) < ends[:, 1]))
    assert np.isinf(ends[:, 1]).tolist() == [False, True]


def test_sandwiches_of_a_multinomial():
    labels = COUNTS.astype(int) % 3
    fit = jg.fit(X, labels, jg.Multinomial(), cov="HC0")
    np.testing.assert_allclose(
        fit.stderr, sm.MNLogit(labels, X).fit(disp=0, cov_type="HC0").bse, rtol=1e-6
    )
    np.testing.assert_allclose(
        jg.residuals(fit, X, labels, "response"), np.eye(3)[labels] - fit.predict(X)
    )
    ends = fit.predict_interval(X)
    assert np.all((ends[..., 0] > 0) & (ends[..., 0] < fit.predict(X)) & (ends[..., 1] < 1))


@pytest.mark.parametrize(
    ("ours", "theirs"), [("BH", "fdr_bh"), ("BY", "fdr_by"), ("holm",) * 2, ("bonferroni",) * 2]
)
def test_adjusted_pvalues(ours, theirs):
    p = np.r_[np.random.default_rng(0).random(30) ** 4, 0.01, 0.01, 1, 0]
    got = jg.adjust_pvalues(np.r_[np.nan, p], ours)
    np.testing.assert_allclose(got, np.r_[np.nan, multipletests(p, method=theirs)[1]])


def test_a_fit_survives_pickling():
    fit = jg.fit(X, COUNTS, jg.NegativeBinomial(0.3), penalty=jg.Ridge(0.1))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X), fit.predict(X))
