"""The short cuts of large calls, each against an answer that does not take it."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxglm as jg
from jaxglm.numerics import tweedie
from jaxglm.numerics.tails import log_two_sided
from jaxglm.runtime import passes

pytestmark = pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")

rng = np.random.default_rng(0)
N = 60
X = np.c_[np.ones(N), rng.normal(size=N), rng.integers(2000, 2020, N)]
W = rng.integers(4, size=N) * 0.5


def test_the_tweedie_table_is_the_density_at_any_power_and_dispersion():
    log_xi = np.r_[rng.uniform(-12, 12, 5990), -40, 70, 200, np.nan, rng.normal(size=6)]
    with jax.enable_x64(True):
        many = jax.jit(jax.vmap(tweedie.log_peaks, (0, None, 0)))
        each = jax.jit(jax.vmap(tweedie.log_peak, (0, None)))
        for power in (1.0, 1.01, 1.1, 1.5, 1.9995, 2.0, 2.5, 6.0):
            rows = log_xi.reshape(60, 100)
            ours = many(rows, power, np.ones(rows.shape, bool)).ravel()
            assert_allclose(ours, each(log_xi, power), 1e-9, 1e-9, err_msg=str(power))


@pytest.mark.exhaustive
def test_a_tweedie_batch_has_each_models_own_likelihood():
    Y = rng.gamma(rng.poisson(2, (200, N))) * rng.lognormal(0, 3, (200, 1))
    fits = jg.fit_many(X, Y, jg.Tweedie(1.4), weights=W)
    alone = [jg.fit(X, y, jg.Tweedie(1.4), weights=W).log_likelihood for y in Y[:20]]
    assert_allclose(fits.log_likelihood[:20], alone, 1e-9)


def test_the_table_of_t_tails_is_scipys():
    t = np.r_[rng.standard_cauchy(5996), 0, 1e-3, np.nan, np.inf]
    with jax.enable_x64(True):
        for df in (0.5, 1.0, 7.3, 60.0):
            ours = log_two_sided(t, jnp.asarray(df))
            assert_allclose(ours, np.log(2) + stats.t.logsf(np.abs(t), df), 1e-11, 1e-11)
        slope = jax.jit(jax.grad(lambda t: log_two_sided(t, jnp.asarray(5.0)).sum()))(t[:5996])
    sizes = np.abs(t[:5996])
    assert_allclose(slope, -np.sign(t[:5996]) * stats.t.pdf(sizes, 5) / stats.t.sf(sizes, 5), 1e-7)


def responses():
    """Some are exact, constant, missing, far from 0, or tiny."""
    Y = rng.normal(size=(12, N)) + X[:, 1]
    Y[0], Y[1], Y[2], Y[3, 1] = 0, 5, X @ [1, 2, 3], np.nan
    Y[4], Y[5], Y[6] = Y[4] + 1e9, Y[5] * 1e-120, Y[6] + 1e4
    return Y


def test_least_squares_in_closed_form_is_the_newton_fit(monkeypatch):
    Y, design = responses(), np.c_[X, X[:, 2] ** 2, X[:, 1]]
    options = {"weights": W + (np.arange(N) == 1), "offset": X[:, 1] ** 2, "frequency": 1 + W}
    want = jg.fit_many(design, Y, jg.Normal(), **options)
    monkeypatch.setattr(passes, "_MANY_CELLS", 1)
    fits = jg.fit_many(design, Y, jg.Normal(), **options)
    assert_array_equal(fits.status, want.status)
    for name in ("coef", "stderr", "deviance", "pearson", "aic", "df_dispersion", "aliased"):
        assert_allclose(getattr(fits, name), getattr(want, name), 1e-7, err_msg=name)
    exact = jg.fit_many(design, Y, jg.Normal(), **options | {"offset": 0 * W})
    assert np.isnan(exact.pvalues[:4]).all() and np.isfinite(exact.pvalues[4:, :4]).all()


@pytest.mark.parametrize("test", ["score", "wald", "lr"])
def test_a_normal_scan_of_many_responses_is_each_ones_least_squares(test):
    Y, G = responses(), rng.binomial(2, 0.3, (40, N)).astype(float)
    G[0], G[1], G[2], G[3, 5] = 1, X[:, 2], Y[8] + 1e-4 * G[2], np.nan
    tests = jg.scan(X, G, Y, jg.Normal(), test, weights=W + 1)
    assert np.isnan(tests.pvalues[:4]).all() and np.isnan(tests.pvalues[:, :2]).all()
    assert np.all(tests.status[3] == jg.Status.INVALID)
    G[3, 5] = np.nanmean(G[3])
    for response, candidate in [(4, 3), (5, 9), (8, 2), (11, 39), (7, 3)]:
        design = np.c_[X, G[candidate]] * np.sqrt(W + 1)[:, None]
        y = (Y[response] - Y[response, 0]) * np.sqrt(W + 1)
        Q, R = np.linalg.qr(design)
        stderr = np.linalg.norm(y - Q @ (Q.T @ y)) / np.sqrt(N - 4) / abs(R[-1, -1])
        coef, own = Q[:, -1] @ y / R[-1, -1], jax.tree.map(lambda a: a[response, candidate], tests)  # noqa: B023
        want = coef, stderr, np.log(2) + stats.t.logsf(abs(coef / stderr), N - 4)
        assert_allclose([own.coef, own.stderr, own.log_pvalues], want, 1e-5)


def test_the_softplus_link_by_name_is_the_users_own_and_is_stored():
    y = rng.poisson(np.logaddexp(0, 2 * X[:, 1]))
    fit, want = (jg.fit(X, y, jg.Poisson(), link=a) for a in ("softplus", jg.Link(jax.nn.softplus)))
    assert_allclose([fit.coef, fit.stderr], [want.coef, want.stderr], 1e-6)
    assert pickle.loads(pickle.dumps(fit)).link.name == "softplus"
    separated = jg.fit(np.c_[X, X[:, 1] < -1], y * (X[:, 1] >= -1), jg.Poisson(), link="softplus")
    assert separated.status == jg.Status.SEPARATED and separated.diverging.tolist()[-1]


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_responses_are_read_together_whatever_their_types(library):
    counts = rng.poisson(5, (3, N))
    holed = [None, *counts[2, 1:].tolist()]
    columns = {"a": counts[0].astype(np.uint8), "b": counts[1].astype(np.float32), "c": holed}
    table = library(columns)
    table = table.astype({"c": "Int64"}) if library is pd.DataFrame else table
    models = jg.glm("~ x", {"x": X[:, 1]}, jg.Poisson(), responses=table)
    weights = np.ones((3, N))
    weights[2, 0] = 0
    assert list(models) == ["a", "b", "c"]
    assert_allclose(models.coef, jg.fit_many(X[:, :2], counts, jg.Poisson(), weights=weights).coef)


@pytest.mark.parametrize(
    "formula",
    ["y ~ x * g + z", "y ~ g * h * x + np.log(z):g", "y ~ x:z:g + h + I(x * z)"],
)
def test_marginal_effects_are_the_averages_of_predictions(formula):
    draw = np.random.default_rng(1)
    frame = pd.DataFrame({"x": draw.normal(1e4, 2, 400), "z": draw.lognormal(size=400)})
    frame = frame.assign(g=draw.choice(list("abc"), 400), h=draw.random(400) < 0.5)
    frame = frame.assign(y=draw.poisson(3, 400), w=draw.integers(3, size=400))
    model = jg.glm(formula, frame, jg.Poisson(), weights="w")

    def mean(**changes):
        return np.average(model.predict(frame.assign(**changes)), weights=frame.w)

    effects = model.marginal_effects().effect
    assert_allclose(effects["g[c]"], mean(g="c") - mean(g="a"), 1e-6)
    slope = (mean(x=frame.x + 1e-3) - mean(x=frame.x - 1e-3)) / 2e-3
    assert_allclose(effects["x"], slope, 1e-4)
