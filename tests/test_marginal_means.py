"""The reports of a formula's model, against R: see cases/generate-reports.R."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from support import ROOT, draw

import jaxglm as jg

GIVEN = json.loads((ROOT / "tests/cases/reports.json").read_text())
DF, R = pd.DataFrame(GIVEN["data"]), {k: np.array(v) for k, v in GIVEN["answers"].items()}
COUNTS = "count ~ g * h + log(x)"
MEANS, PAIRS = ["mean", "stderr", "low", "high"], ["estimate", "stderr", "pvalue", "low", "high"]


def test_marginal_means_and_contrasts_of_counts():
    model = jg.glm(COUNTS, DF, jg.Poisson())
    means = model.marginal_means("g", by="h")
    assert means.index[1] == ("u", "b")
    assert_allclose(means[MEANS], R["count_means"], rtol=1e-6)
    assert_allclose(model.pairwise("g", by="h")[PAIRS], R["count_pairs"], rtol=1e-4, atol=1e-5)
    assert_allclose(model.pairwise("g", adjust="holm")[PAIRS], R["count_holm"], rtol=1e-6)
    ratios = model.pairwise("g", by="h", exponentiate=True)
    assert_allclose(ratios.estimate["u", "a", "b"], means["mean"].iloc[0] / means["mean"].iloc[1])


def test_marginal_means_by_t_and_at_a_value():
    model = jg.glm("size ~ g * x + h", DF, jg.Normal())
    assert_allclose(model.marginal_means("g", at={"x": 2})[MEANS], R["size_means"], rtol=1e-6)
    assert_allclose(model.pairwise("g")[PAIRS], R["size_pairs"], rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="no factor"):
        model.marginal_means("x")
    with pytest.raises(ValueError, match="no variable 'k'"):
        model.pairwise("k")


def test_a_mean_over_an_empty_cell_is_not_estimable():
    model = jg.glm(COUNTS, DF[(DF.g != "d") | (DF.h == "u")], jg.Poisson())
    assert model.marginal_means("g")["mean"].isna().tolist() == [False] * 3 + [True]
    pairs = model.pairwise("g").dropna()
    assert len(pairs) == 3
    assert_allclose(pairs.pvalue, stats.studentized_range.sf(abs(pairs.statistic) * 2**0.5, 3, 1e9))


def test_an_exposure_is_at_its_geometric_mean_unless_rates_are_asked_for():
    model = jg.glm("count ~ g", DF, jg.Poisson(), exposure="x")
    rates = DF.groupby("g")["count"].sum() / DF.groupby("g").x.sum()
    assert_allclose(model.marginal_means("g", offset=0)["mean"], rates)
    assert_allclose(model.marginal_means("g")["mean"], rates * stats.gmean(DF.x))


def test_the_reports_of_an_ordinal_model():
    model = jg.glm("grade ~ g + x", DF, jg.Ordinal())
    assert_allclose(np.r_[model.stderr, model.thresholds_stderr], R["grade_errors"], rtol=1e-4)
    assert_allclose(model.predict(DF[:3]), R["grade_shares"], rtol=1e-5)
    assert_allclose(model.pairwise("g")[PAIRS], R["grade_pairs"], rtol=1e-3, atol=1e-4)


def test_two_way_clusters():
    model = jg.glm(COUNTS, DF, jg.Poisson(), cluster=["firm", "year"])
    known = np.diag(R["two_way"]) > 0
    assert_allclose(model.stderr[known], np.diag(R["two_way"])[known] ** 0.5, rtol=1e-6)
    assert model.stderr[~known].isna().all()
    X, y, ids = model._frame.X, DF["count"].to_numpy(), (DF.firm, DF.year.astype(str))
    fits = jg.fit_many(X, np.stack([y, y]), jg.Poisson(), cluster=ids, cov="CR0")
    jitted = jax.jit(lambda y: jg.fit(X, y, jg.Poisson(), cluster=ids, cov="CR0"))(y)
    streamed = jg.fit(sparse.csr_array(X), y, jg.Poisson(), cluster=ids, cov="CR0")
    want = np.where(np.diag(R["two_way_plain"]) > 0, np.diag(R["two_way_plain"]), np.nan) ** 0.5
    for fit, rtol in (fits[1], 1e-6), (streamed, 1e-6), (jitted, 5e-3):
        assert_allclose(fit.stderr, want, rtol=rtol)
    with pytest.raises(ValueError, match="CR2 is for one clustering"):
        jg.fit(X, y, jg.Poisson(), cluster=ids, cov="CR2")
    with pytest.raises(ValueError, match="Two-way clusters"):
        jg.fit(X, y, jg.Poisson(), cluster=(DF.firm, DF.year[1:]))


def test_ratios_the_aic_of_each_drop_and_chosen_effects():
    model = jg.glm(COUNTS, DF, jg.Poisson())
    assert_allclose(sorted(model.anova("drop").aic), sorted(R["drop_aic"]))
    ratios = model.to_frame(exponentiate=True)
    assert_allclose(
        ratios[["coef", "low", "high"]], np.exp(model.to_frame()[["coef", "low", "high"]])
    )
    assert_allclose(ratios.pvalue, model.pvalues)
    assert f"{ratios.coef.iloc[0]:.3f}" in str(model.summary(exponentiate=True))
    assert model.marginal_effects(variables="x").equals(model.marginal_effects().loc[["x"]])


def test_alpha_has_an_error_and_a_test_on_its_boundary():
    model = jg.glm(COUNTS, DF, jg.NegativeBinomial(method="ml"))
    # MASS holds the coefficients fixed, which moves the error a little.
    assert_allclose([model.family.alpha, model.alpha_stderr], R["alpha"], rtol=2e-3)
    assert f"stderr {model.alpha_stderr:.3f}" in str(model.summary())
    test = jg.lr_test(model, jg.glm(COUNTS, DF, jg.Poisson()))
    assert_allclose(test.pvalues, R["against_poisson"], rtol=1e-6)


@pytest.mark.parametrize("method", ["ml", pytest.param("cox_reid", marks=pytest.mark.exhaustive)])
def test_poisson_counts_are_rejected_at_about_the_level(method):
    X, Y = draw("counts", n=100, models=2000)
    fits = jg.fit_many(X, Y, jg.NegativeBinomial(method=method))
    p = jg.lr_test(fits, jg.fit_many(X, Y, jg.Poisson())).pvalues
    assert 0.02 < np.mean(p < 0.05) < 0.06 and np.all(p[fits.family.alpha == 0] == 1)
    assert np.array_equal(np.isnan(jg.alpha_stderr(fits, X, Y)), fits.family.alpha == 0)


def test_a_firth_summary_has_the_penalised_tests():
    data = pd.DataFrame({"y": [0, 0, 0, 0, 0, 1, 1, 1, 1, 1], "x": np.arange(10.0)})
    model = jg.glm("y ~ x", data, jg.Bernoulli(), penalty=jg.Firth())
    p = jg.firth_test(model.fit, np.c_[np.ones(10), data.x], data.y).pvalues[1]
    assert p < 0.01 < model.pvalues["x"] and model.summary().table[2][4] == f"{p:.3f}"


@pytest.mark.parametrize(
    ("formula", "ours"),
    [
        ("cbind(count, firm) ~ x", r"successes \+ failures"),
        ("count ~ factor(g)", r"C\(\.\.\.\)"),
        ("count ~ as.factor(firm)", r"C\(\.\.\.\)"),
        ("count ~ x^2", r"I\(x \*\* 2\)"),
        ("count ~ ifelse(x > 1, 1, 0)", "np.where"),
        ("count ~ ns(x, df=3)", "cr"),
        ("count ~ relevel(g, ref='b')", "contr.treatment"),
    ],
)
def test_rs_spellings_are_told_ours(formula, ours):
    with pytest.raises(ValueError, match=ours):
        jg.glm(formula, DF, jg.Poisson())


def test_the_spellings_that_are_advised_work():
    formula = "count ~ cr(x, df=3, constraints='center') + C(g, contr.treatment('b'))"
    model = jg.glm(formula + " + np.where(firm > 5, 1, 0)", DF, jg.Poisson())
    assert model.converged and model.df_model == 8


def test_a_regressor_takes_an_offset():
    X, y, offset = DF[["size"]].to_numpy(), DF["count"], np.log(DF.x)
    regressor = jg.GLMRegressor(jg.Poisson()).fit(X, y, offset=offset)
    model = jg.glm("count ~ size", DF, jg.Poisson(), exposure="x")
    assert_allclose(regressor.predict(X, offset), model.predict())
    assert_allclose(regressor.score(X, y, offset=offset), 1 - model.deviance / model.null_deviance)
    with pytest.raises(ValueError, match="fitted with an offset"):
        regressor.predict(X)
