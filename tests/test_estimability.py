"""What the data determine is reported with its error, and nothing else is."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats
from support import OwnPoisson, exhaustive

import jaxglm as jg

rng = np.random.default_rng(0)
LEVEL, X1 = np.arange(90) % 3, rng.normal(size=90)
COUNTS = rng.poisson(np.exp(1.5 + 0.3 * X1)).astype(float)
# An intercept beside every level, a column that is the sum of two others, and an empty one.
REDUNDANT = np.c_[np.ones(90), X1, np.eye(3)[LEVEL], 1e3 * (X1 + (LEVEL == 1)), np.zeros(90)]
INSIDE = rng.normal(size=(20, 90)) @ REDUNDANT / 30
NULL = linalg.null_space(REDUNDANT / [1, 1, 1, 1, 1, 1e3, 1]).T * [1, 1, 1, 1, 1, 1e3, 1]
OUTSIDE = INSIDE + 0.1 * rng.normal(size=(20, 3)) @ NULL


@pytest.mark.parametrize("report", ["predict", "predict_interval", "marginal_effects"])
def test_what_rests_on_an_empty_cell_is_nan(report):
    d = pd.DataFrame({"a": np.repeat(list("aabbc"), 40), "b": np.repeat(list("uvuvu"), 40)})
    d["y"] = np.random.default_rng(0).poisson(np.repeat([4, 12, 4, 2, 5], 40))
    model = jg.glm("y ~ a * b", d, jg.Poisson())
    assert_allclose(model.predict(d), d.groupby(["a", "b"]).y.transform("mean"), rtol=1e-6)
    if report == "marginal_effects":
        effects = model.marginal_effects()
        assert np.isfinite(effects.loc["a[b]"]).all()
        got = effects.loc[["b[v]", "a[c]"]]
    else:
        got = getattr(model, report)(pd.DataFrame({"a": ["c"], "b": ["v"]}))
    assert np.isnan(np.asarray(got, float)).all(), got


def under_jit(X, y):
    with jax.enable_x64(True):
        return jax.device_get(jax.jit(lambda y: jg.fit(X, y, jg.Poisson()))(y))


WAYS = {
    "one": lambda X, y: jg.fit(X, y, jg.Poisson()),
    "batch": lambda X, y: jg.fit_many(X, np.stack([y + 1, y]), jg.Poisson())[1],
    "own": lambda X, y: jg.fit(X, y, OwnPoisson()),
    "sparse": lambda X, y: jg.fit(scipy.sparse.csr_array(X), y, jg.Poisson()),
    "float32": lambda X, y: jg.fit(X, y, jg.Poisson(), dtype="float32"),
    "jit": under_jit,
}


@pytest.mark.parametrize("way", [k if k in ("one", "own") else exhaustive(k) for k in WAYS])
def test_only_the_row_space_is_estimable(way):
    fit, rtol = WAYS[way](REDUNDANT, COUNTS), 1e-3 if way == "float32" else 1e-6
    want = sm.GLM(COUNTS, REDUNDANT[:, :4], sm.families.Poisson()).fit(tol=1e-13)
    right = want.get_prediction(INSIDE[:, :4])
    assert_allclose(fit.predict(REDUNDANT), want.fittedvalues, rtol=rtol)
    assert_allclose(fit.predict(INSIDE), right.predicted_mean, rtol=rtol)
    assert_allclose(fit.predict_interval(INSIDE), right.conf_int(), rtol=rtol)
    joint = want.wald_test(INSIDE[:3, :4], scalar=True)
    assert_allclose(fit.wald(INSIDE[:3]).statistic, joint.statistic, rtol=10 * rtol)
    for method in (fit.predict, fit.linear_predictor, fit.predict_interval):
        assert np.isnan(method(OUTSIDE)).all()
    mixed = fit.wald(np.r_[INSIDE[:2], OUTSIDE[:1]])
    assert np.isnan(mixed.pvalues)
    assert np.isnan([mixed.estimate, mixed.stderr]).tolist() == [[False, False, True]] * 2
    assert_array_equal(np.isnan(fit.cov), fit.aliased | fit.aliased[:, None])


@pytest.mark.exhaustive
def test_a_vector_family_predicts_only_the_row_space():
    labels = COUNTS.astype(int) % 3
    fit = jg.fit(REDUNDANT, labels, jg.Multinomial())
    want = sm.MNLogit(labels, REDUNDANT[:, :4]).fit(disp=0)
    assert_allclose(fit.predict(INSIDE), want.predict(INSIDE[:, :4]), rtol=1e-6)
    assert np.isfinite(fit.predict_interval(INSIDE)).all()
    assert np.isnan(fit.predict(OUTSIDE)).all()
    spread = jg.fit((REDUNDANT, REDUNDANT[:, :2]), COUNTS, jg.NormalMeanVariance())
    assert np.isfinite(spread.predict((INSIDE, INSIDE[:, :2]))).all()
    assert np.isnan(spread.predict((OUTSIDE, INSIDE[:, :2]))).all()


@pytest.fixture
def first_level_empty():
    d = pd.DataFrame({"g": np.repeat(list("abc"), [3, 50, 50])})
    d["y"] = np.random.default_rng(0).poisson(np.repeat([0, 3, 5], [3, 50, 50]))
    return jg.glm("y ~ g", d, jg.Poisson()), d.groupby("g").y.sum()


def test_a_first_level_without_events_leaves_the_contrast_of_the_others(first_level_empty):
    model, total = first_level_empty
    got = model.wald("g[T.b] = g[T.c]").stderr
    assert_allclose(got, np.sqrt(1 / total.b + 1 / total.c), rtol=1e-5)
    lost = model.wald("g[T.b] = 0")
    assert np.isnan([*lost.estimate, *lost.stderr, lost.pvalues]).all()


def test_a_first_level_without_events_leaves_the_intervals_of_the_others(first_level_empty):
    model, total = first_level_empty
    got = model.predict_interval(pd.DataFrame({"g": ["c", "a"]}))
    right = total.c / 50 * np.exp(stats.norm.ppf([0.025, 0.975]) / np.sqrt(total.c))
    assert_allclose(got[["low", "high"]].iloc[0], right, rtol=1e-5)
    assert_allclose(got.iloc[1], [0, np.nan, np.nan], atol=1e-12)


@pytest.mark.parametrize("family", [jg.Poisson(), OwnPoisson()], ids=["built-in", "own"])
def test_marginal_effects_beside_a_level_without_events(family):
    d = pd.DataFrame({"y": COUNTS * (LEVEL > 0), "x": X1, "g": np.array(list("abc"))[LEVEL]})
    got = jg.glm("y ~ x + g", d, family).marginal_effects()
    rest = sm.GLM.from_formula("y ~ x + g", d[LEVEL > 0], family=sm.families.Poisson())
    want = rest.fit(tol=1e-13).get_margeff()
    right = np.array([want.margeff[-1], want.margeff_se[-1]]) * 2 / 3
    assert_allclose(got.loc["x", ["effect", "stderr"]], right, rtol=1e-6)
    assert got.effect["g[b]"] > 1
    assert np.isnan(got.stderr["g[b]"])


@pytest.mark.exhaustive
def test_a_row_between_separated_classes_has_no_prediction():
    X = np.c_[np.ones(6), np.arange(6.0)]
    fit = jg.fit(X, [0, 0, 0, 1, 1, 1], jg.Bernoulli())
    middle = -fit.coef[0] / fit.coef[1]
    assert_allclose(fit.predict([[1, -3], [1, middle], [1, 9]]), [0, np.nan, 1], atol=1e-12)


@pytest.mark.exhaustive
def test_a_class_missing_from_the_first_level_leaves_the_other_intervals():
    labels = np.where(LEVEL == 0, COUNTS % 2, COUNTS % 3).astype(int)
    X = np.c_[np.ones(90), LEVEL == 1, LEVEL == 2]
    ends = jg.fit(X, labels, jg.Multinomial()).predict_interval(X[:3])
    counts = np.array(pd.crosstab(LEVEL, labels), float)
    counts[0, 2] = np.nan
    half = stats.norm.ppf([0.025, 0.975]) * np.sqrt(1 / counts + 1 / (30 - counts))[..., None]
    right = stats.logistic.cdf(np.log(counts / (30 - counts))[..., None] + half)
    assert_allclose(ends, right, rtol=1e-6)


def test_a_first_level_of_one_row_leaves_the_robust_contrast_of_the_others():
    X = np.c_[np.ones(90), X1, np.arange(90) % 2 == 1, np.arange(90) % 2 == 0]
    X[0, 3] = 0
    fit = jg.fit(X, COUNTS, jg.Poisson(), cov="HC3")
    want = jg.fit(X[1:, :3], COUNTS[1:], jg.Poisson(), cov="HC3")
    assert np.isnan(fit.stderr).tolist() == [True, False, True, True]
    assert_allclose(fit.wald([0, 0, 1, -1]).stderr, want.stderr[2])


def test_a_bootstrap_keeps_a_slope_whose_refits_lose_other_columns():
    rng, group = np.random.default_rng(0), np.arange(200) // 10
    x = rng.normal(size=200)
    X, y = np.c_[x, np.eye(20)[group]], x + rng.normal(size=200)
    draws = np.arange(200).reshape(20, 10)[rng.integers(20, size=(1000, 20))].reshape(1000, 200)
    right = np.std([np.linalg.lstsq(X[rows], y[rows], rcond=None)[0][0] for rows in draws])
    got = jg.bootstrap(X, y, jg.Normal(), replicates=400, cluster=group).stderr[0]
    assert_allclose(got, right, rtol=0.2)

    # Without the first cluster, the intercept and the other levels mean something else.
    X[:, 1] = 1
    coef = jg.bootstrap(X, y, jg.Normal(), replicates=400, cluster=group).coef
    assert np.isfinite(coef[:, 0]).all()
    gone = np.isnan(coef[:, 1])
    assert 0.25 < gone.mean() < 0.45
    assert np.isnan(coef[gone, 1:]).all()
