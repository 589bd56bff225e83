"""What a formula and a frame are taken to mean."""

import datetime
import math
import os
import pickle
import subprocess
import sys

import formulaic
import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxglm as jg
from jaxglm.frames.model_frame import ModelFrame

N = 240


@pytest.fixture
def d():
    rng, g = np.random.default_rng(0), np.resize(["a", "b", "other"], N)
    x, age = rng.normal(size=N), rng.uniform(18, 90, N)
    y = rng.poisson(np.exp(1 + 0.3 * x + (g == "other")))
    return pd.DataFrame({"y": y, "x": x, "g": g, "age": age})


def poisson(y, *columns):
    X = np.column_stack([np.ones(len(y)), *columns]).astype(float)
    return sm.GLM(np.asarray(y), X, sm.families.Poisson()).fit(tol=1e-12)


# The left side


@pytest.mark.parametrize("left", ["dead / n", "dead + (n - dead)", "dead - alive"])
def test_arithmetic_on_the_left_is_done_or_refused(left):
    dose, dead = np.arange(12) % 6, np.array([2, 3, 8, 12, 17, 19, 1, 2, 7, 9, 13, 17])
    d = pd.DataFrame({"dose": dose, "n": 20, "dead": dead, "alive": 20 - dead})
    X = sm.add_constant(dose)
    logistic = sm.GLM(np.c_[dead, 20 - dead], X, sm.families.Binomial())
    family, options, right = {
        "dead / n": (jg.Binomial(), {"weights": "n"}, logistic),
        "dead + (n - dead)": (jg.Binomial(), {}, logistic),
        "dead - alive": (jg.Normal(), {}, sm.OLS(2 * dead - 20, X)),
    }[left]
    try:
        model = jg.glm(f"{left} ~ dose", d, family, **options)
    except ValueError:
        return
    assert_allclose(model.coef, right.fit().params, rtol=1e-6)


@pytest.mark.parametrize(("left", "name"), [("log(scale)", "scale"), ("I(`my y`.abs())", "my y")])
def test_a_dot_leaves_out_the_response(d, left, name):
    model = jg.glm(f"{left} ~ .", pd.DataFrame({name: d.y + 1.0, "x": d.x}), jg.Normal())
    assert list(model.coef.index) == ["Intercept", "x"]


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        *[
            (f"{left} ~ x", r"I\(dead / n\)")
            for left in ("y * age", "y:age", "-y", "y + 1", "y + y")
        ],
        ("log(y + 1) / age ~ x", "left side"),
        ("y | age ~ x", "left side"),
        ("cbind(y, y) ~ x", "successes \\+ failures"),
        ("y ~ x + x^2", r"I\(x \*\* 2\)"),
        ("y ~ x + log(age)**2", r"I\(log\(age\) \*\* 2\)"),
        ("y ~ x*x", r"I\(x \* x\)"),
        ("y ~ 1/age", r"I\(1 / age\)"),
        ("y ~ (x + age) / 2", r"I\(\(\.\.\.\) / 2\)"),
        ("y ~ I(x.groupby(g).rolling(2, 1).mean().droplevel(0))", "another order"),
        ("y ~ C(g, levels=['a', 'b'])", "levels= lacks: {'other'}"),
        ("y ~ x - age", r"I\(\.\.\. - age\)"),
        ("y ~ . - agee", "removes the term agee"),
        ("y ~ I(x^2)", r"written \*\*"),
        ("y ~ x ~ age", "~"),
        ("y ~ I(x.mean())", "a value for each"),
        ("y ~ nothing(x)", "no function 'nothing'"),
    ],
)
def test_what_is_not_arithmetic_is_refused_with_what_to_write(d, formula, advice):
    with pytest.raises(ValueError, match=advice):
        jg.glm(formula, d, jg.Poisson())


def design(formula, frame, **options):
    """The names and the columns of a formula's design, in the fit and for the same rows again."""
    own = ModelFrame.of(formula, frame, jg.Poisson(), options)
    assert_allclose(own.encoding.encode(own.rows[::-2], own.rows), own.X[::-2], atol=1e-12)
    stored = pickle.loads(pickle.dumps(own))
    np.testing.assert_allclose(stored.X, own.X, atol=1e-12)
    return pd.DataFrame(own.X, columns=own.encoding.names)


@pytest.mark.parametrize(
    "right",
    [
        "(x + age + g)^2 - x:g",
        "g / x - 1",
        "0 + g:x + x %in% g + 2:age",
        "C(g, contr.sum) * poly(x, 2) + C(g, Treatment('other')):age",
        "C(g, levels=['other', 'z', 'b', 'a']) + cr(x, df=3) + bs(age, df=5)",
        "hashed(g, levels=5) + {x + 1} + Q('age') + standardize(age):g",
        "C(age > 50, contr.helmert) + I(x > 0) + C(g, spans_intercept=False)",
    ],
)
def test_a_design_is_formulaics_own(d, right):
    want = formulaic.model_matrix(right, d)
    pd.testing.assert_frame_equal(
        design(f"y ~ {right}", d), pd.DataFrame(want.__wrapped__).astype(float)
    )


