"""Ordinal, zero-inflated and hurdle models. `test_cases.py` holds their answers from R."""

import pickle

import campaign_models
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import OwnPoisson, OwnPoissonWithMeasure, exhaustive, slope_of

import jaxglm as jg

rng = np.random.default_rng(0)
N = 200
x, z = rng.normal(size=N), rng.random(N) < 0.4
X, X1, Z = np.c_[x, z], np.c_[np.ones(N), x, z], np.c_[np.ones(N), z]
GRADES = np.digitize(x + z + rng.logistic(size=(6, N)), [-1, 0.5, 2])
MIXED = rng.poisson(np.exp(1 + x / 2) * rng.gamma(4, 0.25, (6, N)))
COUNTS = MIXED * (rng.logistic(size=(6, N)) > z - 1)
NAMES = ["low", "middle", "high", "top"]
DF = pd.DataFrame({"x": x, "z": z, "y": COUNTS[0], "years": rng.uniform(1, 2, N)})
DF["grade"] = pd.Categorical.from_codes(GRADES[0], NAMES, ordered=True)
ZIP = jg.ZeroInflated(jg.Poisson())
MODELS = {
    "ordinal": (jg.Ordinal(4), X, GRADES),
    "inflated": (ZIP, (X1, Z), COUNTS),
    "hurdle": (jg.Hurdle(jg.Poisson()), (X1, Z), COUNTS),
    "inflated nb": (jg.ZeroInflated(jg.NegativeBinomial()), (X1, Z), COUNTS),
}
EVERY = ["ordinal", "inflated", exhaustive("hurdle")]


def flat(values):
    return jnp.concatenate(jax.tree.leaves(values), axis=-1)


@pytest.mark.parametrize("name", EVERY)
def test_a_bad_model_spoils_no_other(name):
    family, X, Y = MODELS[name]
    Y = Y.astype(float)
    Y[1, 7], Y[2, 0] = 1.5, np.nan
    fits, alone = jg.fit_many(X, Y, family), jg.fit(X, Y[3], family)
    assert fits.status.tolist() == [0, 4, 4, 0, 0, 0]
    assert_allclose(flat(fits[3].stderr), flat(alone.stderr), rtol=1e-6)
    assert_allclose(fits.predict(X)[3], alone.predict(X), rtol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(alone)).predict(X), alone.predict(X))
    assert_allclose(alone.log_prob(X, Y[3]).sum(), alone.log_likelihood)
    with pytest.raises(ValueError, match=r"row 7 is 1\.5.*whole number"):
        jg.fit(X, Y[1], family)


