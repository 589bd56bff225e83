"""Formulas, on frames as people have them."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import assert_same, compilations

import jaxglm as jg

N, FORMULA = 150, "y ~ x + region + flag"
rng = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "x": rng.normal(size=N),
        "age": rng.integers(18, 100, N),
        "region": rng.choice(["north", "south", "east"], N),
        "flag": rng.random(N) < 0.4,
        "years": rng.uniform(0.5, 3, N),
        "w": rng.uniform(0.5, 2, N),
        "site": rng.choice(list("abcdefghijkl"), N),
        "share": rng.beta(4, 3, N),
    }
)
DATA["y"] = rng.poisson(DATA.years * np.exp(0.5 + 0.4 * DATA.x + 0.5 * (DATA.region == "south")))


def poisson(formula=FORMULA, data=DATA, **options):
    return jg.glm(formula, data, jg.Poisson(), **options)


def by_statsmodels(formula, family=None, **options):
    family = family or sm.families.Poisson()
    return smf.glm(formula, DATA.astype({"flag": float}), family=family, **options).fit(tol=1e-13)


def test_a_report_matches_statsmodels():
    formula = "y ~ x * region + flag"
    model, want = poisson(formula, exposure="years"), by_statsmodels(formula, exposure=DATA.years)
    table = model.to_frame().loc[want.params.index]
    theirs = np.c_[want.params, want.bse, want.tvalues, want.pvalues, want.conf_int()]
    np.testing.assert_allclose(table.iloc[:, :6], theirs, rtol=1e-6)
    got = [model.null_deviance, model.deviance, model.aic, model.bic]
    np.testing.assert_allclose(got, [want.null_deviance, want.deviance, want.aic, want.bic_llf])
    np.testing.assert_allclose(model.residuals("pearson"), want.resid_pearson, rtol=1e-6)
    hypothesis = "x = 0.3, region[T.north] = region[T.south]"
    np.testing.assert_allclose(
        model.wald(hypothesis).pvalues, want.wald_test(hypothesis, scalar=True).pvalue, rtol=1e-6
    )
    text = str(model.summary())
    for fact in (
        "Poisson, log link",
        "150 used, 0 dropped",
        f"{want.null_deviance:.3f}",
        "AIC, BIC",
    ):
        assert fact in text
    assert max(map(len, text.splitlines())) <= 88


def test_the_null_model_without_an_intercept_is_the_offset():
    mean = DATA.years
    want = sm.families.Poisson().deviance(DATA.y, mean)
    assert np.isclose(poisson("y ~ 0 + x", exposure="years").null_deviance, want)


def test_analysis_of_deviance():
    model = jg.glm("years ~ x + region + x:region + flag", DATA, jg.Normal())
    ols = smf.ols("years ~ x + region + flag + x:region", DATA.astype({"flag": float})).fit()
    deviances = [
        smf.ols(f"years ~ {f}", DATA).fit().ssr
        for f in ("1", "x", "x + region", "x + region + flag")
    ]
    table = model.anova()
    np.testing.assert_allclose(table["deviance"], -np.diff([*deviances, ols.ssr]))
    np.testing.assert_allclose(table["F"], table["deviance"] / [1, 2, 1, 2] / ols.scale)
    dropped = model.anova("drop")
    want = sm.stats.anova_lm(ols, typ=2).loc[["flag", "x:region"]]
    assert dropped.index.tolist() == ["flag", "x:region"]
    np.testing.assert_allclose(dropped[["F", "pvalue"]], want[["F", "PR(>F)"]], rtol=1e-7)


def test_marginal_effects():
    data = DATA.assign(hit=DATA.y > 2, flag=DATA.flag.astype(float))
    got = jg.glm("hit ~ x + flag", DATA.assign(hit=data.hit), jg.Bernoulli()).marginal_effects()
    want = (
        smf.logit("hit ~ x + flag", data.astype({"hit": float})).fit(disp=0).get_margeff(dummy=True)
    )
    np.testing.assert_allclose(
        got[["effect", "stderr"]], np.c_[want.margeff, want.margeff_se], rtol=1e-5
    )
    # Through a square and an interaction, which statsmodels would take as variables of their own.
    model = poisson("y ~ x * region + I(x**2)")
    slope = (
        model.predict(DATA.assign(x=DATA.x + 1e-5)) - model.predict(DATA.assign(x=DATA.x - 1e-5))
    ) / 2e-5
    assert np.isclose(model.marginal_effects().loc["x", "effect"], slope.mean(), rtol=1e-5)


@pytest.mark.parametrize("column", ["y", "x", "region", "flag", "w", "site", "years"])
def test_a_gap_in_any_column_drops_its_row_whatever_the_index(column):
    options = {"weights": "w", "cluster": "site", "exposure": "years"}
    gaps = np.arange(N) % 11 == 3
    data = DATA.convert_dtypes().assign(unused=np.nan)
    data.loc[gaps, column] = pd.NA
    data.index = pd.Index(np.arange(N) % 7)
    model, want = poisson(data=data, **options), poisson(data=DATA[~gaps], **options)
    assert_same(model.fit, want.fit)
    assert "136 used, 14 dropped" in str(model.summary())
    for values in (model.predict(), model.residuals("response")):
        assert values.index.equals(data.index)
        assert values.isna().tolist() == gaps.tolist()
    assert model.predict(data).isna().sum() == 14 * (column in ("x", "region", "flag", "years"))


def test_polars_gives_the_same():
    data = DATA.assign(x=DATA.x.mask(DATA.age < 22), region=DATA.region.mask(DATA.age > 95))
    frame = pl.DataFrame({name: [None if pd.isna(v) else v for v in data[name]] for name in data})
    model = poisson(data=frame, weights="w")
    assert_same(model.fit, poisson(data=data, weights="w").fit)
    np.testing.assert_allclose(model.predict(frame), model.predict(data))
    ordered = frame.with_columns(pl.col("region").cast(pl.Enum(["south", "west", "north", "east"])))
    assert poisson(data=ordered).coef.index[2:4].tolist() == ["region[T.north]", "region[T.east]"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (lambda hit: hit, "hit = True"),
        (lambda hit: hit.astype("boolean"), "hit = True"),
        (lambda hit: hit.map({True: "yes", False: "no"}), "hit = yes"),
        (lambda hit: pd.Categorical(hit.map({True: "a", False: "b"}), ["b", "c", "a"]), "hit = a"),
    ],
)
def test_a_binary_response_models_its_later_level(values, named):
    hit = DATA.y > 2
    model = jg.glm("hit ~ x", DATA.assign(hit=values(hit)), jg.Bernoulli())
    assert_same(model.fit, jg.fit(np.c_[np.ones(N), DATA.x], hit, jg.Bernoulli()))
    assert named in str(model.summary())


def test_binomial_responses_in_each_form():
    data = DATA.assign(n=DATA.y + DATA.age % 4, fails=DATA.age % 4)
    data["p"] = data.y / data.n.clip(1)
    want = jg.fit(np.c_[np.ones(N), data.x], data.p, jg.Binomial(), weights=data.n)
    for formula, options in [
        ("y ~ x", {"trials": "n"}),
        ("p ~ x", {"trials": "n"}),
        ("y + fails ~ x", {}),
    ]:
        assert_same(jg.glm(formula, data, jg.Binomial(), **options).fit, want)


def test_prediction_keeps_the_encoding():
    model = poisson("y ~ bs(x, df=4) + center(age) + region + C(flag)", exposure="years")
    fitted = model.predict()
    turned = DATA.assign(region=pd.Categorical(DATA.region, ["south", "west", "east", "north"]))
    np.testing.assert_allclose(model.predict(turned[turned.columns[::-1]]), fitted)
    np.testing.assert_allclose(model.predict(DATA.iloc[[7]]), fitted.iloc[[7]])
    np.testing.assert_allclose(
        model.predict(DATA.drop(columns="years"), exposure=1), fitted / DATA.years
    )
    assert model.predict(DATA.iloc[:0]).empty
    for frame, message in [
        (DATA.assign(region="west"), "'region' has the level 'west'"),
        (DATA.drop(columns="years"), "fitted with an exposure"),
        (DATA.drop(columns="age"), "uses 'age'"),
        (DATA.assign(age="old"), "'age' held numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(frame)


def test_integer_levels_with_gaps_and_small_integers():
    data = DATA.assign(
        age=DATA.age.astype("int8"), level=(DATA.age % 3).astype("UInt8").mask(DATA.x > 2)
    )
    model = poisson("y ~ I(age**2) + C(level)", data)
    clean = DATA.assign(square=DATA.age**2, level=DATA.age % 3)[DATA.x <= 2]
    assert_same(model.fit, poisson("y ~ square + C(level)", clean).fit)
    assert model.coef.index[-1] == "C(level)[T.2]"
    np.testing.assert_allclose(model.predict(data.astype({"level": float})), model.predict())
    with pytest.raises(ValueError, match="'level' has the level 7"):
        model.predict(data.assign(level=7))


def test_names_of_any_kind_stay_text():
    names = {"x": "âge du père", "region": "<b>$a&b$</b>", "y": "n events", "flag": "scale"}
    data = DATA.rename(columns=names).replace("south", "<script>\x1b[2J")
    model = poisson("`n events` ~ `âge du père` + `<b>$a&b$</b>` + scale", data)
    np.testing.assert_allclose(model.deviance, poisson().deviance)
    page = model.summary()._repr_html_()
    assert "<script>" not in page
    assert "&lt;b&gt;$a&amp;b$&lt;/b&gt;" in page
    assert "\x1b" not in str(model.summary())
    assert poisson("y ~ .", DATA[["y", "x", "years"]], exposure="years").coef.index.tolist() == [
        "Intercept",
        "x",
    ]


def test_a_formula_reads_functions_and_constants_from_its_caller():
    def halve(x):
        return x / 2

    knots = 4  # noqa: F841
    model = jg.glm("y ~ halve(age) + bs(x, df=knots)", DATA, jg.Poisson())
    np.testing.assert_allclose(model.predict(DATA), poisson("y ~ age + bs(x, df=4)").predict())


def test_what_is_refused_is_named():
    big = pd.DataFrame(
        {"y": np.ones(200_000), "id": [f"p{i}" for i in range(200_000)], "k": np.arange(200_000)}
    )
    labelled = DATA.set_axis([f"r{i}" for i in range(N)])
    for call, message in [
        (lambda: poisson("y ~ id", big), "id would expand to about 200,000 columns"),
        (lambda: poisson("y ~ C(k // 2)", big), "100,000 columns"),
        (lambda: poisson(data=DATA.astype({"x": str})), "'x' is text .* look like numbers"),
        (lambda: poisson("y ~ hight"), "'hight', which is not a column"),
        (lambda: poisson("y ~ log(x)", labelled), r"log\(x\) is nan in row 'r1'"),
        (
            lambda: poisson(data=labelled.assign(y=np.r_[np.nan, 1, -1, np.ones(N - 3)])),
            "row 'r2' is -1",
        ),
        (lambda: poisson(exposure="x"), "exposure must be above 0"),
        (lambda: poisson("y ~ x + offset(w)"), "as offset="),
        (lambda: poisson(weights=DATA.w[::-1]), "another index"),
        (lambda: poisson("region ~ x"), "must hold numbers"),
        (lambda: poisson(data=DATA[DATA.region == "east"]), "'region' has only the level 'east'"),
        (lambda: jg.glm("region ~ x", DATA, jg.Bernoulli()), "use Multinomial"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_aliased_and_diverging_terms_are_named():
    data = DATA.assign(twice=2 * DATA.x, y=DATA.y * (DATA.region != "south"))
    with pytest.warns(jg.FitWarning, match=r"Diverging: region\[T.south\]"):
        model = poisson("y ~ x + twice + region", data)
    text = str(model.summary())
    assert "left out: twice" in text
    assert "diverges" in text
    assert model.anova()["pvalue"].isna().tolist() == [False, True, False]
    assert np.isfinite(model.influence()["leverage"]).all()


def test_a_gee_from_a_formula():
    model = poisson("y ~ x + region", groups="site", correlation="exchangeable")
    X = np.c_[np.ones(N), DATA.x, DATA.region == "north", DATA.region == "south"]
    want = jg.gee(X, DATA.y, jg.Poisson(), groups=DATA.site, correlation="exchangeable")
    assert_same(model.fit, want)
    assert "exchangeable" in str(model.summary())
    np.testing.assert_allclose(
        model.anova("drop").loc["region", "pvalue"], want.wald(np.eye(4)[2:]).pvalues
    )


def test_a_multinomial_from_a_formula():
    model = jg.glm("region ~ x + age", DATA, jg.Multinomial())
    codes = pd.Categorical(DATA.region).codes
    want = sm.MNLogit(codes, np.c_[np.ones(N), DATA.x, DATA.age]).fit(disp=0)
    np.testing.assert_allclose(model.coef[["north", "south"]], want.params, rtol=1e-6)
    np.testing.assert_allclose(
        model.predict()[["east", "north", "south"]], want.predict(), rtol=1e-6
    )
    np.testing.assert_allclose(model.null_deviance, -2 * want.llnull, rtol=1e-7)
    effects = want.get_margeff()
    np.testing.assert_allclose(
        model.marginal_effects()[["effect", "stderr"]],
        np.c_[effects.margeff.ravel(), effects.margeff_se.ravel()],
        rtol=1e-5,
    )
    assert "south: age" in str(model.summary())


@pytest.mark.exhaustive
def test_a_formula_for_each_predictor():
    model = jg.glm("share ~ x + flag | age", DATA, jg.Beta(), offset="w")
    one = np.ones(N)
    want = jg.fit(
        (np.c_[one, DATA.x, DATA.flag], np.c_[one, DATA.age]),
        DATA.share,
        jg.Beta(),
        offset=np.c_[DATA.w, 0 * one],
    )
    np.testing.assert_allclose(model.coef["precision"], want.coef[1])
    np.testing.assert_allclose(model.predict(DATA), model.predict())
    smaller = jg.glm("share ~ x + flag | 1", DATA, jg.Beta(), offset="w")
    gain = 2 * (model.log_likelihood - smaller.log_likelihood)
    np.testing.assert_allclose(
        [model.anova().loc["precision: age", "chi_square"], jg.lr_test(model, smaller).statistic],
        gain,
    )
    assert "logit, log link" in str(model.summary())
    assert "Residual sd" in str(jg.glm("x + age ~ region", DATA, jg.MultivariateNormal()).summary())


@pytest.mark.exhaustive
def test_many_responses_make_one_tidy_frame():
    data = DATA.assign(other=DATA.age.mask(DATA.x > 1.5), third=DATA.y[::-1].to_numpy())
    models = jg.glm(
        "~ x + region", data, jg.Poisson(), responses=["y", "other", "third"], exposure="years"
    )
    table, anova = models.to_frame(), models.anova()
    assert len(table) == 12
    for name in models:
        want = poisson(f"{name} ~ x + region", data, exposure="years")
        rows = table[table.response == name].set_index("term")
        np.testing.assert_allclose(
            rows[["coef", "stderr", "pvalue"]],
            want.to_frame()[["coef", "stderr", "pvalue"]],
            rtol=1e-6,
        )
        np.testing.assert_allclose(
            anova[anova.response == name]["pvalue"], want.anova()["pvalue"], rtol=1e-6
        )
        np.testing.assert_allclose(models[name].residuals(), want.residuals(), rtol=1e-6)
    assert models.predict(DATA).shape == (N, 3)
    assert poisson("y + other + third ~ x + region", data, exposure="years").coef.equals(
        models.coef
    )
    assert models.plot_volcano("x").axes[0].get_xlabel() == "Coefficient of x"
    assert "3 tests" in models.plot_pvalues("x").axes[0].get_title()


def test_a_model_survives_pickling():
    data = DATA.astype({"region": "category"}).assign(x=DATA.x.mask(DATA.age < 22))
    model = poisson("y ~ bs(x, df=4) + region", data, exposure="years", cluster="site")
    copy = pickle.loads(pickle.dumps(model))
    assert str(copy.summary()) == str(model.summary())
    assert copy.predict(data).equals(model.predict(data))


def test_plots_show_the_models_numbers():
    data = DATA.rename(columns={"x": "$\\oops$"})
    model = poisson("y ~ `$\\oops$` + region", data, exposure="years")
    figures = [
        model.plot_diagnostics(),
        model.plot_coefficients(),
        model.plot_effect("$\\oops$"),
        model.plot_effect("region"),
    ]
    for figure in figures:
        figure.savefig(io.BytesIO())
    np.testing.assert_allclose(
        figures[0].axes[3].collections[0].get_offsets(), model.influence().iloc[:, :2]
    )
    np.testing.assert_allclose(figures[1].axes[0].lines[1].get_xdata(), model.coef[1:])
    x, y = figures[2].axes[0].lines[0].get_data()
    np.testing.assert_allclose(np.polyfit(x, np.log(y), 1)[0], model.coef.iloc[1])


def test_groups_of_different_sizes_share_their_programs():
    with compilations() as seen:
        for n in np.random.default_rng(0).integers(40, 3000, 200):
            rows = np.arange(n) % N
            X = np.c_[np.ones(n), DATA.x.to_numpy()[rows]]
            assert jg.fit(X, DATA.y.to_numpy()[rows], jg.Poisson()).pvalues[1] < 1
    assert len(seen) <= 10


def test_importing_is_light():
    code = "import sys, jaxglm; print({'pandas', 'matplotlib', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