@pytest.mark.parametrize(
    ("term", "right"),
    [
        ("I((x > 0) + (age > 50))", lambda d: 1 * (d.x > 0) + (d.age > 50)),
        ("I(-(x > 0))", lambda d: -1 * (d.x > 0)),
        ("I(center(x) * center(x))", lambda d: (d.x - d.x.mean()) ** 2),
        ("I(x.apply(lambda v: v * scale))", lambda d: 10 * d.x),
        ("scale(age - center)", lambda d: stats.zscore(d.age, ddof=1)),
        ("log(age)", lambda d: np.log(d.age)),
        ("np.where(x > 0, 'up', 'down')", lambda d: d.x > 0),
        ("pd.cut(age, [0, 1, 50, 99])", lambda d: d.age > 50),
    ],
)
def test_an_expression_means_what_it_says(d, term, right):
    got = design(f"y ~ {term}", d, scale=10, center=50, log=math.log, pd=pd)
    assert got.shape[1] == 2
    assert_allclose(got.iloc[:, 1], right(d), atol=1e-12)


# Names


@pytest.mark.parametrize(
    "name", [1, "0", ".", "lambda", "a.b", "it's", "\u00b5g", "exp", "C", "Intercept", "a b", "x:g"]
)
def test_a_column_of_any_name_is_that_column(d, name):
    frame = d[["y", "x", "age"]].rename(columns={"x": name})
    assert_allclose(design("y ~ .", frame).iloc[:, 1:], d[["x", "age"]])
    assert_allclose(design(f"y ~ . - `{name}`", frame).iloc[:, 1:], d[["age"]])
    got = design(f"y ~ `{name}` + exp(`{name}`)", frame)
    assert_allclose(got.iloc[:, 1:], np.c_[d.x, np.exp(d.x)])


def test_a_column_named_like_a_term_is_told_from_it_or_refused(d):
    got = design("y ~ `log(age)` + log(age)", d.assign(**{"log(age)": d.x}))
    assert_allclose(got[["`log(age)`", "log(age)"]], np.c_[d.x, np.log(d.age)])
    with pytest.raises(ValueError, match=r"named 'g\[T.b\]'"):
        design("y ~ g + `g[T.b]`", d.assign(**{"g[T.b]": d.x}))


@pytest.mark.parametrize("right", ["0 + g", "C(g)", "C(g, contr.sum)", "x * g", "I(g.str.upper())"])
def test_levels_with_underscores_make_the_same_columns(d, right):
    assert_allclose(design(f"y ~ {right}", d.assign(g="__" + d.g)), design(f"y ~ {right}", d))


def test_a_constant_is_kept_as_it_was_and_a_changed_function_is_refused(d):
    edges, shift = [0, 40, 100], [0]

    def moved(x):
        return x + shift[0]

    banded = jg.glm("y ~ pd.cut(age, edges)", d, jg.Poisson())
    model = jg.glm("y ~ moved(x)", d, jg.Poisson())
    edges[1], shift[0] = 60, 1
    assert_allclose(banded.predict(d), banded.predict())
    with pytest.raises(ValueError, match="changed since"):
        model.predict(d)


def test_a_level_that_starts_with_two_underscores_is_kept(d):
    named = d.assign(g=d.g.map({"a": "A", "b": "B", "other": "__other__"}))
    right = poisson(d.y, d.x, d.g == "b", d.g == "other").params
    assert_allclose(jg.glm("y ~ x + g", named, jg.Poisson()).coef, right, rtol=1e-6)


def test_a_column_named_intercept_is_fitted_or_refused_by_name(d):
    try:
        coef = jg.glm("y ~ Intercept", d.assign(Intercept=d.x), jg.Poisson()).coef
    except ValueError as error:
        assert "Intercept" in str(error)
    else:
        assert_allclose(coef, poisson(d.y, d.x).params, rtol=1e-6)


def test_the_callers_function_is_not_replaced_by_a_transform_of_its_name(d):
    def scale(values):
        return values / 10

    try:
        model = jg.glm("y ~ scale(age)", d, jg.Poisson())
    except ValueError as error:
        assert "scale" in str(error)
    else:
        assert_allclose(model.coef, poisson(d.y, scale(d.age)).params, rtol=1e-6)


def test_exp10_is_ten_to_the_power(d):
    right = poisson(d.y, 10**d.x).params
    assert_allclose(jg.glm("y ~ exp10(x)", d, jg.Poisson()).coef, right, rtol=1e-6)