@pytest.mark.parametrize("name", [*EVERY, exhaustive("inflated nb")])
def test_gradients_against_differences(name, x64):
    family, X, Y = MODELS[name]
    offset, weights = rng.normal(size=(2, N)) / 3

    def report(t):
        fit = jg.fit(X, Y[0], family, offset=t * offset, weights=1 + t * weights)
        more = fit.thresholds if name == "ordinal" else fit.log_likelihood[None]
        return flat((fit.coef, fit.stderr, more))

    jitted = jax.jit(lambda t: jax.jvp(report, (t,), (1.0,)))
    assert_allclose(jitted(0.0)[1], slope_of(lambda t: jitted(t)[0], 1e-3), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", EVERY)
def test_draws_have_the_fitted_distribution(name):
    family, X, Y = MODELS[name]
    fit = jg.fit(X, Y[0], family)
    draws = fit.sample(0, X, replicates=300)
    for value in range(4):
        share = np.exp(fit.log_prob(X, np.full(N, value))).mean()
        assert np.mean(draws == value) == pytest.approx(share, abs=0.008)
    mean = fit.predict(X) @ np.arange(4) if name == "ordinal" else fit.predict(X)
    assert draws.mean() == pytest.approx(mean.mean(), rel=0.02)


@pytest.mark.parametrize(
    "cell", ["ordinal/probit", *map(exhaustive, ["inflated/poisson", "hurdle/nb"])]
)
def test_a_short_campaign(cell):
    counts, good = campaign_models.run(cell, 1, 500)
    assert good, counts


@pytest.mark.parametrize("name", EVERY)
def test_quantile_residuals_lie_within_each_responses_probability(name):
    family, X, Y = MODELS[name]
    fit, y = jg.fit(X, Y[0], family), Y[0]
    shares = np.exp([fit.log_prob(X, np.full(N, k)) for k in range(y.max() + 1)])
    high = shares.cumsum(axis=0)[y, np.arange(N)]
    place = (high - stats.norm.cdf(jg.residuals(fit, X, y, "quantile"))) / shares[y, np.arange(N)]
    assert place.min() > 0 and place.max() < 1 and stats.kstest(place, "uniform").pvalue > 0.01


# Ordinal


def test_two_classes_are_a_binary_regression():
    y = GRADES[0] > 1
    fit = jg.fit(X, y, jg.Ordinal(), link="cauchit", cov="HC0")
    binary = jg.fit(X1, y, jg.Bernoulli(), link="cauchit")
    assert_allclose(np.r_[-fit.thresholds, fit.coef], binary.coef, rtol=1e-7)
    assert_allclose(fit.linear_predictor(X), X @ fit.coef)
    assert_allclose(fit.deviance, binary.deviance)


def test_a_constant_is_aliased_and_a_far_column_costs_nothing():
    fit, far = (
        jg.fit(X, GRADES[0], jg.Ordinal()),
        jg.fit(X1 + np.r_[0, 2000, 0], GRADES[0], jg.Ordinal()),
    )
    assert far.converged and far.aliased.tolist() == [True, False, False]
    assert_allclose(far.stderr[1:], fit.stderr, rtol=1e-7)
    assert_allclose(far.thresholds, fit.thresholds + 2000 * fit.coef[0], rtol=1e-8)


def test_a_group_in_the_top_class_is_separated_and_the_rest_is_fitted():
    y = np.where(z, 3, GRADES[0])
    fit, rest = jg.fit(X, y, jg.Ordinal()), jg.fit(X[~z, :1], y[~z], jg.Ordinal())
    assert fit.status == jg.Status.SEPARATED and fit.diverging.tolist() == [False, True]
    assert_allclose([fit.stderr[0], fit.deviance], [rest.stderr[0], rest.deviance], rtol=1e-6)
    assert_allclose(fit.thresholds_stderr, rest.thresholds_stderr, rtol=1e-6)
    assert_allclose(fit.predict(X[z])[:, 3], 1)


def test_a_class_that_never_occurs():
    Y = GRADES.copy()
    Y[1][Y[1] == 2], Y[2][Y[2] == 3] = 1, 2
    assert jg.fit_many(X, Y, jg.Ordinal()).status.tolist() == [0, 4, 4, 0, 0, 0]
    with pytest.raises(ValueError, match="class 2 never occurs"):
        jg.fit(X, Y[1], jg.Ordinal())
    with pytest.raises(ValueError, match=r"'high'.*never occurs"):
        jg.glm("grade ~ x", DF[DF.grade != "high"], jg.Ordinal())
    with pytest.raises(ValueError, match="has no order"):
        jg.glm("grade ~ x", DF.astype({"grade": str}), jg.Ordinal())
    with pytest.raises(ValueError, match="must lead to a probability"):
        jg.fit(X, Y[0], jg.Ordinal(), link="log")


def test_an_ordinal_formula():
    model, fit = jg.glm("grade ~ x + z", DF, jg.Ordinal()), jg.fit(X, GRADES[0], jg.Ordinal())
    assert_allclose(model.coef, fit.coef, rtol=1e-7)
    assert model.thresholds.index[0] == "low|middle" and "threshold high|top" in str(
        model.summary()
    )
    below = special.expit(fit.thresholds - (X @ fit.coef)[:, None])
    assert_allclose(model.predict(DF)[NAMES], np.diff(below, prepend=0, append=1), rtol=1e-6)
    slope = slope_of(lambda t: model.predict(DF.assign(x=x + t)).mean())
    assert_allclose(model.marginal_effects(variables="x").effect, slope, rtol=1e-6)
    shares = np.bincount(GRADES[0]) / N
    assert_allclose(model.null_deviance, 2 * N * stats.entropy(shares))
    many = jg.glm("~ x + z", DF, jg.Ordinal(), responses=pd.DataFrame(GRADES.T + 1))
    assert_allclose(many.coef.iloc[0], fit.coef, rtol=1e-6)
    assert_allclose(many.predict(DF)["0"], fit.predict(X), rtol=1e-6)


@pytest.mark.exhaustive
def test_the_tests_of_an_ordinal_fit_agree():
    y, family = GRADES[0], jg.Ordinal()
    full, reduced = jg.fit(X, y, family), jg.fit(X[:, :1], y, family)
    ratio = jg.lr_test(full, reduced).statistic
    assert jg.score_test(reduced, X[:, :1], y, z).statistic == pytest.approx(ratio, rel=0.05)
    assert full.wald([0, 1]).statistic == pytest.approx(ratio, rel=0.05)
    low = jg.profile_interval(full, X, y, columns=1)[0, 0]
    assert_allclose(jg.fit(X[:, :1], y, family, offset=low * z).deviance - full.deviance, 3.841459)
    assert_allclose(jg.influence(full, X, y).leverage.sum(), 5)


@pytest.mark.parametrize(
    "penalty",
    [
        jg.Ridge(1e6, [1, 0]),
        exhaustive(jg.ElasticNet(5, 1, [1, 0])),
        exhaustive(jg.GroupLasso(5, [0, -1])),
    ],
)
def test_no_penalty_reaches_the_thresholds(penalty):
    fit, rest = (
        jg.fit(X, GRADES[0], jg.Ordinal(), penalty=penalty),
        jg.fit(X[:, 1:], GRADES[0], jg.Ordinal()),
    )
    assert fit.converged
    assert_allclose(
        np.r_[fit.coef, fit.thresholds], np.r_[0, rest.coef, rest.thresholds], atol=1e-5
    )


# Zeros


@pytest.mark.parametrize("wrap", [jg.ZeroInflated, exhaustive(jg.Hurdle)])
def test_a_family_from_a_alone(wrap):
    own, known = (
        jg.fit((X1, Z), COUNTS[0], wrap(f)) for f in (OwnPoissonWithMeasure(), jg.Poisson())
    )
    assert own.converged
    assert_allclose(flat((own.coef, own.stderr)), flat((known.coef, known.stderr)), rtol=1e-6)
    assert_allclose(own.log_likelihood, known.log_likelihood)


@pytest.mark.exhaustive
def test_a_family_with_no_base_measure_has_estimates_but_no_likelihood():
    own = jg.fit(X1, COUNTS[0], jg.ZeroInflated(OwnPoisson()))
    assert_allclose(flat(own.coef), flat(jg.fit((X1, X1), COUNTS[0], ZIP).coef), rtol=1e-6)
    assert np.isnan(own.log_likelihood)


@pytest.mark.parametrize("least", [0, 1])
def test_no_excess_of_zeros_is_the_count_model(least):
    y = rng.binomial(4, special.expit(x / 3 - 0.3)) + least
    fit, plain = jg.fit((X1, Z), y, ZIP), jg.fit(X1, y, jg.Poisson())
    assert fit.status == jg.Status.BOUNDARY and "no more zeros" in fit.message
    assert_allclose(np.r_[fit.coef[0], fit.stderr[0]], np.r_[plain.coef, plain.stderr], rtol=1e-6)
    assert_allclose(fit.predict((X1, Z)), plain.predict(X1), rtol=1e-6)
    assert_allclose(fit.log_likelihood, plain.log_likelihood, rtol=1e-9)


def test_float32_certifies_a_weak_zero_part():
    rng = np.random.default_rng(3)
    X = np.c_[np.ones(5000), rng.lognormal(0, 1.3, 5000)]
    y = rng.poisson(2, 5000) * (rng.logistic(size=5000) > -1 - 1.5 * X[:, 1])
    got, want = jax.jit(lambda y: jg.fit(X, y, ZIP))(y), jg.fit(X, y, ZIP)
    assert got.converged
    assert_allclose(
        flat(got.coef) / flat(want.stderr), flat(want.coef) / flat(want.stderr), atol=0.02
    )


def test_a_hurdle_with_no_zeros_says_so():
    fit = jg.fit((X1, Z), MIXED[0] + 1, jg.Hurdle(jg.Poisson()))
    assert fit.status == jg.Status.SEPARATED and "no zeros" in fit.message
    assert np.isfinite(fit.stderr[0]).all() and fit.diverging[1][0]


@pytest.mark.exhaustive
def test_alpha_is_estimated_and_may_be_zero():
    family, narrow = MODELS["inflated nb"][0], rng.binomial(9, 0.5, N) * (COUNTS[0] > 0)
    Y = np.stack([COUNTS[0], narrow])
    fits, poisson = jg.fit_many((X1, Z), Y, family), jg.fit_many((X1, Z), Y, ZIP)
    assert fits.converged.all() and fits.family.family.alpha[1] == 0
    assert_allclose(flat(fits.stderr)[1], flat(poisson.stderr)[1], rtol=1e-6)
    assert jg.lr_test(fits, poisson).pvalues.round(3).tolist() == [0, 1]
    # The error of α is that of the profile's curvature.
    alpha = fits.family.family.alpha[0] + np.r_[-0.002, 0, 0.002]
    profile = jg.fit_many((X1, Z), Y[0], jg.ZeroInflated(jg.NegativeBinomial(alpha))).log_likelihood
    want = [0.002 / np.sqrt(-np.diff(profile, 2)[0]), np.nan]
    assert_allclose(jg.alpha_stderr(fits, (X1, Z), Y), want, rtol=1e-3)


def test_a_formula_with_two_parts_and_an_exposure():
    model = jg.glm("y ~ x + z | z", DF, ZIP, exposure="years")
    count, zero = jg.fit((X1, Z), DF.y, ZIP, offset=np.log(DF.years)).coef
    assert_allclose(model.coef["zero"], zero, rtol=1e-6)
    want = DF.years * np.exp(X1 @ count) * special.expit(-Z @ zero)
    assert_allclose(model.predict(DF), want, rtol=1e-6)
    slope = slope_of(lambda t: model.predict(DF.assign(x=x + t)).mean())
    assert_allclose(model.marginal_effects().effect["x"], slope, rtol=1e-6)
    assert list(jg.glm("y ~ z", DF, ZIP).coef["zero"].index) == ["Intercept", "z"]


def test_what_is_no_family_of_counts_is_refused():
    for family in jg.Gamma(), jg.Binomial(), jg.Poisson, ZIP:
        with pytest.raises(TypeError, match="family of counts"):
            jg.ZeroInflated(family)