def markers(d):
    frame = pd.DataFrame({"y": d.y, "CD4+": 800 + 200 * d.x, "CD4-": d.age})
    return jg.glm("y ~ scale(`CD4+`) + scale(`CD4-`)", frame, jg.Poisson())


def test_names_that_differ_only_in_a_symbol_are_scaled_apart(d):
    right = poisson(d.y, stats.zscore(d.x, ddof=1), stats.zscore(d.age, ddof=1)).params
    assert_allclose(markers(d).coef, right, rtol=1e-6)


def test_such_names_predict_the_same_in_another_process(d):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).predict().iloc[0])"
    saved, right = pickle.dumps(markers(d)), poisson(d.y, d.x, d.age).fittedvalues[0]
    for seed in "10":
        env = os.environ | {"PYTHONHASHSEED": seed}
        got = subprocess.check_output([sys.executable, "-c", code], input=saved, env=env)
        assert_allclose(float(got), right, rtol=1e-6)


# Columns


def test_a_row_outside_every_band_is_dropped_or_refused(d):
    try:
        model = jg.glm("y ~ C(pd.cut(age, [18, 40, 65]))", d, jg.Poisson())
    except ValueError:
        return
    inside = d[d.age <= 65]
    assert model.nobs == len(inside)
    assert_allclose(model.coef, poisson(inside.y, inside.age > 40).params, rtol=1e-6)


def test_a_masked_weight_is_a_gap(d):
    weights = np.ma.masked_array(np.ones(N), np.arange(N) < 5)
    model = jg.glm("y ~ x", d, jg.Poisson(), weights=weights)
    assert_allclose(model.coef, poisson(d.y[5:], d.x[5:]).params, rtol=1e-6)


def test_dates_are_refused_as_a_term_in_polars_as_in_pandas(d):
    days = [datetime.date(2024, 1, 1 + k % 6) for k in range(N)]
    for frame in (d.assign(day=pd.to_datetime(days)), pl.DataFrame({"y": list(d.y), "day": days})):
        with pytest.raises(ValueError, match="day"):
            jg.glm("y ~ day", frame, jg.Poisson())


def test_an_arrow_dictionary_keeps_its_order_of_levels(d):
    table = pa.Table.from_pandas(d.assign(g=pd.Categorical(d.g, ["other", "b", "a"], ordered=True)))
    right = poisson(d.y, d.g == "b", d.g == "a").params
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_allclose(jg.glm("y ~ g", frame, jg.Poisson()).coef, right, rtol=1e-6)


def test_large_polars_ids_stay_distinct_beside_a_null(d):
    small = np.arange(N - 1) // 4
    frame = pl.DataFrame({"y": list(d.y), "x": list(d.x), "id": [*(2**60 + small).tolist(), None]})
    right = jg.glm("y ~ x", d[:-1].assign(id=small), jg.Poisson(), cluster="id").stderr
    assert_allclose(jg.glm("y ~ x", frame, jg.Poisson(), cluster="id").stderr, right, rtol=1e-6)
    listed = jg.glm("y ~ x", d, jg.Poisson(), cluster=frame["id"].to_list())
    assert_allclose(listed.stderr, right, rtol=1e-6)


def test_a_categorical_time_is_read_as_its_values_or_refused():
    rng, week = np.random.default_rng(0), np.array([0, 1, 2, 4, 8])
    y = rng.multivariate_normal(np.zeros(5), 0.7 ** abs(week - week[:, None]), 300).ravel()
    d = pd.DataFrame({"y": y, "id": np.arange(1500) // 5, "week": pd.Categorical([*week] * 300)})
    try:
        model = jg.glm("y ~ week", d, jg.Normal(), groups="id", correlation="ar1", time="week")
    except ValueError as error:
        assert "time" in str(error)
    else:
        assert abs(model.correlation - 0.7) < 0.05


def in_every_library(frame):
    table = pa.Table.from_pandas(frame)
    return [
        frame.convert_dtypes(),
        table,
        pa.concat_tables([table[:100], table[100:]]),
        table.to_pandas(types_mapper=pd.ArrowDtype),
        pl.from_pandas(frame).cast({"rank": pl.Enum(frame["rank"].cat.categories)}),
        {name: table[name] for name in frame},
    ]


@pytest.mark.parametrize(
    "term",
    [
        "g + flag + x",
        "rank + I(rank > 'other') + I(rank.cat.codes)",
        "C(id) + log(count) + I(~flag)",
        "I(day.dt.day) + C(day) + I(t.dt.hour) + I(wait.dt.days)",
    ],
)
def test_every_library_gives_the_same_design(d, term):
    k = np.arange(N)
    frame = d.assign(
        flag=pd.array(d.x > 0, "boolean"),
        rank=pd.Categorical(d.g, ["unused", "other", "b", "a"], ordered=True),
        id=pd.array(2**63 + k.astype("uint64") % 4),
        count=pd.array(k + 1, "UInt8"),
        day=[datetime.date(2024, 1, 1 + j % 5) for j in k],
        t=pd.date_range("2024", periods=N, freq="h", tz="Asia/Tokyo"),
        wait=pd.to_timedelta(k % 7, "D"),
    )
    for row, name in enumerate(frame.columns[1:]):
        frame.loc[row, name] = None
    want = design(f"y ~ {term}", frame)
    assert N - 4 <= len(want) < N
    for other in in_every_library(frame):
        pd.testing.assert_frame_equal(design(f"y ~ {term}", other), want)
        for dated in ("day", "wait", "I(t - t.min())"):
            with pytest.raises(ValueError, match="dates or durations"):
                design(f"y ~ {dated}", other)


@pytest.mark.parametrize("vector", [list, pl.Series, pa.array, pd.array, jax.numpy.asarray])
def test_weights_come_from_any_library(d, vector):
    weights = [1, 2, 0] * (N // 3)
    model = jg.glm("y ~ x", d, jg.Poisson(), weights=vector(weights))
    again = d.loc[d.index.repeat(weights)]
    assert_allclose(model.coef, poisson(again.y, again.x).params, rtol=1e-6)


def test_new_times_are_read_in_the_zone_of_the_fit(d):
    frame = d.assign(t=pd.date_range("2024", periods=N, freq="h", tz="Asia/Tokyo"))
    model = pickle.loads(pickle.dumps(jg.glm("y ~ I(t.dt.hour)", frame, jg.Poisson())))
    right = poisson(d.y, np.arange(N) % 24).fittedvalues
    assert_allclose(model.predict(d.assign(t=frame.t.dt.tz_convert("UTC"))), right, rtol=1e-6)
    with pytest.raises(ValueError, match="'t' held"):
        model.predict(d.assign(t=frame.t.dt.tz_localize(None)))


# Pickles


@pytest.mark.parametrize("term", ["np.sin(math.pi * x)", "pd.cut(age, [0, 40, 100])"])
def test_a_model_whose_formula_names_a_module_pickles(d, term):
    column = np.sin(np.pi * d.x) if "sin" in term else d.age > 40
    model = pickle.loads(pickle.dumps(jg.glm(f"y ~ {term}", d, jg.Poisson())))
    assert_allclose(model.predict(d), poisson(d.y, column).fittedvalues, rtol=1e-6)


def test_an_ordered_category_survives_a_pickle(d):
    frame = d.assign(g=pd.Categorical(d.g, ordered=True))
    model = pickle.loads(pickle.dumps(jg.glm("y ~ I(g > 'a')", frame, jg.Poisson())))
    assert_allclose(model.predict(), poisson(d.y, d.g != "a").fittedvalues, rtol=1e-6)


def test_a_time_zone_survives_a_pickle(d):
    frame = d.assign(t=pd.date_range("2024", periods=N, freq="h", tz="UTC"))
    model = pickle.loads(pickle.dumps(jg.glm("y ~ I(t.dt.hour)", frame, jg.Poisson())))
    assert_allclose(model.predict(), poisson(d.y, np.arange(N) % 24).fittedvalues, rtol=1e-6)


def test_a_model_with_a_local_function_pickles(d):
    def tenth(values):
        return values / 10

    model = pickle.loads(pickle.dumps(jg.glm("y ~ tenth(age)", d, jg.Poisson())))
    assert_allclose(model.predict(d), poisson(d.y, d.age).fittedvalues, rtol=1e-6)


@pytest.mark.parametrize("inverse", [jax.nn.softplus, lambda eta: jax.numpy.logaddexp(0, eta)])
def test_a_fit_with_a_jax_function_as_its_link_pickles(d, inverse):
    X, y = np.c_[np.ones(N), d.x], d.y.to_numpy()

    def loss(beta):
        mu = np.logaddexp(0, X @ beta)
        return np.mean(mu - y * np.log(mu))

    right = np.logaddexp(0, X @ optimize.minimize(loss, [3, 0], tol=1e-8).x)
    fit = jg.fit(X, y, jg.Poisson(), link=jg.Link(inverse))
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(X), right, rtol=1e-4)


def test_a_function_of_jaxs_is_stored_by_name_and_a_lambda_by_value():
    assert pickle.loads(pickle.dumps(jg.Link(jax.nn.softplus))).inverse.func is jax.nn.softplus
    assert pickle.loads(pickle.dumps(jg.Quasi(lambda mean: mean**2))).function(3) == 9


def test_a_model_fitted_by_optax_pickles(d):
    model = jg.glm("y ~ x", d, jg.Poisson(), solver=jg.Optax(optax.sgd(0.5)))
    right = poisson(d.y, d.x).fittedvalues
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(), right, rtol=1e-4)
